"""``call`` and ``unpack``: the arguments must bind, and a returned tuple must have its length."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from enum import Enum
from inspect import Parameter, Signature
from typing import NamedTuple

from patchkit._checks.facts import Routine
from patchkit._checks.findings import Kind
from patchkit._declare import Target
from patchkit._static.inference.members import decorators
from patchkit._static.inference.values import (
    ANYTHING,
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
from patchkit._static.uses.context import AuditContext, symbol_of
from patchkit._static.uses.rules import CheckResult, Problem, Rule

_LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg", "multibuffer"})
_SUPPLY_ARGUMENTS = frozenset({"autotune", "heuristics"})


class Callee(NamedTuple):
    """What a call reaches."""

    target: Target
    routine: Routine
    supplied: int
    """How many leading arguments Python passes by itself."""

    is_hosts: bool
    home: Defined | None = None


class _Fault(Enum):
    TOO_MANY = "it takes {detail}"
    TWICE = "{name!r} is passed twice"
    UNEXPECTED = "it does not take {name!r}"
    MISSING = "it needs {name!r}"
    SHIFTED = "{name} is passed as {detail!r}"


class _Failure(NamedTuple):
    how: _Fault
    name: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return self.how.value.format(name=self.name, detail=self.detail)


class CallRule(Rule):
    """The arguments of a call to the host must bind."""

    kind, forms = "call", ("call",)

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        call = use.node
        assert isinstance(call, ast.Call)
        values, is_partial = context.values(use, call.func), False
        if isinstance(call.func, ast.Subscript):
            kernels = [v for v in context.values(use, call.func.value) if is_function(v)]
            if kernels and "jit" in (forms := decorators(kernels[0].node)):
                values, is_partial = tuple(kernels), bool(forms & _SUPPLY_ARGUMENTS)
                call = without_launch_options(call)
        found = [callee_of(context, v) for v in with_subclasses(context, values) if v != ANYTHING]
        callees = [callee for callee in found if callee]
        if not callees or len(callees) < len(found) or not callees[0].is_hosts:
            return None
        failures = [list(_failures(callee, call, is_partial)) for callee in callees]
        target, routine, _, _, home = callees[0]
        result = CheckResult(target, declaration=home and context.declaration(home))
        if not all(each for each, callee in zip(failures, callees, strict=True) if callee.is_hosts):
            return result
        first = values[0]
        is_built = is_class(first) and context.resolver.is_hosts(first)
        is_patched = context.is_patched(target, call) or (
            is_built and target.path[0] in context.patched
        )
        certain = routine.exact and ANYTHING not in values and not is_patched and all(failures)
        certain = certain and not _may_be_overridden(context, use, first)
        # Of an abstract method, only the overrides are ever called.
        is_abstract = isinstance(first, Method) and "abstractmethod" in decorators(first[0].node)
        is_provable = not is_patched and (all(failures) or not (is_abstract or ANYTHING in values))
        unless = "" if is_provable else ", unless the plugin's own code takes it"
        wording = "the call does not fit {subject} in {host}" + unless + ": {found}"
        problems: dict[Hashable, Problem] = {}
        for failure in failures[0]:
            raises = failure.how is not _Fault.SHIFTED
            finding = context.finding(
                Kind.CALL, wording, target.qualname, found=failure, certain=certain and raises
            )
            is_common = not (raises and all(failures))
            problems[failure[:2]] = Problem(finding, is_provable, is_common, raises=raises)
        return result._replace(problems=problems)


def without_launch_options(call: ast.Call) -> ast.Call:
    """The launch of a Triton kernel, with only the arguments that reach the kernel."""
    return ast.Call(
        call.func, call.args, [k for k in call.keywords if k.arg not in _LAUNCH_OPTIONS]
    )


def binds(signature: Signature, call: ast.Call, supplied: int) -> bool:
    """Whether a call's arguments bind, after ``supplied`` that Python passes by itself."""
    callee = Callee(Target(""), Routine("function", signature), supplied, False)
    return all(each.how is _Fault.SHIFTED for each in _failures(callee, call, is_partial=False))


def with_subclasses(context: AuditContext, values: tuple[Value, ...]) -> Iterator[Value]:
    """The values, and for a method also its overrides in the plugin."""
    for value in values:
        yield value
        if isinstance(value, Method) and isinstance(value.receiver, Instance):
            name = getattr(value.function.node, "name", "")
            for subclass in (
                () if value.receiver.is_exact else context.subclasses(value.receiver.cls)
            ):
                if context.inference.members(subclass).method(name):
                    yield from context.inference.attribute(Instance(subclass), name)


def callee_of(context: AuditContext, value: Value) -> Callee | None:
    """The signature behind a value that is called, if it is known."""
    if is_class(value):
        if found := context.constructor(value):
            routine, home = found
            init = context.inference.members(home).method("__init__")
            is_hosts, where = (
                context.resolver.is_hosts(home),
                Defined(home.module, init or home.node),
            )
            return Callee(symbol_of(home, "__init__"), routine, 1, is_hosts, where)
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
        routine = routine._replace(exact=routine.exact and not _may_be_hidden(context, value))
    return Callee(target, routine, supplied, context.resolver.is_hosts(function), function)


def _may_be_hidden(context: AuditContext, method: Method) -> bool:
    """Whether a base from outside comes before the class that has the method."""
    mro = context.inference.searched(method.receiver)
    before = mro[: mro.index(method.owner)] if method.owner in mro else []
    return any(isinstance(base, Outside) and not base.standard_class() for base in before)


def _may_be_overridden(context: AuditContext, use: Use, value: Value) -> bool:
    if not isinstance(value, Method) or isinstance(value.receiver, Super):
        return False
    owner = getattr(getattr(use.node, "func", None), "value", use.node)
    if is_class(value.receiver) and last_name(owner) == symbol_of(value.receiver).name:
        return False  # it is called on the class by name, so no subclass is involved
    cls = value.receiver if is_class(value.receiver) else value.receiver[0]
    if getattr(value.receiver, "is_exact", False) or not context.resolver.is_hosts(cls):  # type: ignore[arg-type]
        return False
    method = getattr(value.function.node, "name", "")
    definition, texts = f"def {method}(", context.texts_with(method)
    name = symbol_of(value.owner).name
    return sum(text.count(definition) for _, text in texts if name in text) > 1


def _failures(callee: Callee, call: ast.Call, is_partial: bool) -> Iterator[_Failure]:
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
        yield _Failure(_Fault.TOO_MANY, "", f"{len(slots)} positional arguments, not {len(given)}")
    for name in keywords:
        if name in filled and name in named:
            yield _Failure(_Fault.TWICE, name)
        elif name not in named and Parameter.VAR_KEYWORD not in kinds:
            yield _Failure(_Fault.UNEXPECTED, name)
    if not (is_partial or len(keywords) < len(call.keywords)):
        for parameter in dict.fromkeys([*slots, *named.values()]):
            is_given = parameter.name in filled or (any(starred) and parameter in slots)
            is_given |= parameter.name in keywords and parameter.name in named
            if parameter.default is Parameter.empty and not is_given:
                yield _Failure(_Fault.MISSING, parameter.name)
    # A parameter that is put in among the others shifts the arguments after it.
    for argument, name in zip(given, filled, strict=False):
        meant = last_name(argument) if not isinstance(argument, ast.Call) else ""
        if meant != name and meant in named and meant not in keywords:
            yield _Failure(_Fault.SHIFTED, meant, name)
