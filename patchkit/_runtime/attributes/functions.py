"""Finds the function whose body runs when a target is called."""

from __future__ import annotations

from itertools import pairwise
from types import FunctionType
from typing import Any

from patchkit._declare import Target
from patchkit._errors import Refusal
from patchkit._runtime.attributes.access import ABSENT, Place, is_class, look_up
from patchkit._runtime.attributes.callees import held_by
from patchkit._runtime.attributes.descriptors import inner_layers
from patchkit._runtime.imports.inspection import namespace_of

_MOST_FUNCTIONS = 50


def layers_behind(value: object, name: str) -> list[Any]:
    """The layers of a decorated value, outermost first, down to the function called ``name``.

    A decorator without ``functools.wraps`` sets no ``__wrapped__``, so closures are searched too.
    """
    routes = [_down_to_own_function(_declared(value), name)]
    seen = {id(layer) for layer in routes[0]}
    for route in routes:
        last = route[-1]
        if type(last) is not FunctionType or len(routes) > _MOST_FUNCTIONS:
            continue
        if last.__code__.co_name == name:
            return route
        for inner in held_by(last):
            if id(inner) not in seen and callable(inner):
                seen.add(id(inner))
                routes.append([*route, *_down_to_own_function(_declared(inner), name)])
    return routes[0]


def _declared(value: object) -> list[object]:
    chain = inner_layers(value)
    is_object = not is_class(chain[-1]) and type(chain[-1]) is not FunctionType
    wrapped = namespace_of(chain[-1]).get("__wrapped__") if is_object else None
    return chain if wrapped is None else [*chain, *inner_layers(wrapped)]


def _down_to_own_function(chain: list[object], name: str) -> list[object]:
    """Cut the chain at a ``def`` of that name that calls the next without being its decorator."""
    for depth, (outer, inner) in enumerate(pairwise(chain), start=1):
        if type(outer) is not FunctionType or outer.__code__.co_name != name:
            continue
        if not any(map(callable, held_by(outer))) and _has_its_own_name(inner):
            return chain[:depth]
    return chain


def _has_its_own_name(function: Any) -> bool:
    first, *path = str(getattr(function, "__qualname__", "")).split(".")
    found = look_up(getattr(function, "__globals__", {}).get(first), path)
    return getattr(found, "__func__", found) is function


def kernel_behind(value: object, name: str) -> Any:
    """The object that Triton has made of a function, if the value is one or wraps one.

    Of several, such as an autotuner and the kernel in it, the innermost.
    """
    kernel: Any = next((layer for layer in layers_behind(value, name) if _is_kernel(layer)), None)
    while kernel is not None and _is_kernel(kernel.fn):
        kernel = kernel.fn
    return kernel


def _is_kernel(value: object) -> bool:
    return str(type(value).__module__).startswith("triton.") and "fn" in namespace_of(value)


def function_at(target: Target, place: Place, value: object) -> FunctionType:
    """The target's own function, under any decorators. Raises ``Refusal`` if it has none."""
    if place.in_class and place.read() is ABSENT:
        base = next(cls for cls in place.owner.__mro__ if place.name in vars(cls))
        # A class that a patch has replaced with a subclass is still the one that was meant.
        if base.__name__ != target.path[-2]:
            raise Refusal(
                f"{target} is inherited, and its body serves other classes too "
                f"(name {base.__module__}:{base.__qualname__}.{place.name})"
            )
    if _is_kernel(place.owner):
        kernel = Target(target.module, target.owner_path)
        raise Refusal(f"Triton never runs the code of {target} (name the kernel, {kernel})")
    function = layers_behind(value, target.name)[-1]
    if type(function) is not FunctionType:
        kind = "class" if is_class(function) else type(function).__name__
        raise Refusal(f"{target} is a {kind}, not a function written in Python")
    return function
