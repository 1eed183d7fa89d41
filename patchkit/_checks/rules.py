"""The rules: signature, attributes read from ``self``, and ``uses``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from patchkit._checks.bytecode import self_use, stores
from patchkit._checks.facts import ClassFacts, Form, HostFacts, Routine
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.hints import nearest, with_hint
from patchkit._checks.signatures import Parameters, mismatches
from patchkit._declare import Target


class Candidate(NamedTuple):
    """A callable about to be put in a slot."""

    target: Target
    host: str
    """How messages name the release, as in ``"requests 2.32.0"``."""

    new: Routine
    original: Routine | None
    owner: ClassFacts | None
    """``None`` unless the slot is an attribute of a class."""

    is_hook: bool = False

    @property
    def subject(self) -> str:
        return "the hook" if self.is_hook else "the replacement"

    @property
    def form(self) -> Form:
        """How the new callable binds. A plain function takes on the form of what it replaces."""
        inherits = self.is_hook or self.new.form == "function"
        if inherits and self.original and self.original.form != "class":
            return self.original.form
        return self.new.form


def check_signature(candidate: Candidate) -> Iterator[Finding]:
    """The new callable must take every call that the original takes."""
    original, new = candidate.original, candidate.new
    if original is None or (original.form == "property") != (candidate.form == "property"):
        return
    problems = [*_async_problems(candidate, original), *_parameter_problems(candidate, original)]
    if problems:
        certain = original.exact and new.exact
        yield Finding(
            Kind.SIGNATURE,
            f"{candidate.subject} does not fit {candidate.target.qualname} in {candidate.host}"
            f"{'' if certain else ', unless a decorator or a base class changes either'}: "
            f"it {', and '.join(problems)}",
            certain,
        )


def _async_problems(candidate: Candidate, original: Routine) -> Iterator[str]:
    if candidate.new.is_async and not original.is_async:
        yield "is async, which the original is not"
    # A plain hook may hand on the original's coroutine.
    elif original.is_async and not candidate.new.is_async and not candidate.is_hook:
        yield "is not async, as the original is"


def _parameter_problems(candidate: Candidate, original: Routine) -> list[str]:
    if original.signature is None or candidate.new.signature is None:
        return []
    in_class = candidate.owner is not None
    wanted = Parameters(original.signature, _bound(original.form, in_class))
    supplied = _bound(candidate.form, in_class)
    if candidate.is_hook:
        # A hook is handed the original, and then the instance unless the original is a class.
        instance = 0 if original.form == "class" else supplied
        supplied = 1 + instance + (candidate.new.form == "class")
    offered = Parameters(candidate.new.signature, supplied)
    if not offered.can_bind:
        first = ["the original", "the instance"] if candidate.is_hook else ["the instance"]
        return [f"has no parameter for {' and '.join(first[:supplied])}"]
    return [] if wanted.only_forwards else mismatches(wanted, offered)


def _bound(form: Form, in_class: bool) -> int:
    """How many leading arguments Python supplies by itself."""
    return int(form == "class" or (in_class and form != "staticmethod"))


def check_attributes(
    candidate: Candidate,
    added: Collection[str],
    neighbours: Callable[[], Iterable[CodeType]],
    subject: str,
    besides: Collection[str] = (),
) -> Iterator[Finding]:
    """Whatever a method reads from ``self`` must be there.

    ``added`` holds the targets that other patches add. ``neighbours`` gives the code of the
    method's own module, where a hook on ``__init__`` may set what the method reads.
    """
    owner, code = candidate.owner, candidate.new.code
    if owner is None or code is None or candidate.form in ("staticmethod", "class"):
        return
    position = int(candidate.is_hook)
    # By name alone, since the patch that adds it may reach the class or a base by another path.
    members = {t.name for t in map(Target.parse, added) if len(t.path) > 1 and not t.is_entry}
    use = self_use(code, position)
    for name in use.needs:
        if name == candidate.target.name or name in members or name in besides:
            continue
        provided = owner.provides(name)
        if provided is None and name in use.calls and name.startswith("_"):
            provided = False if owner.lacks_private_method(name) else None
        if provided or any(stores(neighbour, name) for neighbour in neighbours()):
            continue
        reads = f"{subject} reads {code.co_varnames[position]}.{name}"
        if provided is None:
            doubt = f"{reads}, which the source of {owner.name} does not show in {candidate.host}"
            yield Finding(Kind.MISSING_ATTRIBUTE, doubt, certain=False)
        else:
            lacks = f"{reads}, which {owner.name} lacks in {candidate.host}"
            hint = nearest(name, owner.attributes())
            yield Finding(Kind.MISSING_ATTRIBUTE, with_hint(lacks, hint))


def check_uses(
    uses: Iterable[Sequence[Target]],
    facts: HostFacts,
    added: Collection[str],
    host: str,
    verb: str = "uses",
) -> Iterator[Finding]:
    """Each symbol that a patch leans on must be in one of the places where it has lived."""
    for places in uses:
        if any(is_added(place, added) for place in places):
            continue
        unknown = False
        for place in places:
            found = facts.exists(place)
            if found:
                break
            unknown |= found is None
        else:
            leans = f"the patch {verb} {' or '.join(map(str, places))}"
            if unknown:
                doubt = f"{leans}, which the source of {host} does not show"
                yield Finding(Kind.MISSING_TARGET, doubt, certain=False)
            else:
                lacks = f"{leans}, which {host} lacks"
                yield Finding(Kind.MISSING_TARGET, with_hint(lacks, facts.hint(places[0])))


def is_added(symbol: Target, added: Collection[str]) -> bool:
    """Whether the symbol, or something that it lies inside, is put there by a patch."""
    outer = (Target(symbol.module, symbol.path[:depth]) for depth in range(len(symbol.path) + 1))
    return str(symbol) in added or any(str(place) in added for place in outer)
