"""Effects that change a function's body: edits, and the repair of ``super(C, self)``.

Once the name ``C`` leads to a subclass, ``super(C, self)`` in the original class would call the
method that makes the call. So those calls are pinned to the original.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from types import FunctionType, SimpleNamespace

from patchkit._checks.bodies.definitions import FunctionNode
from patchkit._checks.bodies.judging import HostBody
from patchkit._checks.bodies.rewriting import Placed
from patchkit._checks.bodies.sites import find_sites
from patchkit._checks.bytecode import Step, nested, steps_of
from patchkit._declare import Tier
from patchkit._declare.changes.rewrite import Rewrite
from patchkit._errors import Refusal
from patchkit._runtime.applying.effects import Effect
from patchkit._runtime.applying.locate import Location, place_now
from patchkit._runtime.attributes.access import ABSENT, Place, look_up
from patchkit._runtime.attributes.descriptors import LruCache
from patchkit._runtime.attributes.functions import function_at, kernel_behind, layers_behind
from patchkit._runtime.imports.inspection import running_frames
from patchkit._runtime.undo.bodies import BodyChange, EditedFunction, edited_function
from patchkit._runtime.undo.journal import JOURNAL
from patchkit._runtime.undo.kernels import edited_kernel


class LiveBody:
    """The function that a located target runs. Building one may raise ``Refusal``."""

    def __init__(self, location: Location, added: Collection[str]) -> None:
        if cause := _replacement(location, location.place):
            raise Refusal(cause)
        self._location = location
        self._edited: EditedFunction
        if kernel := kernel_behind(location.found, location.target.name):
            self._edited = edited_kernel(kernel)
        else:
            self._edited = edited_function(
                function_at(location.target, location.place, location.found)
            )
        namespace = self._edited.function.__globals__
        module = namespace.get("__name__", location.module)

        def has_global(name: str) -> bool:
            return name in namespace or f"{module}:{name}" in added

        self.facts = HostBody(self._edited.definition, module, has_global)

    def effect(
        self,
        rewrite: Rewrite,
        values: Mapping[str, object],
        label: str,
        position: tuple[int, int],
        warnings: Sequence[str],
    ) -> Effect:
        placed = Placed(rewrite, find_sites(self._edited.definition.node, rewrite), {})
        change = BodyChange(label, position, placed, values)
        return BodyEffect(self._location, self._edited, change, [*warnings, *self._leftovers()])

    def _leftovers(self) -> Iterator[str]:
        """Warnings about what the change comes too late for: cached results and running calls."""
        target = self._location.target
        for layer in layers_behind(self._location.found, target.name):
            if type(layer) is LruCache and layer.cache_info().currsize:
                yield f"{target} keeps the results that it had cached before"
        codes = self._edited.original, self._edited.installed
        if any(frame.f_code is code for frame in running_frames() for code in codes):
            yield f"a call of {target} was under way, and goes on as it was"


@dataclass(eq=False)
class BodyEffect(Effect):
    """The effect of an ``Edit`` or a ``WrapCall``."""

    location: Location
    edited: EditedFunction
    change: BodyChange
    notes: Sequence[str]
    earlier: list[BodyEffect] = field(default_factory=list)
    """The same change in the functions from before a reload, which others may still hold."""

    @property
    def module(self) -> str:
        return self.location.module

    @property
    def warnings(self) -> Sequence[str]:
        return self.notes

    @property
    def copied_original(self) -> object:
        return self

    def commit(self, stale_original: object) -> None:
        self.edited.push(self.change)
        if isinstance(stale_original, BodyEffect):
            for effect in (*stale_original.earlier, stale_original):
                if effect.edited.function is not self.edited.function and effect.edited.is_ours:
                    self.earlier.append(effect)
                    with suppress(Refusal):
                        effect.edited.push(effect.change)

    def withdraw(self) -> None:
        for effect in (self, *self.earlier):
            effect.edited.pull(effect.change)

    def displacement(self) -> str | None:
        target, place = self.location.target, place_now(self.location)
        if not self.edited.is_ours:
            return f"the code of {target} has since been swapped for other code"
        if cause := _replacement(self.location, place):
            return cause
        value = place.visible()
        if value is ABSENT and (place.in_class or place.is_entry or self._was_held()):
            return f"{target} has been removed since"
        value = self.location.found if value is ABSENT else value
        layers = [*layers_behind(value, target.name), kernel_behind(value, target.name)]
        if any(layer is self.edited.holder for layer in layers):
            return None
        return f"{target} has since been overwritten with something that does not run its body"

    def _was_held(self) -> bool:
        return self.location.place.in_module and "__getattr__" not in vars(
            self.location.place.owner
        )


def _replacement(location: Location, place: Place) -> str | None:
    rival = JOURNAL.bottom_layer(place, Tier.REPLACE)
    return (
        f"{rival.label} has replaced {location.target}, so its body does not run" if rival else None
    )


_HOLDER = "holder_of_original"


def pin_super_calls(
    cls: type, label: str, position: tuple[int, int], warnings: list[str]
) -> Iterator[tuple[EditedFunction, BodyChange]]:
    """The edits that keep each ``super(cls, self)`` in a class's methods meaning that class."""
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
            # The class goes in a holder object: a global that held it would be rebound as a copy.
            pinned = ast.Attribute(ast.Name(_HOLDER, ast.Load()), "cls", ast.Load())
            new = ast.Call(call.func, [pinned, *call.args[1:]], [])
            rewrite = Rewrite([call], [new], {_HOLDER: SimpleNamespace(cls=cls)}, 1)
            yield Placed(rewrite, find_sites(node, rewrite), {})
