"""``call`` and ``unpack``: the arguments must bind, and a returned tuple must have its length."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import NamedTuple

from patchkit._checks.facts import Routine
from patchkit._declare import Target
from patchkit._static.inference.expressions import returned_expressions
from patchkit._static.inference.members import decorators
from patchkit._static.inference.values import (
    ANYTHING,
    Container,
    Instance,
    Method,
    Super,
    Value,
    is_class,
    is_function,
)
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.lookups import Defined, Outside
from patchkit._static.uses.attributes import holder
from patchkit._static.uses.scene import Scene
from patchkit._static.uses.sightings import Problem, Sighting, symbol_of

_LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg", "multibuffer"})
_SUPPLY_ARGUMENTS = frozenset({"autotune", "heuristics"})


class _Callee(NamedTuple):
    target: Target
    routine: Routine
    supplied: int
    """How many leading arguments Python passes by itself."""

    is_hosts: bool


def look_at_call(scene: Scene, use: Use) -> Sighting | None:
    call = use.node
    assert isinstance(call, ast.Call)
    values, keywords, is_partial = scene.values(use, call.func), call.keywords, False
    if isinstance(call.func, ast.Subscript):
        kernels = [v for v in scene.values(use, call.func.value) if is_function(v)]
        if kernels and "jit" in (forms := decorators(kernels[0].node)):
            values, is_partial = tuple(kernels), bool(forms & _SUPPLY_ARGUMENTS)
            keywords = [keyword for keyword in keywords if keyword.arg not in _LAUNCH_OPTIONS]
    found = [_callee(scene, value) for value in _with_heirs(scene, values) if value != ANYTHING]
    callees = [callee for callee in found if callee]
    if not callees or len(callees) < len(found) or not callees[0].is_hosts:
        return None
    call = ast.Call(call.func, call.args, keywords)
    failures = [dict(_failures(callee, call, is_partial)) for callee in callees]
    target, routine, *_ = callees[0]
    if not all(
        failure for failure, callee in zip(failures, callees, strict=True) if callee.is_hosts
    ):
        return Sighting(target)
    is_built = is_class(values[0]) and scene.resolver.is_hosts(values[0])
    is_patched = target.qualname in scene.patched or (is_built and target.path[0] in scene.patched)
    is_certain = routine.exact and ANYTHING not in values and not is_patched and all(failures)
    is_certain = is_certain and not _may_be_overridden(scene, values[0])
    # Of an abstract method, only the overrides are ever called.
    is_abstract = isinstance(values[0], Method) and "abstractmethod" in decorators(
        values[0][0].node
    )
    is_telling = not is_patched and (all(failures) or not (is_abstract or ANYTHING in values))
    subject = f"the call does not fit {target.qualname} in {scene.label}"
    if not is_telling:
        subject += ", unless the plugin's own code takes it"
    problems = {
        key: Problem(
            f"{subject}: {clause}",
            is_certain and raises,
            is_telling,
            not (raises and all(failures)),
        )
        for key, (clause, raises) in failures[0].items()
    }
    return Sighting(target, problems)


def binds(signature: Signature, call: ast.Call, supplied: int) -> bool:
    callee = _Callee(Target(""), Routine("function", signature), supplied, False)
    return not any(raises for _, (_, raises) in _failures(callee, call, is_partial=False))


def _with_heirs(scene: Scene, values: tuple[Value, ...]) -> Iterator[Value]:
    """A value that is only declared to be of a class may be of the plugin's subclass."""
    for value in values:
        yield value
        if isinstance(value, Method) and isinstance(value.receiver, Instance):
            name = getattr(value.function.node, "name", "")
            for heir in () if value.receiver.is_exact else scene.heirs(value.receiver.cls):
                if scene.inference.members(heir).method(name):
                    yield from scene.inference.attribute(Instance(heir), name)


def _callee(scene: Scene, value: Value) -> _Callee | None:
    if is_class(value):
        if found := scene.constructor(value):
            routine, home = found
            return _Callee(symbol_of(home, "__init__"), routine, 1, scene.resolver.is_hosts(home))
        return None
    if isinstance(value, Method):
        function, name = value.function, getattr(value.function.node, "name", "")
        target = symbol_of(value.owner, name)
    elif is_function(value):
        function, target = value, symbol_of(value)
    else:
        return None
    assert isinstance(function.node, Function)
    routine, supplied = node_routine(function.node, None), 0
    if isinstance(value, Method) and routine.form != "staticmethod":
        supplied = int(routine.form == "classmethod" or not is_class(value.receiver))
        routine = routine._replace(exact=routine.exact and not _may_be_hidden(scene, value))
    return _Callee(target, routine, supplied, scene.resolver.is_hosts(function))


def _may_be_hidden(scene: Scene, method: Method) -> bool:
    """Whether a base from outside comes before the class that has the method."""
    receiver = method.receiver
    lineage = scene.resolver.lineage(receiver if is_class(receiver) else receiver[0])  # type: ignore[arg-type]
    before = lineage[: lineage.index(method.owner)] if method.owner in lineage else []
    return any(isinstance(base, Outside) and not base.standard_class() for base in before)


