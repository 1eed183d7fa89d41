"""One parsed source file, and the names that it may gain at run time."""

from __future__ import annotations

import ast
import copy
import re
from functools import cached_property
from types import CodeType

from patchkit._static.files.trees import module_name
from patchkit._static.parsing.scopes import Decide, Scope, assigned_value
from patchkit._static.parsing.syntax import (
    Function,
    bytecode_of,
    decode,
    last_name,
    literal_key,
    parse,
    walking,
)

_WRITES_ITS_NAMESPACE = re.compile(
    r"(?:globals|vars)\(\)(?:\.update|\.setdefault|\[[^\n]*\] *=[^=])"
    r"|sys\.modules\[__name__\]|^exec\(",
    re.M,
)
_IS_LAZY = re.compile(r"sys\.modules\[__name__\] = \w*Lazy")


def closing_exports(content: bytes) -> frozenset[object] | None:
    """The names in a literal ``__all__`` that ends a file, read without parsing the rest."""
    before, _, value = content.partition(b"\n__all__ = ")
    if b"__all__" in before:
        return None
    try:
        return frozenset(ast.literal_eval(value.decode()))
    except (SyntaxError, TypeError, ValueError):
        return None


class Module:
    """One parsed source file."""

    _decide: Decide | None = None

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.name = module_name(path)
        self.text = decode(content, path)
        self.node = parse(self.text, path)
        with walking(path):
            self.scope = Scope(self.node.body, path)
        self._class_scopes: dict[ast.ClassDef, Scope] = {}

    def under(self, decide: Decide) -> Module:
        """A view of the same tree that takes only one branch of each test that is decided."""
        view = copy.copy(self)
        view._decide, view._class_scopes = decide, {}
        with walking(self.path):
            view.scope = Scope(self.node.body, self.path, decide)
        return view

    @property
    def is_view(self) -> bool:
        return self._decide is not None

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def code(self) -> CodeType:
        return bytecode_of(self.node.body, self.path)

    def scope_of(self, node: ast.ClassDef) -> Scope:
        if node not in self._class_scopes:
            with walking(self.path):
                self._class_scopes[node] = Scope(node.body, self.path, self._decide)
        return self._class_scopes[node]

    def literal_keys(self, node: ast.expr | None) -> set[str | int] | None:
        """The constants in a literal collection, or in the one that a global is bound to."""
        if isinstance(node, ast.Name) and node.id in self.scope.names:
            node = assigned_value(self.scope.names[node.id].origins[-1])
        items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", None)
        if items is None:
            return None
        keys = [literal_key(item) for item in items]
        return None if None in keys else {key for key in keys if key is not None}

    def exports(self, name: str) -> bool | None:
        """Whether ``import *`` would take the name, if the module has it."""
        if "__all__" not in self.scope.names:
            return not name.startswith("_")
        listed = self.literal_keys(ast.Name("__all__"))
        if listed is not None and name in listed:
            return True
        return None if listed is None or self.text.count("__all__") > 1 else False

    def gains(self, name: str) -> bool | None:
        """Whether a name that no statement binds is there all the same."""
        if "__getattr__" in self.scope.names:
            served = self._served
            if name in self.scope.for_type_checkers if served is None else name in served:
                return True
            if served is None:
                return None
        elif self.is_lazy:
            is_spelt = name in self.text or name.startswith("__")
            return name in self.scope.for_type_checkers or (None if is_spelt else False)
        elif self._writes_its_namespace:
            return None
        return None if name in self._set_by_functions else False

    @cached_property
    def is_lazy(self) -> bool:
        """Whether it replaces itself with a lazy object that serves its typing-only names."""
        is_listed = bool(self.scope.for_type_checkers or self.scope.stars)
        return is_listed and _IS_LAZY.search(self.text) is not None

    @cached_property
    def _writes_its_namespace(self) -> bool:
        suspect = any(
            word in self.text for word in ("globals()", "vars()", "[__name__]", "\nexec(")
        )
        return suspect and _WRITES_ITS_NAMESPACE.search(self.text) is not None

    @cached_property
    def _set_by_functions(self) -> set[str]:
        lists = re.findall(r"global (?<=\sglobal )([\w, ]+)", self.text)
        return set(re.findall(r"\w+", " ".join(lists)))

    @cached_property
    def _served(self) -> set[str | int] | None:
        """The names for which ``__getattr__`` returns, where it tests for each of them."""
        function = self.scope.names["__getattr__"].origins[-1]
        if not (isinstance(function, Function) and function.args.args):
            return None
        return self._answered(function.body, function.args.args[0].arg)

    def _answered(self, body: list[ast.stmt], parameter: str) -> set[str | int] | None:
        names: set[str | int] = set()
        for statement in body:
            if not any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                continue
            if not isinstance(statement, ast.If):
                return None
            here = self._tested(statement.test, parameter)
            otherwise = self._answered(statement.orelse, parameter)
            if here is None or otherwise is None:
                return None
            names |= here | otherwise
        return names

    def _tested(self, test: ast.expr, parameter: str) -> set[str | int] | None:
        if not (isinstance(test, ast.Compare) and last_name(test.left) == parameter):
            return None
        operator, other = test.ops[0], test.comparators[0]
        if isinstance(operator, ast.Eq):
            return self.literal_keys(ast.Tuple([other]))
        if isinstance(operator, ast.In):
            return set() if last_name(other) == "globals" else self.literal_keys(other)
        return None
