"""The members of classes: in their bodies, and on ``self``."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from patchkit._static.inference.frames import Frame, Given, statements
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.symbols.lookups import Defined, Outside

_STATELESS = ("abc", "builtins", "collections", "enum", "typing", "patchkit")
_TARGET = re.compile(r"\.(\w+)\s*(?:[:,)\]]|=(?!=)|in\b)")
# Going through a __dict__, or looking something up in it, adds nothing to it.
_SETS_UNNAMED = re.compile(
    r"setattr\(\s*(self|cls)\s*,\s*[^\s\"']"
    r"|__dict__(?![\"']|\.(?:items|keys|values|get|copy)\(|\[\w+\]$)",
    re.MULTILINE,
)


class Members:
    """The members of one class, without those of its bases."""

    def __init__(self, cls: Defined) -> None:
        assert isinstance(cls.node, ast.ClassDef)
        self.cls, self.node = cls, cls.node
        self.scope = cls.module.scope_of(cls.node)
        self._frame = Frame(cls.node, None, cls.module.path)
        self._stores: dict[str, list[tuple[Frame, Given]]] = {}
        self._frames: dict[ast.AST, Frame] = {}

    def frame_of(self, method: ast.AST) -> Frame:
        if method not in self._frames:
            self._frames[method] = Frame(method, self._frame, self.cls.module.path)
        return self._frames[method]

    def method(self, name: str) -> Function | None:
        """The method's definition, or a property's getter; ``None`` where branches disagree."""
        binding = self.scope.names.get(name)
        origins = [o for o in binding.origins if isinstance(o, Function)] if binding else []
        own = [o for o in origins if not {"setter", "deleter"} & decorators(o)]
        return own[0] if len(own) == 1 else None

    def declares(self, name: str) -> bool:
        late = (self.node.name, name) in self.cls.module.scope.late_members
        return late or name in self.scope.names or name in self.scope.annotated

    def stores(self, name: str) -> list[tuple[Frame, Given]]:
        if name not in self._stores:
            self._stores[name] = list(self._find_stores(name)) if name in self.text else []
        return self._stores[name]

    def mentions(self, name: str) -> bool:
        """Whether its code takes the member for granted, or spells it in a string."""
        return name in self.text and bool(
            re.search(rf"\b(?:self|cls)\.{name}\b|[\"']{name}[\"']", self._code)
        )

    @cached_property
    def text(self) -> str:
        return "\n".join(self.cls.module.lines[self.node.lineno - 1 : self.node.end_lineno])

    @cached_property
    def _code(self) -> str:
        return re.sub(r'"""[\s\S]*?"""|#[^\n]*', "", self.text)

    @cached_property
    def is_open(self) -> bool:
        """Whether its instances may have members that its body does not show, decorators aside."""
        return bool(
            {"__getattr__", "__getattribute__"} & self.scope.names.keys()
            or any(last_name(k.value) != "ABCMeta" for k in self.node.keywords)
            or any("Protocol" in ast.unparse(base) for base in self.node.bases)
            or _SETS_UNNAMED.search(self.text)
        )

    @cached_property
    def _maybe_stored(self) -> list[tuple[Function, set[str]]]:
        """Each method with the attributes that its text may assign, as a quick first filter."""
        lines = self.cls.module.lines
        return [
            (method, set(_TARGET.findall("\n".join(lines[method.lineno - 1 : method.end_lineno]))))
            for method in methods(self.node)
            if "staticmethod" not in decorators(method)
        ]

    def _find_stores(self, name: str) -> Iterator[tuple[Frame, Given]]:
        for method, names in self._maybe_stored:
            me = [*method.args.posonlyargs, *method.args.args][:1]
            if me and name in names:
                frame = self.frame_of(method)
                for owner in dict.fromkeys([me[0].arg, "self"]):
                    yield from ((frame, g) for g in frame.bindings.get(f"{owner}.{name}", ()))


def methods(cls: ast.ClassDef) -> Iterator[Function]:
    """The functions that a class body defines."""
    return (node for node, _ in statements(cls.body) if isinstance(node, Function))


def decorators(node: ast.AST) -> set[str]:
    """The last names of a definition's decorators."""
    return {last_name(decorator) for decorator in getattr(node, "decorator_list", ())}


def outside_provides(base: Outside, name: str) -> bool | None:
    """Whether a base whose source is not at hand has a member; ``None`` if unknown."""
    standard = base.standard_class()
    if standard is None:
        return None
    # An enum's members have these, and the class does not.
    if hasattr(standard, name) or (standard.__module__ == "enum" and name in ("name", "value")):
        return True
    return False if standard.__module__.partition(".")[0] in _STATELESS else None
