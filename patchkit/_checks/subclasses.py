"""The rules for a class that a patch installs: its overrides fit, and it can be built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from patchkit._checks.facts import Routine
from patchkit._checks.findings import Finding, Kind, Several
from patchkit._checks.signatures import Misfit, Mismatch, Mismatches, Parameters, mismatches


class Override(NamedTuple):
    """A plugin's function, beside the host's that it stands in for."""

    name: str
    """The host's method, with its class."""

    new: Routine
    original: Routine


class SubclassInfo(NamedTuple):
    """A class's overrides of the host's methods, and the abstract methods that it leaves."""

    overrides: Sequence[Override]
    abstract: Sequence[str]
    exact: bool = True
    """False where a base that cannot be read may implement the abstract methods."""


def override_mismatches(override: Override, strict: bool = False) -> Mismatches:
    """How an override fails to take the original's calls.

    Unless ``strict``, what subclasses commonly do is allowed: they rename positional parameters,
    and leave out a base's ``*args`` and ``**kwargs``.
    """
    _, new, original = override
    if "property" in (new.form, original.form) or not (new.signature and original.signature):
        return Mismatches()
    found = []
    if new.is_async != original.is_async:
        found.append(Mismatch(Misfit.ASYNC if new.is_async else Misfit.NOT_ASYNC))
    wanted, offered = (
        Parameters(signature, int(routine.form != "staticmethod"))
        for routine, signature in ((original, original.signature), (new, new.signature))
    )
    for each in () if wanted.only_forwards else mismatches(wanted, offered):
        is_renamed = each.how is Misfit.RENAMED and len(offered.positional) >= len(
            wanted.positional
        )
        is_absorbed = offered.extra and each.how is Misfit.LACKS
        if strict or not (is_renamed or is_absorbed or each.parameter.startswith("*")):
            found.append(each)
    return Mismatches(found)


def check_subclass(
    subclass: SubclassInfo, host: str, replaces_abstract: Callable[[], bool]
) -> Iterator[Finding]:
    """Each override must take the original's calls, and no abstract method may be left."""
    for override in subclass.overrides:
        name = override.name.rpartition(".")[2]
        is_special = name.startswith("__") and name != "__call__"
        if not is_special and (found := override_mismatches(override)):
            wording = "the override does not fit {subject} in {host}: it {found}"
            certain = override.new.exact and override.original.exact
            yield Finding(
                Kind.OVERRIDE, wording, override.name, found=found, host=host, certain=certain
            )
    if subclass.abstract and not replaces_abstract():
        wording = (
            "the replacement lacks {subject}, which is abstract in {host}, so it cannot be built"
        )
        yield Finding(
            Kind.ABSTRACT, wording, Several(subclass.abstract), host=host, certain=subclass.exact
        )
