"""Whether one signature takes every call that another takes."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import Parameter, Signature

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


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
    return list(dict.fromkeys(_mismatches(original, new)))


def _mismatches(original: Parameters, new: Parameters) -> Iterator[str]:
    for index, parameter in enumerate(original.positional):
        yield from _positional(parameter, index, new)
    for parameter in original.keyword_only:
        yield from _by_keyword(parameter, new)
        if original.rest and new.named.get(parameter.name) in new.positional:
            yield f"takes {parameter.name!r} by position, where *{original.rest} would fill it"
        elif new.named.get(parameter.name) in new.positional[: len(original.positional)]:
            yield f"takes {parameter.name!r} in another parameter's position"
    if original.rest and not new.rest:
        yield f"does not take *{original.rest}"
    if original.extra and not new.extra:
        yield f"does not take **{original.extra}"
    for parameter in new.positional[len(original.positional) :] + new.keyword_only:
        always_named = parameter.kind in _NAMED and parameter.name in original.named
        if _is_required(parameter) and not always_named:
            yield f"requires {parameter.name!r}, which callers do not pass"


def _positional(parameter: Parameter, index: int, new: Parameters) -> Iterator[str]:
    name = parameter.name
    by_name_too = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
    if index >= len(new.positional):
        if not new.rest:
            yield f"takes {name!r} by keyword only" if name in new.named else _lacks(name)
        elif by_name_too:
            yield from _by_keyword(parameter, new)
            if name in new.named and _is_required(new.named[name]):
                yield f"requires {name!r} by keyword, but callers may pass it by position"
        return
    counterpart = new.positional[index]
    if by_name_too and counterpart.name != name:
        moved = name in new.named
        yield (
            f"takes {name!r} in another position"
            if moved
            else f"{_lacks(name)} (it has {counterpart.name!r} there)"
        )
    elif by_name_too and counterpart.kind is Parameter.POSITIONAL_ONLY:
        yield f"takes {name!r} by position only"
    else:
        yield from _default(parameter, counterpart)


def _by_keyword(parameter: Parameter, new: Parameters) -> Iterator[str]:
    if parameter.name in new.named:
        yield from _default(parameter, new.named[parameter.name])
    elif not new.extra:
        yield f"{_lacks(parameter.name)} by keyword" if new.rest else _lacks(parameter.name)


def _default(parameter: Parameter, counterpart: Parameter) -> Iterator[str]:
    if _is_required(counterpart) and not _is_required(parameter):
        yield f"requires {counterpart.name!r}, which callers may leave out"


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def _lacks(name: str) -> str:
    return f"does not take {name!r}"
