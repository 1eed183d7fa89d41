"""Rebinds a replaced class in the pydantic models that embed it.

A model compiles the types of its fields into a schema. Left alone, it would go on building the
original, and would drop the replacement's own fields when it serialises one.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchkit._errors import Contained, describe_error
from patchkit._runtime.attributes.access import is_class

_COMPILED = ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__")


class Swap(NamedTuple):
    """One class that takes another's place in pydantic's fields."""

    old: type
    new: type
    replacement: type
    """Whichever of the two the patch supplies. Other models in its module are not changed."""

    warnings: list[str]


_queue: list[Swap] = []


def schedule(swap: Swap) -> None:
    """Queue a swap. Rebuilding may import, so it has to wait until the lock is free."""
    if "pydantic.main" in sys.modules:
        _queue.append(swap)


def rebuild_models() -> None:
    """Carry out the queued swaps."""
    while _queue:
        swap = _queue.pop(0)
        with Contained() as rebuilding:
            _rebuild(swap)
        if rebuilding.error is not None:
            swap.warnings.append(
                f"pydantic models may still embed the original {swap.old.__name__}: "
                f"{describe_error(rebuilding.error).splitlines()[0]}"
            )


def classes_in(annotation: object) -> Iterator[type]:
    """The classes that an annotation names, at any depth."""
    if is_class(annotation):
        yield typing.cast(type, annotation)
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def _rebuild(swap: Swap) -> None:
    models = list(dict.fromkeys(_subclasses(sys.modules["pydantic.main"].BaseModel)))
    home = swap.replacement.__module__
    is_spared = home != (swap.old if swap.new is swap.replacement else swap.new).__module__
    edits = {
        model: fields
        for model in models
        if model is swap.replacement or not (is_spared and model.__module__ == home)
        if (fields := _swapped_fields(model, swap))
    }
    stale = dict.fromkeys(edits)
    embedded = {model: _embedded(model) for model in models} if edits else {}
    while outer := [m for m in embedded if m not in stale and not embedded[m].isdisjoint(stale)]:
        stale |= dict.fromkeys(outer)
    before = {model: _snapshot(model) for model in stale}
    try:
        for model, fields in edits.items():
            _fields(model).update(fields)
        # Drop all the schemas first, since a rebuilt model reuses those that others still have.
        built = [model for model in stale if model.__pydantic_complete__]
        for model in built:
            del model.__pydantic_core_schema__
        for model in built:
            model.model_rebuild(force=True)
    except BaseException:
        for model, (fields, attributes) in before.items():
            _fields(model).update(fields)
            for name, value in attributes.items():
                setattr(model, name, value)
        raise


def _subclasses(cls: type) -> Iterator[Any]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def _fields(model: Any) -> dict[str, Any]:
    fields: dict[str, Any] = vars(model).get("__pydantic_fields__") or vars(model).get(
        "model_fields", {}
    )
    return fields


def _snapshot(model: Any) -> tuple[dict[str, Any], dict[str, object]]:
    names = (*_COMPILED, "__pydantic_complete__")
    return dict(_fields(model)), {name: vars(model)[name] for name in names if name in vars(model)}


def _embedded(model: Any) -> set[type]:
    return {cls for field in _fields(model).values() for cls in classes_in(field.annotation)}


def _swapped_fields(model: Any, swap: Swap) -> dict[str, Any]:
    changed = {}
    for name, field in _fields(model).items():
        if swap.old in classes_in(field.annotation):
            new = changed[name] = copy.copy(field)
            new.annotation = _substitute(field.annotation, swap)
            if field.default_factory is swap.old:
                new.default_factory = swap.new
            if type(field.default) is swap.old and swap.new is swap.replacement:
                swap.warnings.append(
                    f"the default of {model.__qualname__}.{name} is still an instance of the "
                    f"original {swap.old.__name__}"
                )
    return changed


def _substitute(annotation: Any, swap: Swap) -> Any:
    if annotation is swap.old:
        return swap.new
    if swap.old not in classes_in(annotation):
        return annotation
    origin = typing.get_origin(annotation)
    arguments = tuple(_substitute(argument, swap) for argument in typing.get_args(annotation))
    return (
        functools.reduce(operator.or_, arguments)
        if origin is types.UnionType
        else origin[arguments]
    )
