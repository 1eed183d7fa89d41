"""Whether one signature takes every call that another takes."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from inspect import Parameter, Signature
from typing import NamedTuple

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Misfit(Enum):
    """The ways in which one function can fail to take another's calls, each with its wording."""

    LACKS = "does not take {}"
    LACKS_KEYWORD = "does not take {} by keyword"
    LACKS_SUPPLIED = "has no parameter for {}"
    MOVED = "takes {} in another position"
    DISPLACED = "takes {} in a position that callers fill with something else"
    RENAMED = "has {other!r} in place of {}"
    KEYWORD_ONLY = "takes {} by keyword only"
    POSITIONAL_ONLY = "takes {} by position only"
    REQUIRES_NEW = "requires {}, which callers do not pass"
    REQUIRES_KEYWORD = "requires {} by keyword, which callers may pass by position"
    REQUIRES_OPTIONAL = "requires {}, which callers may leave out"
    ASYNC = "is async, which the original is not"
    NOT_ASYNC = "is not async, as the original is"


class Mismatch(NamedTuple):
    """One difference between two signatures that makes some call fail or go astray."""

    how: Misfit
    parameter: str = ""
    other: str = ""
    """For a renamed parameter, its new name."""

    @property
    def shifts_arguments(self) -> bool:
        """Whether a positional argument would bind, but to another parameter."""
        return self.how in (Misfit.MOVED, Misfit.DISPLACED)

    @property
    def is_about_async(self) -> bool:
        """Whether only one of the two functions is a coroutine function."""
        return self.how in (Misfit.ASYNC, Misfit.NOT_ASYNC)

    def __str__(self) -> str:
        return str(Mismatches([self]))


class Mismatches(tuple[Mismatch, ...]):
    """All the mismatches of two signatures. As text, they are clauses without a subject."""

    def __str__(self) -> str:
        names: dict[tuple[Misfit, str], list[str]] = {}
        for how, name, other in self:
            shown = name if how is Misfit.LACKS_SUPPLIED else repr(name)
            names.setdefault((how, other), []).append(shown)
        return ", and ".join(
            how.value.format(", ".join(listed), other=other)
            for (how, other), listed in names.items()
        )


class Parameters:
    """A signature as its callers see it, after ``bound`` leading arguments have been supplied."""

    def __init__(self, signature: Signature, bound: int = 0) -> None:
        every = list(signature.parameters.values())
        positional = [p for p in every if p.kind in _POSITIONAL]
        self.rest = next((p.name for p in every if p.kind is Parameter.VAR_POSITIONAL), None)
        self.extra = next((p.name for p in every if p.kind is Parameter.VAR_KEYWORD), None)
        self.can_bind = len(positional) >= bound or self.rest is not None
        self.positional = positional[bound:]
        self.keyword_only = [p for p in every if p.kind is Parameter.KEYWORD_ONLY]
        self.named = {p.name: p for p in self.positional + self.keyword_only if p.kind in _NAMED}

    @property
    def only_forwards(self) -> bool:
        """Whether it is just ``(*args, **kwargs)``, which hides the real signature."""
        return bool(self.rest and self.extra and not self.positional and not self.keyword_only)


def mismatches(original: Parameters, new: Parameters) -> Mismatches:
    """Why ``new`` refuses or misreads some call to ``original``."""
    return Mismatches(dict.fromkeys(_each_mismatch(original, new)))


def _each_mismatch(original: Parameters, new: Parameters) -> Iterator[Mismatch]:
    for index, parameter in enumerate(original.positional):
        yield from _positional(parameter, index, new)
    filled_by_position = new.positional[: None if original.rest else len(original.positional)]
    for parameter in original.keyword_only:
        yield from _by_keyword(parameter, new)
        if new.named.get(parameter.name) in filled_by_position:
            yield Mismatch(Misfit.DISPLACED, parameter.name)
    if original.rest and not new.rest:
        yield Mismatch(Misfit.LACKS, f"*{original.rest}")
    if original.extra and not new.extra:
        yield Mismatch(Misfit.LACKS, f"**{original.extra}")
    for parameter in new.positional[len(original.positional) :] + new.keyword_only:
        is_passed = parameter.kind in _NAMED and parameter.name in original.named
        if _is_required(parameter) and not is_passed:
            yield Mismatch(Misfit.REQUIRES_NEW, parameter.name)


def _positional(parameter: Parameter, index: int, new: Parameters) -> Iterator[Mismatch]:
    name = parameter.name
    by_name_too = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
    if index >= len(new.positional):
        if name in new.named and new.named[name] in new.positional and by_name_too:
            yield Mismatch(Misfit.MOVED, name)
        elif not new.rest:
            yield Mismatch(Misfit.KEYWORD_ONLY if name in new.named else Misfit.LACKS, name)
        elif by_name_too:
            yield from _by_keyword(parameter, new)
            if name in new.named and _is_required(new.named[name]):
                yield Mismatch(Misfit.REQUIRES_KEYWORD, name)
        return
    counterpart = new.positional[index]
    if by_name_too and counterpart.name != name:
        renamed = Mismatch(Misfit.RENAMED, name, counterpart.name)
        yield Mismatch(Misfit.MOVED, name) if name in new.named else renamed
    elif by_name_too and counterpart.kind is Parameter.POSITIONAL_ONLY:
        yield Mismatch(Misfit.POSITIONAL_ONLY, name)
    else:
        yield from _default(parameter, counterpart)


def _by_keyword(parameter: Parameter, new: Parameters) -> Iterator[Mismatch]:
    if parameter.name in new.named:
        yield from _default(parameter, new.named[parameter.name])
    elif not new.extra:
        yield Mismatch(Misfit.LACKS_KEYWORD if new.rest else Misfit.LACKS, parameter.name)


def _default(parameter: Parameter, counterpart: Parameter) -> Iterator[Mismatch]:
    if _is_required(counterpart) and not _is_required(parameter):
        yield Mismatch(Misfit.REQUIRES_OPTIONAL, counterpart.name)


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty
