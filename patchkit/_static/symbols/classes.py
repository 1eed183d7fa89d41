"""What the rules want to know of functions and classes, read from source."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from inspect import CO_NEWLOCALS, Parameter, Signature
from types import CodeType

from patchkit._checks.bodies.definitions import is_kernel
from patchkit._checks.bytecode import methods_provide, nested, self_use
from patchkit._checks.facts import Form, Routine
from patchkit._static.files.trees import Unreadable
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import Function, bytecode_of, last_name
from patchkit._static.symbols.lookups import Defined, Lookup, Outside
from patchkit._static.symbols.resolver import Resolver

_FORMS: dict[str, Form] = {
    "classmethod": "classmethod",
    "staticmethod": "staticmethod",
    "property": "property",
    "cached_property": "property",
}
_IMPLIED_FORMS: dict[str, Form] = {
    "__new__": "staticmethod",
    "__init_subclass__": "classmethod",
    "__class_getitem__": "classmethod",
}
# Decorators of the standard library and of torch that leave the parameters as they are.
KEEP_SIGNATURE = frozenset(
    {
        *_FORMS,
        *("abstractmethod", "asynccontextmanager", "cache", "contextmanager", "deprecated"),
        *("final", "lru_cache", "no_type_check", "override"),
        *("enable_grad", "inference_mode", "no_grad"),
    }
)


def routine_of(resolver: Resolver, found: Lookup, with_code: bool = False) -> Routine | None:
    """Describe the function, lambda, property or class that a lookup found."""
    first = found.things[0] if found.things else None
    if not isinstance(first, Defined):
        return None
    node = assigned_value(first.node) or first.node
    if isinstance(node, ast.ClassDef):
        constructor = routine_of(resolver, resolver.descend(found, ["__init__"]))
        if constructor is None:
            return Routine("class", None)
        exact = constructor.exact and not node.decorator_list
        return Routine("class", constructor.signature, exact=exact)
    if not isinstance(node, Function | ast.Lambda):
        return None
    routine = node_routine(node, first.module.path if with_code else None)
    is_alone = len(found.things) == 1 or routine.form == "property"
    return routine._replace(exact=routine.exact and first.exact and is_alone)


def node_routine(node: Function | ast.Lambda, path: str | None) -> Routine:
    """Describe a definition; with its code, if the path of its file is given."""
    decorators = [last_name(decorator) for decorator in getattr(node, "decorator_list", ())]
    forms = [_FORMS[name] for name in decorators if name in _FORMS]
    implied = _IMPLIED_FORMS.get(getattr(node, "name", ""), "function")
    is_bare_kernel = isinstance(node, Function) and decorators == ["jit"] and is_kernel(node)
    return Routine(
        forms[0] if forms else implied,
        _signature(node.args),
        is_async=isinstance(node, ast.AsyncFunctionDef) and not _yields(node),
        exact=KEEP_SIGNATURE.issuperset(decorators) or is_bare_kernel,
        code=_code_of(node, path) if path else None,
    )


def _yields(node: ast.AST) -> bool:
    return any(
        isinstance(child, ast.Yield) or (not isinstance(child, Function) and _yields(child))
        for child in ast.iter_child_nodes(node)
    )


def _signature(arguments: ast.arguments) -> Signature | None:
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    parameters = [
        Parameter(
            argument.arg,
            Parameter.POSITIONAL_OR_KEYWORD
            if argument in arguments.args
            else Parameter.POSITIONAL_ONLY,
            default=Parameter.empty if index < required else ...,
        )
        for index, argument in enumerate(positional)
    ]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for argument, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        default = Parameter.empty if value is None else ...
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default))
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    try:
        return Signature(parameters)
    except ValueError:  # a repeated name, which only the compiler rejects
        return None


def _code_of(node: Function | ast.Lambda, path: str) -> CodeType | None:
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    name = getattr(node, "name", "<lambda>")
    try:
        inside = list(nested(bytecode_of([statement], path)))
    except Unreadable:
        return None
    return next(code for code in inside[1:] if code.co_name == name)


class SourceClass:
    """The attributes of a class, of its bases, and of its subclasses in the same module."""

    def __init__(self, resolver: Resolver, cls: Defined) -> None:
        assert isinstance(cls.node, ast.ClassDef)
        self.name = cls.node.name
        self._resolver = resolver
        self._cls = cls
        self._mro = resolver.mro(cls)

    def lacks_private_method(self, name: str) -> bool:
        return False  # a base with __getattr__ is usually outside this source

    def provides(self, attribute: str) -> bool | None:
        member = self._member(attribute)
        if member or hasattr(type, attribute) or attribute in self._declared(self._mro):
            return True
        found = methods_provide(self._methods, attribute)
        if found:
            return True
        subclasses = list(self._subclasses())
        if attribute in self._declared(subclasses) or methods_provide(
            _methods(subclasses), attribute
        ):
            return True
        intercepts = {"__getattr__", "__getattribute__"} & self._declared(self._mro)
        return None if member is None or intercepts or self._standard_state() else found

    def attributes(self) -> set[str]:
        return self._declared(self._mro).union(*(self_use(c).sets for c in self._methods))

    def _member(self, name: str) -> bool | None:
        return self._resolver.descend(Lookup(True, (self._cls,)), [name]).exists

    def _standard_state(self) -> bool:
        """Whether a base from the standard library may set attributes in its own ``__init__``."""
        bases = (base.standard_class() for base in self._mro if isinstance(base, Outside))
        stateless = ("abc", "builtins", "typing")
        return any(base is not None and base.__module__ not in stateless for base in bases)

    @cached_property
    def _methods(self) -> list[CodeType]:
        return list(_methods(self._mro))

    def _subclasses(self) -> Iterator[Defined | Outside]:
        module = self._cls.module
        for node in module.node.body:
            if isinstance(node, ast.ClassDef) and node is not self._cls.node:
                mro = self._resolver.mro(Defined(module, node))
                if any(isinstance(c, Defined) and c.node is self._cls.node for c in mro):
                    yield mro[0]

    @staticmethod
    def _declared(classes: list[Defined | Outside]) -> set[str]:
        names: set[str] = set()
        for cls in classes:
            if isinstance(cls, Defined) and isinstance(cls.node, ast.ClassDef):
                scope = cls.module.scope_of(cls.node)
                names |= {*scope.names, *scope.annotated}
        return names


def _methods(classes: list[Defined | Outside]) -> Iterator[CodeType]:
    for cls in classes:
        if isinstance(cls, Defined) and isinstance(cls.node, ast.ClassDef):
            with suppress(Unreadable):
                inside = nested(bytecode_of([cls.node], cls.module.path))
                bodies = (code for code in inside if not code.co_flags & CO_NEWLOCALS)
                body = next(code for code in bodies if code.co_name == cls.node.name)
                yield from (code for code in body.co_consts if isinstance(code, CodeType))
