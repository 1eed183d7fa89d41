"""Keeps ``super(C, self)`` meaning the original class, once the name ``C`` leads to another.

With a subclass in its place, that call would come back to the method that makes it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import pairwise
from types import FunctionType, SimpleNamespace

from patchkit._checks.bodies.definitions import FunctionNode
from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.bodies.sites import find_sites
from patchkit._checks.bytecode import Step, nested, steps_of
from patchkit._declare.changes.rewrite import Rewrite
from patchkit._errors import Refusal
from patchkit._runtime.attributes.access import look_up
from patchkit._runtime.attributes.functions import layers_behind
from patchkit._runtime.undo.bodies import BodyChange, EditedFunction, edited_function

_HOLDER = "holder_of_original"


def pin_super_calls(
    cls: type, label: str, position: tuple[int, int], warnings: list[str]
) -> Iterator[tuple[EditedFunction, BodyChange]]:
    for function in dict.fromkeys(_methods(cls)):
        if not _names_a_class_in_super(function):
            continue
        try:
            edited = edited_function(function)
        except Refusal as cause:
            warnings.append(
                f"{function.__qualname__} names its class in super(), which now means the "
                f"replacement, and that could not be mended: {cause}"
            )
            continue
        for placed in _sites(edited.definition.node, function, cls):
            yield edited, BodyChange(label, position, placed, placed.rewrite.names)


def _methods(cls: type) -> Iterator[FunctionType]:
    for name, member in list(vars(cls).items()):
        accessors = (member.fset, member.fdel) if issubclass(type(member), property) else ()
        for value in (member, *accessors):
            if type(function := layers_behind(value, name)[-1]) is FunctionType:
                yield function


def _names_a_class_in_super(function: FunctionType) -> bool:
    return any(
        first == Step("LOAD_GLOBAL", "super") and second.operation == "LOAD_GLOBAL"
        for code in nested(function.__code__)
        if "super" in code.co_names
        for first, second in pairwise(steps_of(code))
    )


def _sites(node: FunctionNode, function: FunctionType, cls: type) -> Iterator[Placed]:
    calls = {
        ast.unparse(call): call
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "super" and call.args
    }
    for call in calls.values():
        first, *path = ast.unparse(call.args[0]).split(".")
        if look_up(function.__globals__.get(first), path) is cls:
            # In a holder, since a global that is the class would be rebound like any copy.
            pinned = ast.Attribute(ast.Name(_HOLDER, ast.Load()), "cls", ast.Load())
            new = ast.Call(call.func, [pinned, *call.args[1:]], [])
            rewrite = Rewrite([call], [new], {_HOLDER: SimpleNamespace(cls=cls)}, 1)
            yield Placed(rewrite, find_sites(node, rewrite), {})
