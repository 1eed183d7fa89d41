"""Assignments that would succeed and change nothing."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from types import GetSetDescriptorType, MemberDescriptorType

from patchkit._runtime.attributes.access import Place, class_lookup, same

_PYDANTIC_DECORATORS = (
    "validators",
    "field_validators",
    "root_validators",
    "model_validators",
    "field_serializers",
    "model_serializers",
    "computed_fields",
)
_WRAP_INIT = "so assigning it changes nothing (wrap __init__ instead)"


def why_inert(place: Place, value: object) -> str | None:
    """The cause for which putting ``value`` in the place would have no effect, if there is one."""
    if place.is_entry:
        owner = f"its owner is a {type(place.owner).__name__}"
        if not hasattr(place.owner, "__setitem__"):
            return f"{owner}, not a mapping that can be changed"
        if not same(place.read(), place.read()):
            return f"{owner}, which builds an entry on each read and hides what it stores"
        return None
    if place.in_class:
        return next(_class_causes(place.owner, place.name, value), None)
    descriptor = class_lookup(type(place.owner).__mro__, place.name)
    if hasattr(type(descriptor), "__set__") and not isinstance(
        descriptor, MemberDescriptorType | GetSetDescriptorType
    ):
        cls = type(place.owner).__name__
        return f"{place.name} is computed by the class {cls}, so patch it there"
    return None


def _class_causes(cls: type, name: str, value: object) -> Iterator[str]:
    subject = f"{cls.__name__}.{name}"
    if kind := _field_kind(cls, name):
        yield f"{subject} is a {kind} field, whose default was fixed with the class, {_WRAP_INIT}"
    decorators = getattr(cls, "__pydantic_decorators__", None)
    if decorators is not None:
        if type(value).__name__ == "PydanticDescriptorProxy" or any(
            name in getattr(decorators, kind, ()) for kind in _PYDANTIC_DECORATORS
        ):
            yield (
                f"{subject} is a pydantic validator or serializer, "
                f"and those were compiled into the class's schema, {_WRAP_INIT}"
            )
        if name in ("model_config", "__pydantic_config__") or (
            name == "model_post_init" and not getattr(cls, "__pydantic_post_init__", None)
        ):
            yield f"pydantic read {subject} when it built the class's schema, {_WRAP_INIT}"
    if name == "__post_init__" and hasattr(cls, "__dataclass_fields__") and not hasattr(cls, name):
        yield f"the generated {cls.__name__}.__init__ calls no __post_init__, {_WRAP_INIT}"
    if isinstance(cls, enum.EnumMeta) and name.isupper() and not hasattr(value, "__get__"):
        yield f"the members of the enum {cls.__name__} were fixed with the class"


def _field_kind(cls: type, name: str) -> str | None:
    field = getattr(cls, "__dataclass_fields__", {}).get(name)
    if field is not None and "CLASSVAR" not in repr(getattr(field, "_field_type", "")):
        return "dataclass"
    if hasattr(cls, "__pydantic_decorators__") and name in (
        getattr(cls, "__pydantic_fields__", None) or getattr(cls, "model_fields", ())
    ):
        return "pydantic"
    if any(attribute.name == name for attribute in getattr(cls, "__attrs_attrs__", ())):
        return "attrs"
    if issubclass(cls, tuple) and name in getattr(cls, "_fields", ()):
        return "named tuple"
    return None
