"""What a function does with ``self``, read from its code object.

Bytecode serves both sources of facts: a live function carries it even where its source is gone,
and source compiles to it without being run.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_READS = ("LOAD_ATTR", "LOAD_METHOD")
_PROBES = frozenset({"hasattr", "getattr", "vars", "dir", "__dict__"})
_SETTERS = frozenset({"setattr", "__setattr__", "__dict__", "vars"})
# These restore what another method has set, so they add no name of their own.
_RESTORERS = frozenset({"__setstate__", "__copy__", "__deepcopy__", "__setattr__"})


class Step(NamedTuple):
    """One bytecode instruction."""

    operation: str
    argument: object


class SelfUse(NamedTuple):
    """What a function reads from its ``self``, and what it sets there."""

    needs: tuple[str, ...]
    """Attributes that are read without being set or probed for, in order of appearance."""

    sets: frozenset[str]
    sets_unnamed: bool
    """Whether attributes are set under names that are computed at run time."""

    calls: frozenset[str] = frozenset()
    """Attributes that are called as methods."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code object and all those defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(maxsize=512)
def self_use(code: CodeType, position: int = 0) -> SelfUse:
    """How a function treats the attributes of its parameter at ``position``."""
    if position >= code.co_argcount:
        return SelfUse((), frozenset(), False)
    me = code.co_varnames[position]
    steps = [step for part in _seeing(code, me) for step in steps_of(part)]
    names = {name for part in nested(code) for name in part.co_names}
    texts = {text for part in nested(code) for text in _strings(part.co_consts)}
    reads, sets, calls, sets_unnamed = [], set(), set(), False
    for index, step in enumerate(steps):
        if not (step.operation.startswith(_LOADS) and step.argument == me):
            continue
        operation, name = steps[index + 1]
        if operation in _READS:
            reads.append(str(name))
            if operation == "LOAD_METHOD":
                calls.add(str(name))
        elif operation == "STORE_ATTR":
            sets.add(str(name))
        sets_unnamed |= _sets_unnamed(steps[max(index - 1, 0)], steps[index + 1 : index + 4])
    if names & _SETTERS:
        sets |= texts
    rebound = Step("STORE_FAST", me) in steps or Step("STORE_DEREF", me) in steps
    if rebound or sets_unnamed or "AttributeError" in names:
        reads = []
    spared = sets | texts if names & _PROBES else sets
    needs = tuple(name for name in dict.fromkeys(reads) if name not in spared)
    return SelfUse(needs, frozenset(sets), sets_unnamed, frozenset(calls))


def methods_provide(methods: Iterable[CodeType], attribute: str) -> bool | None:
    """Whether a class's own methods show that its instances have the attribute.

    One that they read unguarded counts: a subclass or some other code of the host must set it.
    """
    methods = list(methods)
    for code in methods:
        if mentions(code, attribute):
            use = self_use(code)
            builds_instances = code.co_varnames[:1] != ("self",) and stores(code, attribute)
            if attribute in use.sets or attribute in use.needs or builds_instances:
                return True
    for code in methods:
        sets = any(_SETTERS.intersection(part.co_names) for part in nested(code))
        if sets and code.co_name not in _RESTORERS and self_use(code).sets_unnamed:
            return None
    return False


def mentions(code: CodeType, name: str) -> bool:
    """Whether the code has the name at all. This spares most functions from being disassembled."""
    return any(name in part.co_names or name in _strings(part.co_consts) for part in nested(code))


def stores(code: CodeType, attribute: str) -> bool:
    """Whether the code sets the attribute on any object at all."""
    parts = (part for part in nested(code) if attribute in part.co_names)
    return any(Step("STORE_ATTR", attribute) in steps_of(part) for part in parts)


def _seeing(code: CodeType, variable: str) -> Iterator[CodeType]:
    """The code object and the closures inside it that share its variable."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _seeing(constant, variable)


def steps_of(code: CodeType) -> Iterator[Step]:
    """The instructions of a code object, spelled the same on every supported Python."""
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation.count("_FAST") == 2:
            # From Python 3.13 two accesses may share one instruction, as in STORE_FAST_LOAD_FAST.
            yield Step("STORE_FAST" if operation.startswith("STORE") else "LOAD_FAST", argument[0])
            yield Step(
                "STORE_FAST" if operation.endswith("STORE_FAST") else "LOAD_FAST", argument[1]
            )
        elif (
            operation == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1
        ):
            yield Step("LOAD_METHOD", argument)
        elif operation not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield Step(operation, argument)


def _sets_unnamed(before: Step, after: list[Step]) -> bool:
    if before.argument in ("setattr", "__setattr__"):
        # A constant that is followed by more text, as in f"_{name}", is only a prefix.
        return after[0].operation != "LOAD_CONST" or any(
            step.operation.startswith(("FORMAT_", "BINARY_")) for step in after
        )
    if before.argument != "vars" and after[0].argument != "__dict__":
        return False
    stored = ("STORE_ATTR", "STORE_SUBSCR")
    return any(s.argument in ("update", "setdefault") or s.operation in stored for s in after)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
