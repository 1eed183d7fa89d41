"""Whether one signature takes every call that another takes."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import Parameter, Signature

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_LACKS = "does not take {}"
_MOVED = "takes {} in another position"

Problems = Iterator[tuple[str, str]]
"""Clauses, each with the parameter that fills its gap."""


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
        """``(*args, **kwargs)`` hides the real signature instead of stating one."""
        return bool(self.rest and self.extra and not self.positional and not self.keyword_only)


def mismatches(original: Parameters, new: Parameters) -> list[str]:
    """Why ``new`` refuses or misreads some call to ``original``, as clauses without a subject."""
    names: dict[str, list[str]] = {}
    for clause, name in dict.fromkeys(each_mismatch(original, new)):
        names.setdefault(clause, []).append(repr(name))
    return [clause.format(", ".join(listed)) for clause, listed in names.items()]


def each_mismatch(original: Parameters, new: Parameters) -> Problems:
    for index, parameter in enumerate(original.positional):
        yield from _positional(parameter, index, new)
    filled_by_position = new.positional[: None if original.rest else len(original.positional)]
    for parameter in original.keyword_only:
        yield from _by_keyword(parameter, new)
        if new.named.get(parameter.name) in filled_by_position:
            yield "takes {} in a position that callers fill with something else", parameter.name
    if original.rest and not new.rest:
        yield _LACKS, f"*{original.rest}"
    if original.extra and not new.extra:
        yield _LACKS, f"**{original.extra}"
    for parameter in new.positional[len(original.positional) :] + new.keyword_only:
        is_passed = parameter.kind in _NAMED and parameter.name in original.named
        if _is_required(parameter) and not is_passed:
            yield "requires {}, which callers do not pass", parameter.name


def _positional(parameter: Parameter, index: int, new: Parameters) -> Problems:
    name = parameter.name
    by_name_too = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
    if index >= len(new.positional):
        if name in new.named and new.named[name] in new.positional and by_name_too:
            yield _MOVED, name
        elif not new.rest:
            yield "takes {} by keyword only" if name in new.named else _LACKS, name
        elif by_name_too:
            yield from _by_keyword(parameter, new)
            if name in new.named and _is_required(new.named[name]):
                yield "requires {} by keyword, which callers may pass by position", name
        return
    counterpart = new.positional[index]
    if by_name_too and counterpart.name != name:
        renamed = f"has {counterpart.name!r} in place of {{}}"
        yield _MOVED if name in new.named else renamed, name
    elif by_name_too and counterpart.kind is Parameter.POSITIONAL_ONLY:
        yield "takes {} by position only", name
    else:
        yield from _default(parameter, counterpart)


def _by_keyword(parameter: Parameter, new: Parameters) -> Problems:
    if parameter.name in new.named:
        yield from _default(parameter, new.named[parameter.name])
    elif not new.extra:
        yield f"{_LACKS} by keyword" if new.rest else _LACKS, parameter.name


def _default(parameter: Parameter, counterpart: Parameter) -> Problems:
    if _is_required(counterpart) and not _is_required(parameter):
        yield "requires {}, which callers may leave out", counterpart.name


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty
