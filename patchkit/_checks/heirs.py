"""The rules for a class that a patch installs: its overrides fit, and it can be built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from patchkit._checks.facts import Routine
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.signatures import Parameters, each_mismatch


class Override(NamedTuple):
    name: str
    """The host's method, with its class."""

    new: Routine
    original: Routine


class Heir(NamedTuple):
    overrides: Sequence[Override]
    abstract: Sequence[str]
    exact: bool = True
    """False where a base that cannot be read may implement the abstract methods."""


def override_problems(override: Override, strict: bool = False) -> dict[str, str]:
    """Clauses without a subject, each under a key that stays the same from release to release."""
    _, new, original = override
    if "property" in (new.form, original.form) or not (new.signature and original.signature):
        return {}
    problems = {}
    if new.is_async != original.is_async:
        problems["async"] = "is async, unlike the original" if new.is_async else "is not async"
    wanted, offered = (
        Parameters(signature, int(routine.form != "staticmethod"))
        for routine, signature in ((original, original.signature), (new, new.signature))
    )
    for clause, name in () if wanted.only_forwards else each_mismatch(wanted, offered):
        # Subclasses name positional parameters as they like, and leave out a base's catch-all.
        is_renamed = " in place of " in clause and len(offered.positional) >= len(wanted.positional)
        is_absorbed = offered.extra and clause == "does not take {}"
        if strict or not (is_renamed or is_absorbed or name.startswith("*")):
            problems[f"{clause} {name}"] = clause.format(repr(name))
    return problems


def check_heir(heir: Heir, host: str, replaces_abstract: Callable[[], bool]) -> Iterator[Finding]:
    for override in heir.overrides:
        name = override.name.rpartition(".")[2]
        is_special = name.startswith("__") and name != "__call__"
        if not is_special and (problems := override_problems(override)):
            clauses = ", and ".join(problems.values())
            message = f"the override does not fit {override.name} in {host}: it {clauses}"
            yield Finding(Kind.OVERRIDE, message, override.new.exact and override.original.exact)
    if heir.abstract and not replaces_abstract():
        lacks = f"the replacement lacks {', '.join(heir.abstract)}, which is abstract in {host}"
        yield Finding(Kind.ABSTRACT, f"{lacks}, so it cannot be built", heir.exact)
