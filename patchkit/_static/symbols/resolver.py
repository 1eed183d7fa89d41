"""Follows a name through re-exports, aliases and base classes, parsing only what it touches."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Iterator, Sequence

from patchkit._static.files.trees import COMPILED_SUFFIXES, Tree, Unreadable
from patchkit._static.parsing.decorators import source_may_add, standard_may_add
from patchkit._static.parsing.modules import Module, closing_exports
from patchkit._static.parsing.scopes import Binding, Imported, Origin, assigned_value
from patchkit._static.parsing.syntax import dotted, last_name, literal_key
from patchkit._static.symbols.lookups import (
    MISSING,
    Defined,
    Lookup,
    Outside,
    Package,
    Thing,
    either,
    standard_module,
    unknown,
)

_MODULE_ATTRIBUTES = frozenset({"__name__", "__doc__", "__file__", "__dict__", "__spec__"})


class Resolver:
    """Looks up names in a source tree."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.unreadable: dict[str, str] = {}
        """The error of each file that could not be parsed, by module."""

        self._modules: dict[str, Module | None] = {}
        self._exports: dict[str, frozenset[object] | None] = {}
        self._found: dict[str, Lookup] = {}
        self._following: set[object] = set()

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            source = self.tree.source_of(name)
            try:
                self._modules[name] = Module(*source) if source else None
            except Unreadable as error:
                self._modules[name], self.unreadable[name] = None, str(error)
        return self._modules[name]

    def forget(self) -> None:
        """Let go of the parsed files."""
        self._modules.clear()

    def lookup(self, module: str, path: Sequence[str] = ()) -> Lookup:
        if not self.tree.holds(module.partition(".")[0]):
            return unknown(f"{module} is not part of this source")
        return self.descend(self._find_module(module), path)

    def descend(self, found: Lookup, path: Sequence[str]) -> Lookup:
        for name in path:
            if not found.things:
                break
            inner = either(self._member(thing, name) for thing in found.things)
            is_sure = found.exists or inner.exists is False
            found = inner if is_sure else Lookup(None, inner.things, found.doubt)
        return found

    def evaluate(self, module: Module, expression: ast.expr) -> Lookup:
        """What a dotted name stands for at the top level of a module."""
        parts = dotted(expression)
        if not parts:
            return unknown("it is computed at run time")
        found = self._global(module, parts[0])
        if found.exists is False and hasattr(builtins, parts[0]):
            found = Lookup(True, (Outside(f"builtins.{parts[0]}"),))
        return self.descend(found, parts[1:])

    def mro(self, cls: Defined) -> list[Defined | Outside]:
        """A class and its bases, in the order in which Python would search them."""
        assert isinstance(cls.node, ast.ClassDef)
        if cls.node in self._following:
            return [Outside(cls.node.name)]
        self._following.add(cls.node)
        orders: list[list[Defined | Outside]] = []
        for base in cls.node.bases:
            found = self.base(cls.module, base)
            if parent := found.only_class():
                orders.append(self.mro(parent._replace(exact=True)))
            elif len(found.things) == 1 and isinstance(found.things[0], Outside):
                orders.append([found.things[0]])
            else:
                orders.append([Outside(ast.unparse(base))])
        self._following.remove(cls.node)
        return [cls, *_linearised([*orders, [order[0] for order in orders]])]

    def base(self, module: Module, expression: ast.expr) -> Lookup:
        """What a base in a class statement stands for."""
        is_generic = isinstance(expression, ast.Subscript)
        return self.evaluate(
            module, getattr(expression, "value", expression) if is_generic else expression
        )

    def _find_module(self, name: str) -> Lookup:
        if name not in self._found:
            self._found[name] = self._search_for_module(name)
        return self._found[name]

    def _search_for_module(self, name: str) -> Lookup:
        found = Lookup(True, (Package(name),))
        stem = name.replace(".", "/")
        if self._modules.get(name) or self.tree.source_of(name) or self.tree.entries(stem):
            return found
        folder, _, leaf = stem.rpartition("/")
        beside = self.tree.entries(folder) if folder else []
        if any(n.startswith(f"{leaf}.") and n.endswith(COMPILED_SUFFIXES) for n in beside):
            return Lookup(True, (Outside(f"the compiled module {name}"),))
        return MISSING

    def _member(self, thing: Thing, name: str) -> Lookup:
        if isinstance(thing, Package):
            return self._module_member(thing.name, name)
        if isinstance(thing, Outside):
            doubt = f"{thing.name} is not part of this source"
            return Lookup(None, (Outside(f"{thing.name}.{name}"),), doubt)
        if isinstance(thing.node, ast.ClassDef):
            return self._class_member(thing, name)
        return unknown("it belongs to an object that is made at run time")

    def _module_member(self, module_name: str, name: str) -> Lookup:
        module = self.module(module_name)
        if module_name in self.unreadable:
            return unknown(self.unreadable[module_name])
        found = self._global(module, name) if module else MISSING
        if found.exists:
            return found
        submodule = self._find_module(f"{module_name}.{name}")
        return submodule if submodule.exists else found

    def _global(self, module: Module, name: str) -> Lookup:
        # "from . import name" in a package comes back here, and means the submodule.
        if (module, name) in self._following:
            return MISSING
        self._following.add((module, name))
        try:
            if name in module.scope.names:
                return self._bound(module, module.scope.names[name])
            return self._unbound(module, name)
        finally:
            self._following.remove((module, name))

    def _unbound(self, module: Module, name: str) -> Lookup:
        doubt = ""
        for star in reversed(module.scope.stars):
            if self._withholds(star, name):
                continue
            if standard := standard_module(star):
                if name in getattr(standard, "__all__", [n for n in vars(standard) if n[0] != "_"]):
                    return Lookup(True, (Outside(f"{star}.{name}"),))
                continue
            source = self.module(star) if self.tree.holds(star.partition(".")[0]) else None
            exported = source.exports(name) if source else None
            found = self.lookup(star, [name]) if exported is not False else MISSING
            if found.exists and exported:
                return found
            if found.exists is not False:
                doubt = (
                    doubt or (exported and found.doubt) or f"it may come from {star} by import *"
                )
        gained = name in _MODULE_ATTRIBUTES or module.gains(name)
        if gained is None or (doubt and not gained):
            return unknown(doubt or f"{module.name} makes names at run time")
        if not gained:
            # A lazy package may also serve an old spelling, such as a name with "Fast" behind it.
            stem = re.sub(r"(?<=.)[A-Z][a-z]*$", "", name) if module.is_lazy else name
            is_near = stem != name and self._global(module, stem).exists is not False
            return unknown(f"{module.name} may serve it as {stem}") if is_near else MISSING
        declared = module.scope.for_type_checkers.get(name)
        things = self._bound(module, declared).things if declared else ()
        return Lookup(True, things or (Outside(f"{module.name}.{name}"),))

    def _withholds(self, star: str, name: str) -> bool:
        """Whether a module's ``__all__`` rules out the name, checked without parsing the module.

        transformers reaches over 2,000 files through ``import *``.
        """
        if star not in self._exports:
            source = self.tree.holds(star.partition(".")[0]) and self.tree.source_of(star)
            self._exports[star] = closing_exports(source[1]) if source else None
        listed = self._exports[star]
        return listed is not None and name not in listed

    def _bound(self, module: Module, binding: Binding, in_class: bool = False) -> Lookup:
        found = [self._origin(module, origin, in_class) for origin in binding.origins]
        # A branch whose import cannot succeed is not the one that is taken.
        combined = either([lookup for lookup in found if lookup.exists is not False] or found)
        if combined.exists and not binding.certain:
            return Lookup(None, combined.things, f"{module.name} defines it only conditionally")
        return combined

    def _origin(self, module: Module, origin: Origin, in_class: bool) -> Lookup:
        if isinstance(origin, Imported):
            path = [origin.name] if origin.name else []
            if self.tree.holds(origin.module.partition(".")[0]):
                return self.lookup(origin.module, path)
            return Lookup(True, (Outside(".".join([origin.module, *path])),))
        value = None if in_class else assigned_value(origin)
        aliased = self.evaluate(module, value).things if value else ()
        return Lookup(True, aliased or (Defined(module, origin),))

    def _class_member(self, cls: Defined, name: str) -> Lookup:
        assert isinstance(cls.node, ast.ClassDef)
        doubt, exact = "", True
        for base in self._lazy_mro(cls):
            if isinstance(base, Defined):
                found = self._own_member(base, name)
                if found.things:
                    things = (
                        t._replace(exact=exact) if isinstance(t, Defined) else t
                        for t in found.things
                    )
                    return found._replace(things=tuple(things))
                doubt = doubt or found.doubt
                exact &= not (found.doubt and name.startswith("__"))
            elif (standard := base.standard_class()) is None:
                doubt, exact = doubt or f"it may be inherited from {base.name}", False
            elif any(name in vars(c) for c in standard.__mro__[:-1]):
                return Lookup(True, (Outside(f"{base.name}.{name}"),))
        if hasattr(object, name) or name in ("__dict__", "__module__"):
            return Lookup(True, (Outside(f"builtins.object.{name}"),))
        return unknown(doubt) if doubt else MISSING

    def _lazy_mro(self, cls: Defined) -> Iterator[Defined | Outside]:
        """The MRO, lazily, so that no base's file is parsed if the class itself has the answer."""
        yield cls
        yield from (base for base in self.mro(cls) if base != cls)

    def _own_member(self, cls: Defined, name: str) -> Lookup:
        module, node = cls.module, cls.node
        assert isinstance(node, ast.ClassDef)
        scope = module.scope_of(node)
        private = name.removeprefix(f"_{node.name.lstrip('_')}")
        name = private if private.startswith("__") else name
        if late := module.scope.late_members.get((node.name, name)):
            return Lookup(True, (Defined(module, late),))
        if name in scope.names:
            return self._bound(module, scope.names[name], in_class=True)
        if slots := scope.names.get("__slots__"):
            listed = module.literal_keys(assigned_value(slots.origins[-1])) or ()
            if name in listed:
                return self._bound(module, slots, in_class=True)
        is_record = node.decorator_list or any(last_name(b) == "NamedTuple" for b in node.bases)
        if name in scope.annotated and is_record:
            return Lookup(True, (Defined(module, scope.annotated[name]),))
        if late := module.scope.late_members.get((node.name, "_fields_")):
            return _structure_field(module, late, name)
        if "_fields_" in scope.names:
            return _structure_field(module, scope.names["_fields_"].origins[-1], name)
        for decorator in node.decorator_list:
            if self.may_add(module, decorator, name):
                return unknown(f"the decorator @{last_name(decorator)} on {node.name} may add it")
        if any(k.arg == "metaclass" and last_name(k.value) != "ABCMeta" for k in node.keywords):
            return unknown(f"the metaclass of {node.name} may add it")
        return MISSING

    def may_add(self, module: Module, decorator: ast.expr, name: str) -> bool:
        """Whether a class decorator may give its class a member of this name."""
        answer = standard_may_add(last_name(decorator), name)
        if answer is not None:
            return answer
        things = self.evaluate(module, getattr(decorator, "func", decorator)).things
        return not things or any(
            not isinstance(thing, Defined) or source_may_add(thing.module, thing.node, name)
            for thing in things
        )


def _structure_field(module: Module, fields: Origin, name: str) -> Lookup:
    """Look a name up in a ``ctypes`` ``_fields_``, each pair of which becomes an attribute."""
    pairs = getattr(assigned_value(fields), "elts", None)
    if pairs is None or not all(isinstance(pair, ast.Tuple) and pair.elts for pair in pairs):
        return unknown("its fields are listed at run time")
    found = tuple(Defined(module, pair) for pair in pairs if literal_key(pair.elts[0]) == name)
    return Lookup(bool(found), found)


def _linearised(orders: list[list[Defined | Outside]]) -> Iterator[Defined | Outside]:
    """Python's C3 merge. Where there is no consistent order, the first base's comes first."""
    while orders := [order for order in orders if order]:
        free = (o[0] for o in orders if not any(o[0] in other[1:] for other in orders))
        yield (head := next(free, orders[0][0]))
        orders = [[cls for cls in order if cls != head] for order in orders]
