"""Decides, for each patch, whether to try it."""

from __future__ import annotations

import hashlib
import inspect
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from patchkit._declare import Context, Host, Patch, PatchSet, Skip, in_range
from patchkit._declare.kinds import StringEnum
from patchkit._errors import Contained, describe_error
from patchkit._plan.settings import Settings


class Verdict(StringEnum):
    """What a plan says of a patch."""

    PLANNED = "planned"
    CONDITIONAL = "conditional"
    SKIPPED = "skipped"
    DISABLED = "disabled"
    FAILED = "failed"


@dataclass(frozen=True)
class Decision:
    """A plan's verdict on one patch, with its reason."""

    verdict: Verdict
    reason: str = ""
    blocked_by: Verdict | None = None
    """For a patch that is skipped because of another: the verdict at the root of the chain."""

    premature: bool = False
    """It is skipped only because its phase, or a fact that its guard needs, is yet to come."""

    @property
    def may_apply(self) -> bool:
        return self.verdict in (Verdict.PLANNED, Verdict.CONDITIONAL)


def make_plan(
    patch_set: PatchSet,
    host: Host,
    settings: Settings,
    facts: Mapping[str, Any] | None = None,
    *,
    settled: Mapping[str, Decision] | None = None,
    deferred: Callable[[Patch], str | None] = lambda patch: None,
) -> dict[str, Decision]:
    """Decide on every patch, in order of application.

    ``facts`` is ``None`` where no host is running. ``settled`` holds decisions that stand already.
    ``deferred`` says why it is not yet a patch's turn; the guard of such a patch is not run.
    """
    settled = settled or {}
    plan = {
        patch.id: settled.get(patch.id) or _decide(patch, host, settings, facts, deferred(patch))
        for patch in patch_set.ordered
    }
    _spread(patch_set, plan, settled)
    return plan


def is_wanted(patch: Patch, host: Host, facts: Mapping[str, Any]) -> bool:
    """Whether a patch's range and guard allow it, whatever the environment lists."""
    if in_range(patch.versions, host.version) is False:
        return False
    answer = _ask_guard(patch, host, facts)
    return answer is None or answer.verdict is not Verdict.SKIPPED or answer.premature


def digest(patch_set: PatchSet, host: Host, settings: Settings, lock: str) -> str:
    """A fingerprint of the plan that is the same in every process and phase.

    ``lock`` is the text of the lock file, which decides whether a patch has drifted.
    """
    plan = make_plan(patch_set, host, settings)
    contents = [
        (
            patch.id,
            patch.target,
            patch.change.describe(),
            patch._state,
            patch.aliases,
            patch.during,
            sorted(patch.waive),
            bool(settings.allow_drift.match(patch.id)),
            str(plan[patch.id].verdict),
        )
        for patch in patch_set.ordered
        if plan[patch.id].may_apply
    ]
    everything = repr((patch_set.name, str(host), contents, lock))
    return hashlib.sha256(everything.encode()).hexdigest()[:16]


def _decide(
    patch: Patch,
    host: Host,
    settings: Settings,
    facts: Mapping[str, Any] | None,
    deferral: str | None,
) -> Decision:
    if pattern := settings.disable.match(patch.id):
        return Decision(Verdict.DISABLED, f"PATCHKIT_DISABLE lists {pattern}")
    if settings.only and not settings.only.match(patch.id):
        return Decision(Verdict.DISABLED, "PATCHKIT_ONLY does not list it")
    fits = in_range(patch.versions, host.version)
    wanted = f"wants {host.name}{patch.versions}"
    if fits is False and not settings.force.match(patch.id):
        return Decision(Verdict.SKIPPED, f"{wanted}, found {host.version}")
    if deferral:
        return Decision(Verdict.SKIPPED, deferral, premature=True)
    if objection := _ask_guard(patch, host, facts):
        return objection
    if fits is None:
        return Decision(Verdict.PLANNED, f"{wanted}, whose version is unknown; the checks decide")
    if not fits:
        return Decision(Verdict.PLANNED, f"{wanted}, found {host.version}; PATCHKIT_FORCE tries it")
    return Decision(Verdict.PLANNED)


class _Facts(Mapping[str, Any]):
    """A read-only mapping that records the missing keys that it was asked for."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self.missed: list[str] = []

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            self.missed.append(name)
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


def _ask_guard(patch: Patch, host: Host, known: Mapping[str, Any] | None) -> Decision | None:
    if patch.guard is None:
        return None
    name = f"its guard {type(patch.guard).__name__}"
    with Contained():
        name = f"its guard {patch.guard.__name__}"
    facts = _Facts(known or {})
    with Contained() as asking:
        answer = patch.guard(Context(host.name, host.release, facts))
    if facts.missed and known is None:
        fact = facts.missed[0]
        return Decision(Verdict.CONDITIONAL, f"{name} needs the fact {fact!r} from a running host")
    error = asking.error
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    if facts.missed and key is facts.missed[-1]:
        verdict = Verdict.FAILED if patch.required else Verdict.SKIPPED
        reason = f"{name} needs the fact {error}, which apply was not given"
        return Decision(verdict, reason, premature=not patch.required)
    if error is not None:
        return Decision(Verdict.FAILED, f"{name} raised {describe_error(error)}")
    with Contained() as reading:
        return _read_answer(name, answer)
    assert reading.error is not None
    problem = f"which is neither true nor false ({describe_error(reading.error)})"
    return Decision(Verdict.FAILED, f"{name} returned a {type(answer).__name__}, {problem}")


def _read_answer(name: str, answer: object) -> Decision | None:
    if isinstance(answer, Skip):
        return Decision(Verdict.SKIPPED, answer.reason)
    if answer is None or isinstance(answer, str | BaseException):
        # A forgotten return or raise, or a reason without Skip, which would be truthy.
        return Decision(Verdict.FAILED, f"{name} returned {answer!r}, not True, False or a Skip")
    if inspect.isroutine(answer) or isinstance(answer, Awaitable | Iterator | AsyncIterator):
        # The guard forgot to call, await or iterate this, and all such objects are truthy.
        if inspect.iscoroutine(answer):
            answer.close()
        kind = type(answer).__name__
        return Decision(Verdict.FAILED, f"{name} returned a {kind}, not True, False or a Skip")
    return None if answer else Decision(Verdict.SKIPPED, f"{name} said no")


def _spread(patch_set: PatchSet, plan: dict[str, Decision], fixed: Mapping[str, object]) -> None:
    """Pass each verdict other than "planned" on to the patch's dependants and its group."""
    dependants, groups = defaultdict(list), defaultdict(list)
    for patch in patch_set.ordered:
        for other in patch.requires:
            dependants[other].append(patch.id)
        if patch.group:
            groups[patch.group].append(patch.id)

    queue = [id for id, decision in plan.items() if decision.verdict is not Verdict.PLANNED]
    for cause in queue:
        decision, group = plan[cause], patch_set[cause].group
        tied = [(id, "requires") for id in dependants[cause]]
        tied += [(id, f"is in the group {group} with") for id in groups.get(group or "", ())]
        for id, tie in tied:
            if id in fixed or not plan[id].may_apply or plan[id].verdict is decision.verdict:
                continue
            plan[id] = Decision(
                Verdict.CONDITIONAL if decision.may_apply else Verdict.SKIPPED,
                f"{tie} {cause}, which is {decision.verdict}",
                decision.blocked_by or decision.verdict,
                decision.premature,
            )
            queue.append(id)
