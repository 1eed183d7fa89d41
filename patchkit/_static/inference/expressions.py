"""Follows an expression through variables, members and calls, to classes and functions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple

from patchkit._static.inference.annotations import allowed
from patchkit._static.inference.frames import Frame, Given, in_force, statements
from patchkit._static.inference.joined import Joined
from patchkit._static.inference.members import Members, decorators
from patchkit._static.inference.values import (
    UNKNOWN,
    Container,
    Instance,
    Method,
    Super,
    Value,
    Values,
    is_class,
    is_function,
    is_known,
    part_of,
    tuple_of,
    union,
)
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import Imported, assigned_value
from patchkit._static.parsing.syntax import Function, dotted, last_name
from patchkit._static.symbols.lookups import Defined, Lookup, Outside, Package, Thing

_PROPERTIES = frozenset({"property", "cached_property"})
_SAME_AS_ARGUMENT = frozenset(
    {"copy", "deepcopy", "list", "proxy", "replace", "reversed", "set", "sorted", "tuple"}
)
_DEEPEST = 60


class Installed(NamedTuple):
    """Where the plugin puts one of its functions, which tells what its parameters are."""

    original: Defined | None
    owner: Defined | None
    position: int
    """The index of ``self`` among its parameters."""


class Inference:
    """Works out what expressions may be, for a plugin under one release."""

    def __init__(self, resolver: Joined) -> None:
        self.resolver = resolver
        self.installed: dict[ast.AST, Installed] = {}
        self.users_of_mixin: Callable[[Defined], Sequence[Defined]] = lambda cls: ()
        """For a class without a base of the host's, the plugin's subclasses that have one."""
        self.calls_of: Callable[[str], Iterable[tuple[Module, Frame | None, ast.Call]]] = (
            lambda name: ()
        )
        """The plugin's calls of anything that has this name."""
        self._members: dict[ast.AST, Members] = {}
        self._known: dict[object, Values] = {}
        self._has_tests: dict[Frame, bool] = {}
        self._mros: dict[tuple[ast.AST, int], list[Members]] = {}
        self._depth = 0

    def members(self, cls: Defined) -> Members:
        if cls.node not in self._members:
            self._members[cls.node] = Members(cls._replace(exact=True))
        return self._members[cls.node]

    def mro(self, cls: Defined, skip: int = 0) -> list[Members]:
        """The members of each class in the MRO whose source is available."""
        if (key := (cls.node, skip)) not in self._mros:
            classes = self.resolver.mro(cls)[skip:]
            self._mros[key] = [self.members(c) for c in classes if isinstance(c, Defined)]
        return self._mros[key]

    def searched(self, value: Instance | Super | Defined) -> list[Defined | Outside]:
        """The classes in which Python looks for an attribute of the value, in order."""
        mro = self.resolver.mro(value if isinstance(value, Defined) else value.cls)
        if not isinstance(value, Super):
            return mro
        nodes = [getattr(base, "node", None) for base in mro]
        return mro[nodes.index(value.after.node) + 1 :] if value.after.node in nodes else []

    def method(self, mro: Sequence[Members], name: str) -> tuple[Members, Function] | None:
        holder = next((members for members in mro if name in members.scope.names), None)
        found = holder.method(name) if holder else None
        return (holder, found) if holder and found else None

    def of(self, module: Module, frame: Frame | None, node: ast.expr) -> Values:
        if node not in self._known:
            if self._depth > _DEEPEST:
                return UNKNOWN
            self._known[node] = ()  # what depends on itself adds nothing
            self._depth += 1
            values = self._of(module, frame, node)
            if frame and isinstance(node, ast.Name | ast.Attribute) and is_known(values):
                values = self._narrowed(module, frame, node, values)
            self._depth -= 1
            self._known[node] = values
        return self._known[node]

    def annotated(self, module: Module, frame: Frame | None, node: ast.expr | None) -> Values:
        def resolve(home: Module, name: ast.expr) -> tuple[Thing, ...]:
            first = (dotted(name) or [""])[0]
            if frame and home is module and any(first in f.bindings for f in frame.chain()):
                return tuple(filter(is_class, self.of(module, frame, name)))
            return self.resolver.declared(home, name).things

        if (key := ("annotation", node)) not in self._known:
            self._known[key] = allowed(module, node, resolve)
        return self._known[key]

    def attribute(self, value: Value, name: str) -> Values:
        if isinstance(value, Package):
            return self._things(self.resolver.descend(Lookup(True, (value,)), [name]))
        if not (isinstance(value, Instance | Super) or is_class(value)):
            return UNKNOWN
        if (key := (value, name)) not in self._known:
            self._known[key] = ()
            self._known[key] = self._member(value, name)
        return self._known[key]

    def _of(self, module: Module, frame: Frame | None, node: ast.expr) -> Values:
        def of(part: ast.expr) -> Values:
            return self.of(module, frame, part)

        if isinstance(node, ast.Name):
            return self._name(module, frame, node)
        if isinstance(node, ast.Attribute):
            return union(*(self.attribute(value, node.attr) for value in of(node.value))) or UNKNOWN
        if isinstance(node, ast.Call):
            return self._call(module, frame, node)
        if isinstance(node, ast.Await | ast.NamedExpr):
            return of(node.value)
        if isinstance(node, ast.IfExp):
            return union(of(node.body), of(node.orelse))
        if isinstance(node, ast.BoolOp):
            return union(
                *map(of, node.values[-1:] if isinstance(node.op, ast.And) else node.values)
            )
        if isinstance(node, ast.Tuple) and not any(isinstance(e, ast.Starred) for e in node.elts):
            return (tuple_of(*map(of, node.elts)),)
        if isinstance(node, ast.Subscript):
            return union(*(self._entry(value, node.slice) for value in of(node.value)))
        return () if isinstance(node, ast.Constant) and node.value is None else UNKNOWN

    def _entry(self, value: Value, index: ast.expr) -> Values:
        if is_class(value) or isinstance(index, ast.Slice):
            is_sized = isinstance(value, Container) and value.parts is not None
            return UNKNOWN if is_sized else (value,)
        if isinstance(value, Container) and value.parts and isinstance(index, ast.Constant):
            return part_of((value,), index.value) if isinstance(index.value, int) else UNKNOWN
        return value.entry if isinstance(value, Container) else UNKNOWN

    def _narrowed(self, module: Module, frame: Frame, node: ast.expr, values: Values) -> Values:
        """The values, plus the classes that the enclosing functions test the expression for."""
        tested = [
            around for around in frame.chain() if module.is_view and self._tests(module, around)
        ]
        text = ".".join(dotted(node)) if tested else ""
        classes = (cls for around in tested for cls in around.narrowings.get(text, ()))
        return union(values, *(self.annotated(module, frame, cls) for cls in classes))

    def _tests(self, module: Module, frame: Frame) -> bool:
        if frame not in self._has_tests:
            node: Any = frame.node
            text = "".join(module.lines[node.lineno - 1 : node.end_lineno])
            self._has_tests[frame] = "isinstance(" in text or "issubclass(" in text
        return self._has_tests[frame]

    def _name(self, module: Module, frame: Frame | None, node: ast.Name) -> Values:
        for around in frame.chain() if frame else ():
            if bindings := around.bindings.get(node.id):
                if around is frame:
                    bindings = in_force(bindings, (node.lineno, node.col_offset))
                return union(*(self._given(module, around, given) for given in bindings))
        if (key := (module, node.id)) not in self._known:
            self._known[key] = self._things(self.resolver.evaluate(module, node))
        return self._known[key]

    def _given(self, module: Module, frame: Frame, given: Given) -> Values:
        value, values = given.value, UNKNOWN
        if given.annotation:
            values = self.annotated(module, frame, given.annotation)
        if isinstance(value, ast.arg):
            values = self._receiver(module, frame, value) or values
            if not is_known(values) and not given.annotation:
                values = self._as_in_host(module, frame, value.arg)
                if not is_known(values) and module.is_view:
                    values = self._as_passed(frame, value.arg)
        elif isinstance(value, Imported):
            path = [value.name] if value.name else []
            values = self._things(self.resolver.lookup(value.module, path))
        elif isinstance(value, ast.stmt):
            values = (Defined(module, value),)
        elif value and not (given.annotation and is_known(values)):
            values = union(self.of(module, frame, value), UNKNOWN if given.annotation else ())
        return reduce(part_of, given.steps, values)

    def _receiver(self, module: Module, frame: Frame, parameter: ast.arg) -> Values:
        function = frame.node
        assert isinstance(function, Function | ast.Lambda)
        cls, position = frame.method_of and Defined(module, frame.method_of), 0
        if not cls and (place := self.installed.get(function)):
            cls, position = place.owner, place.position
            function = place.original.node if place.original else function
        own = frame.node.args  # type: ignore[attr-defined]
        forms = decorators(function) | decorators(frame.node)
        if not cls or [*own.posonlyargs, *own.args][position : position + 1] != [parameter]:
            return ()
        if "staticmethod" in forms:
            return ()
        is_implied = getattr(function, "name", "") in ("__new__", "__init_subclass__")
        classes = (frame.method_of and self.users_of_mixin(cls)) or [cls]
        return tuple(classes if "classmethod" in forms or is_implied else map(Instance, classes))

    def _as_passed(self, frame: Frame, name: str) -> Values:
        """The values that the plugin passes for an unannotated parameter, if all are known."""
        function, passed = frame.node, []
        if not isinstance(function, Function) or function.name.startswith("__"):
            return UNKNOWN
        names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
        for module, caller, call in self.calls_of(function.name):
            for callee in self.of(module, caller, call.func):
                is_bound = isinstance(callee, Method) and callee.is_bound
                called = callee.function if isinstance(callee, Method) else callee
                if isinstance(called, Defined) and called.node is function:
                    plain = takewhile(lambda node: not isinstance(node, ast.Starred), call.args)
                    given = dict(zip(names[is_bound:], plain, strict=False))
                    given |= {
                        keyword.arg: keyword.value for keyword in call.keywords if keyword.arg
                    }
                    passed += [self.of(module, caller, given[name])] if name in given else []
        return union(*passed, UNKNOWN) if all(map(is_known, passed)) else UNKNOWN

    def _as_in_host(self, module: Module, frame: Frame, name: str) -> Values:
        """An unannotated parameter's values, from the function that is replaced or overridden."""
        original = place.original if (place := self.installed.get(frame.node)) else None
        if cls := frame.method_of:
            bases = self.mro(Defined(module, cls), skip=1)
            if found := self.method(bases, getattr(frame.node, "name", "")):
                original = Defined(found[0].cls.module, found[1])
        if original and isinstance(original.node, Function):
            for argument in (*original.node.args.args, *original.node.args.kwonlyargs):
                if argument.arg == name:
                    return union(
                        self.annotated(original.module, None, argument.annotation), UNKNOWN
                    )
        return UNKNOWN

    def _things(self, found: Lookup) -> Values:
        return union(*map(self._thing, found.things)) or UNKNOWN

    def _thing(self, thing: Thing) -> Values:
        if not isinstance(thing, Defined):
            return UNKNOWN if isinstance(thing, Outside) else (thing,)
        if isinstance(thing.node, ast.AnnAssign):
            return self.annotated(thing.module, None, thing.node.annotation)
        if value := assigned_value(thing.node):
            return self.of(thing.module, None, value) or UNKNOWN
        return (thing._replace(exact=True),) if is_class(thing) or is_function(thing) else UNKNOWN

    def _member(self, value: Instance | Super | Defined, name: str) -> Values:
        besides: Values = ()
        for members in (self.members(c) for c in self.searched(value) if isinstance(c, Defined)):
            if method := members.method(name):
                found = Method(Defined(members.cls.module, method), members.cls, value)
                if not decorators(method) & _PROPERTIES:
                    return (found,)
                values = UNKNOWN if is_class(value) else self._returned(found)
            else:
                values = union(*self._assigned(members, name, on_instance=not is_class(value)))
                if name in members.scope.names and not (is_class(value) or members.stores(name)):
                    values = tuple(_bound(each, members.cls, value) for each in values)
            if is_known(values) or (method and not is_class(value)):
                return union(values, besides)
            besides = union(besides, values)  # a subclass puts something of its own there
            binding = members.scope.names.get(name)
            if binding and any(isinstance(origin, Function) for origin in binding.origins):
                break
        return UNKNOWN

    def _assigned(self, members: Members, name: str, on_instance: bool) -> Iterator[Values]:
        module, binding = members.cls.module, members.scope.names.get(name)
        origins = [*(binding.origins if binding else ()), members.scope.annotated.get(name)]
        stores = members.stores(name) if on_instance else []
        declared = [o for o in origins if isinstance(o, ast.AnnAssign)]
        if declared:
            yield self.annotated(module, None, declared[0].annotation)
            return
        yield from (self._thing(Defined(module, o)) for o in origins if isinstance(o, ast.stmt))
        for frame, given in [store for store in stores if store[1].annotation][:1] or stores:
            yield self._given(module, frame, given)

    def _call(self, module: Module, frame: Frame | None, call: ast.Call) -> Values:
        name, arguments = last_name(call), call.args
        if name == "super" and frame and isinstance(call.func, ast.Name):
            return self._super(module, frame, call)
        if name == "cast" and len(arguments) == 2:
            return self.annotated(module, frame, arguments[0])
        if name == "getattr" and len(arguments) > 1 and isinstance(arguments[1], ast.Constant):
            owners, attribute = self.of(module, frame, arguments[0]), str(arguments[1].value)
            return union(*(self.attribute(owner, attribute) for owner in owners), UNKNOWN)
        callees = self.of(module, frame, call.func)
        if is_known(callees):
            return union(*map(self.result, callees))
        if name in ("enumerate", "zip") and arguments:
            items = [part_of(self.of(module, frame, a), "item") for a in arguments]
            pair = tuple_of(*([UNKNOWN, items[0]] if name == "enumerate" else items))
            return (Container((pair,), UNKNOWN),)
        if name in _SAME_AS_ARGUMENT and arguments and dotted(call.func)[:1] != ["self"]:
            is_method = isinstance(call.func, ast.Attribute) and not dotted(call.func)
            return UNKNOWN if is_method else union(self.of(module, frame, arguments[0]), UNKNOWN)
        if isinstance(call.func, ast.Attribute):
            owners = self.of(module, frame, call.func.value)
            found = (_from_container(o, name) for o in owners if isinstance(o, Container))
            return union(*found) or UNKNOWN
        return UNKNOWN

    def _super(self, module: Module, frame: Frame, call: ast.Call) -> Values:
        if call.args:
            return tuple(Super(c, c) for c in self.of(module, frame, call.args[0]) if is_class(c))
        cls = next(filter(None, (around.method_of for around in frame.chain())), None)
        if cls is None:
            return UNKNOWN
        own = Defined(module, cls)
        return tuple(Super(each, own) for each in self.users_of_mixin(own) or [own])

    def result(self, callee: Value) -> Values:
        if is_class(callee):
            return (Instance(callee, is_exact=True),)
        if isinstance(callee, Method) or is_function(callee):
            return self._returned(callee)
        return UNKNOWN

    def _returned(self, callee: Method | Defined) -> Values:
        function = callee.function if isinstance(callee, Method) else callee
        module, node = function.module, function.node
        assert isinstance(node, Function)
        if any("contextmanager" in name for name in decorators(node)):
            return UNKNOWN
        if node.returns:
            if isinstance(callee, Method) and last_name(node.returns) == "Self":
                return (Instance(getattr(callee.receiver, "cls", callee.owner)),)
            return self.annotated(module, None, node.returns) or UNKNOWN
        if (key := ("returned", node)) not in self._known:
            self._known[key] = ()
            if isinstance(callee, Method):
                frame = self.members(callee.owner).frame_of(node)
            else:
                frame = Frame(node, None, module.path)
            found = (self.of(module, frame, value) for value in returned_expressions(node))
            self._known[key] = union(*found) or UNKNOWN
        return self._known[key]


def returned_expressions(function: Function) -> list[ast.expr]:
    """The values of a function's own ``return`` statements."""
    returns = (node for node, _ in statements(function.body) if isinstance(node, ast.Return))
    return [node.value for node in returns if node.value]


def _bound(member: Value, owner: Defined, instance: Instance | Super | Defined) -> Value:
    """Bind a function that a class body has assigned, as Python does any other method."""
    if (
        isinstance(member, Method)
        and not member.is_bound
        and "staticmethod" not in decorators(member.function.node)
    ):
        return member._replace(receiver=instance)
    return Method(member, owner, instance) if is_function(member) else member


def _from_container(container: Container, method: str) -> Values:
    if method == "items":
        return (Container((tuple_of(container.item, container.entry),), UNKNOWN),)
    if method == "values":
        return (Container(container.entry, UNKNOWN),)
    if method == "copy":
        return (container,)
    return container.entry if method in ("get", "pop", "popleft", "setdefault") else UNKNOWN
