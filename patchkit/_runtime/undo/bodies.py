"""For each function with changes inside its body: the host's code, and those changes.

The function keeps its identity and is given other code, which is always compiled afresh from the
host's source and all of the changes, so they can come and go in any order.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import linecache
import re
import weakref
from ast import PyCF_ONLY_AST
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from patchkit._checks.bodies.definitions import Definition, Outline, compile_quietly
from patchkit._checks.bodies.judging import HostBody, joint_problem
from patchkit._checks.bodies.rewriting import Placed, rewritten
from patchkit._checks.bytecode import nested
from patchkit._errors import Refusal
from patchkit._runtime.lock import LOCK

_MARK = "patchkit: code of function "
_SET_BY_DECORATORS = inspect.CO_ITERABLE_COROUTINE


class Bindings:
    """Holds a change's ``names`` among the host's globals, for as long as any code reads them.

    Compilers follow a global, which they would not an object among a function's constants. And a
    generator or a closure that was made under the change may run long after a revert.
    """

    def __init__(self, namespace: dict[str, Any], label: str, values: Mapping[str, object]) -> None:
        self.aliases: dict[str, str] = {}
        stem = "_patchkit_" + re.sub(r"\W", "_", label.partition(" ")[0])
        for name, value in values.items():
            spellings = (f"{stem}_{name}{number or ''}" for number in itertools.count())
            alias = self.aliases[name] = next(s for s in spellings if s not in namespace)
            namespace[alias] = value
            weakref.finalize(self, namespace.pop, alias, None).atexit = False

    def last_as_long_as(self, code: CodeType) -> None:
        for part in nested(code):
            if any(alias in part.co_names for alias in self.aliases.values()):
                weakref.finalize(part, lambda kept: None, self).atexit = False


@dataclass(eq=False)
class BodyChange:
    """One patch's rewrite of one function."""

    label: str
    position: tuple[int, int]
    placed: Placed
    values: Mapping[str, object]
    bindings: Bindings | None = None


@dataclass(eq=False)
class EditedFunction:
    """A function, its original code and its rewrites. ``push`` and ``pull`` run under the lock."""

    function: FunctionType
    original: CodeType
    definition: Definition
    installed: CodeType
    changes: list[BodyChange] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return self.function.__code__ is self.installed

    @property
    def holder(self) -> object:
        """The object that is edited in place: the function, or a Triton kernel."""
        return self.function

    def push(self, change: BodyChange) -> None:
        """Add a change. If that raises, ``pull`` puts the function back as it was."""
        for other in self.changes:
            if site := change.placed.clash(other.placed):
                raise Refusal(
                    f"{other.label} has already changed that code, on line {site.line} of "
                    f"{self.function.__qualname__}, and the first stands"
                )
        namespace = self.function.__globals__
        change.bindings = Bindings(namespace, change.label, change.values)
        change.placed = change.placed._replace(aliases=change.bindings.aliases)
        body = HostBody(self.definition, namespace.get("__name__", ""), namespace.__contains__)
        if problem := joint_problem(body, [other.placed for other in (*self.changes, change)]):
            raise Refusal(
                f"{self.function.__qualname__} cannot take it together with "
                f"{', '.join(other.label for other in self.changes)}: {problem}"
            )
        self.changes = sorted([*self.changes, change], key=lambda other: other.position)
        self._rebuild()

    def pull(self, change: BodyChange) -> None:
        """Take a change out. It can be repeated after an interrupt."""
        self.changes = [other for other in self.changes if other is not change]
        if self.is_ours:
            self._rebuild()
        if change.bindings and (hook := change.placed.rewrite.hook):
            self.function.__globals__[change.bindings.aliases[hook]] = _call_through
        change.bindings = None

    def _rebuild(self) -> None:
        code = self.original
        if self.changes:
            code = rewritten(self.definition, [change.placed for change in self.changes])
            code = code.replace(
                co_flags=code.co_flags | self.original.co_flags & _SET_BY_DECORATORS,
                co_consts=(*code.co_consts, *filter(_is_mark, self.original.co_consts)),
            )
            self._keep_bindings(code)
        self.installed = self.function.__code__ = code

    def _keep_bindings(self, code: CodeType) -> None:
        for change in self.changes:
            if change.bindings:
                change.bindings.last_as_long_as(code)


def _call_through(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a reverted hook becomes, for the calls that are still under way."""
    return original(*args, **kwargs)


_EDITED: weakref.WeakValueDictionary[int, EditedFunction] = weakref.WeakValueDictionary()


def edited_function(function: FunctionType) -> EditedFunction:
    """The one record of a function. Raises ``Refusal`` unless its source is what is running."""
    with LOCK:
        code, known = function.__code__, _EDITED.get(id(function))
        if known and known.is_ours:
            return known
    fresh = EditedFunction(function, code, definition_of(function, code), code)
    with LOCK:
        known = _EDITED.get(id(function))
        if not (known and known.is_ours):
            known = _EDITED[id(function)] = fresh
        return known


def mark(function: FunctionType) -> str:
    """Put a constant in a function's code, by which its frames differ from its siblings'.

    Closures of one factory share their code, and a frame does not say whose it is. Edits and
    compilers keep the constant.
    """
    constant = f"{_MARK}{id(function)}"

    def marked(code: CodeType) -> CodeType:
        return code.replace(co_consts=(*code.co_consts, constant))

    with LOCK:
        known = _EDITED.get(id(function))
        if constant in filter(_is_mark, function.__code__.co_consts):
            return constant
        if known and known.is_ours:
            known.original = marked(known.original)
            known._rebuild()
        else:
            function.__code__ = marked(function.__code__)
    return constant


def _is_mark(constant: object) -> bool:
    return type(constant) is str and constant.startswith(_MARK)


def definition_of(function: FunctionType, code: CodeType) -> Definition:
    """The source of a function's code. Raises ``Refusal`` unless that is what is running."""
    name, filename = function.__qualname__, code.co_filename
    if code.co_name == "<lambda>":
        raise Refusal("its target is a lambda, which has no statements to find (use Wrap)")
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename, function.__globals__))
    if not text:
        raise Refusal(f"the source of {name} cannot be read from {filename}")
    try:
        definition = _outline(filename, text).definition(code.co_name, code.co_firstlineno)
        if definition and _essence(definition.code) == _essence(code):
            return definition
    except (SyntaxError, ValueError):
        pass
    raise Refusal(
        f"the source in {filename} is not what {name} is running: the file has changed since it "
        "was imported, or something else has rewritten the function"
    )


@lru_cache(maxsize=32)
def _outline(filename: str, text: str) -> Outline:
    # Pause the collector. The tree is short-lived, but would trigger a full collection over all of
    # a large host's objects.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return Outline(filename, text, compile_quietly(text, filename, PyCF_ONLY_AST))
    finally:
        if was_collecting:
            gc.enable()


def _essence(code: CodeType) -> CodeType:
    """The code without our marks, decorator flags and positions, for comparison.

    Positions depend on how a cached file was compiled.
    """
    own = itertools.filterfalse(_is_mark, code.co_consts)
    constants = tuple(_essence(c) if isinstance(c, CodeType) else c for c in own)
    flags = code.co_flags & ~_SET_BY_DECORATORS
    return code.replace(co_consts=constants, co_flags=flags, co_linetable=b"")