def _may_be_overridden(scene: Scene, value: Value) -> bool:
    if not isinstance(value, Method) or isinstance(value.receiver, Super):
        return False
    cls = value.receiver if is_class(value.receiver) else value.receiver[0]
    if getattr(value.receiver, "is_exact", False) or not scene.resolver.is_hosts(cls):  # type: ignore[arg-type]
        return False
    method = getattr(value.function.node, "name", "")
    definition, texts = f"def {method}(", scene.texts_with(method)
    name = symbol_of(value.owner).name
    return sum(text.count(definition) for _, text in texts if name in text) > 1


def _failures(
    callee: _Callee, call: ast.Call, is_partial: bool
) -> Iterator[tuple[str, tuple[str, bool]]]:
    """Each with a key, a clause, and whether it raises."""
    if callee.routine.signature is None:
        return
    parameters = list(callee.routine.signature.parameters.values())
    kinds = {parameter.kind for parameter in parameters}
    slots = [p for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD][callee.supplied :]
    named = {p.name: p for p in parameters if p.kind is Parameter.KEYWORD_ONLY}
    named |= {p.name: p for p in slots if p.kind is Parameter.POSITIONAL_OR_KEYWORD}
    starred = [isinstance(argument, ast.Starred) for argument in call.args]
    given = call.args[: starred.index(True)] if any(starred) else call.args
    filled = [parameter.name for parameter in slots[: len(given)]]
    keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
    if len(given) > len(slots) and Parameter.VAR_POSITIONAL not in kinds:
        yield "too many", (f"it takes {len(slots)} positional arguments, not {len(given)}", True)
    for name in keywords:
        if name in filled and name in named:
            yield f"twice {name}", (f"{name!r} is passed twice", True)
        elif name not in named and Parameter.VAR_KEYWORD not in kinds:
            yield f"extra {name}", (f"it does not take {name!r}", True)
    if not (is_partial or len(keywords) < len(call.keywords)):
        for parameter in dict.fromkeys([*slots, *named.values()]):
            is_given = parameter.name in filled or (any(starred) and parameter in slots)
            is_given |= parameter.name in keywords and parameter.name in named
            if parameter.default is Parameter.empty and not is_given:
                yield f"lacks {parameter.name}", (f"it needs {parameter.name!r}", True)
    # A parameter that is put in among the others shifts the arguments after it.
    for argument, name in zip(given, filled, strict=False):
        meant = last_name(argument) if not isinstance(argument, ast.Call) else ""
        if meant != name and meant in named and meant not in keywords:
            yield f"shifts {meant}", (f"{meant} is passed as {name!r}", False)


def look_at_unpacking(scene: Scene, use: Use) -> Sighting | None:
    statement = use.node
    assert isinstance(statement, ast.Assign)
    names, call = getattr(statement.targets[0], "elts", []), statement.value
    call = call.value if isinstance(call, ast.Await) else call
    assert isinstance(call, ast.Call)
    values = list(_with_heirs(scene, scene.values(use, call.func)))
    callees = [value for value in values if isinstance(value, Method) or is_function(value)]
    first = _callee(scene, callees[0]) if callees else None
    if not (first and first.is_hosts):
        return None
    found = [lengths(scene, callee) for callee in callees]
    if not all(found):
        return None
    possible = sorted({length for each in found for length in each})
    has_star = any(isinstance(name, ast.Starred) for name in names)
    if len(names) in possible or (has_star and possible[-1] >= len(names) - 1):
        return Sighting(first.target)
    message = (
        f"{first.target.qualname} returns {spell_lengths(possible)} in {scene.label}, "
        f"and {len(names)} are unpacked"
    )
    is_patched = ".".join(first.target.path) in scene.patched
    is_certain = len(callees) == len(values) and first.routine.exact and not is_patched
    return Sighting(first.target, {"length": Problem(message, is_certain, not is_patched)})


def spell_lengths(possible: list[int]) -> str:
    return " or ".join(f"{length} values" if length else "no tuple" for length in possible)


def lengths(scene: Scene, callee: Method | Defined) -> set[int]:
    """Of the tuples that it returns, with 0 for what cannot be unpacked; none where unknown."""
    function = callee.function if isinstance(callee, Method) else callee
    assert isinstance(function.node, Function)
    returned = returned_expressions(function.node)
    tuples = [value.elts for value in returned if isinstance(value, ast.Tuple)]
    is_starred = any(isinstance(part, ast.Starred) for parts in tuples for part in parts)
    written = set() if is_starred else set(map(len, tuples))
    if written and len(tuples) == len(returned):
        return written  # an annotation may be out of date
    annotation = function.node.returns
    if annotation and ast.unparse(annotation) in ("None", "bool", "float", "int") and not tuples:
        return {0}
    declared = {_length(scene, value) for value in scene.inference.result(callee)}
    return set() if None in declared else written | {n for n in declared if n is not None}


def _length(scene: Scene, value: Value) -> int | None:
    if isinstance(value, Container):
        return None if value.parts is None else len(value.parts)
    if not isinstance(value, Instance):
        return None
    node = scene.inference.members(value.cls).node
    if any(last_name(base) == "NamedTuple" for base in node.bases):
        return sum(isinstance(line, ast.AnnAssign) for line in node.body)
    ways = [holder(scene, value, name) for name in ("__iter__", "__getitem__")]
    return 0 if ways == [False, False] else None
