"""What surrounds a node in a plugin's file, and what its names are bound to."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import Imported, assigned_value, imported_names
from patchkit._static.parsing.syntax import Function, last_name, literal_key
from patchkit._static.plugin.sites import Site, Unit


class FileLayout:
    def __init__(self, module: Module, shown: str) -> None:
        self.module, self._shown = module, shown
        self.nodes: list[ast.AST] = [module.node]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.binders: dict[str, list[ast.AST]] = defaultdict(list)
        """By name, in any scope: the imports, definitions, parameters and assigned names."""

        self.reads: dict[str, list[ast.expr]] = defaultdict(list)
        self.rebound: set[str] = set()
        """The globals that a function sets."""

        for node in self.nodes:
            children = list(ast.iter_child_nodes(node))
            self.nodes += children
            self.parents.update(dict.fromkeys(children, node))
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self.reads[last_name(node)].append(node)
            elif isinstance(node, ast.Global):
                self.rebound.update(node.names)
            for name in bound_by(node):
                self.binders[name].append(node)

    def place(self, node: ast.AST | Site) -> str:
        return f"{self._shown}:{node.line if isinstance(node, Site) else line_of(node)}"

    def around(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each ancestor from the inside out, with the child through which it holds the node."""
        while parent := self.parents.get(node):
            yield parent, node
            node = parent

    def functions(self, node: ast.AST) -> list[Function | ast.Lambda]:
        """Those in whose bodies the node lies, the innermost first."""
        return [
            parent
            for parent, child in self.around(node)
            if (isinstance(parent, Function) and child in parent.body)
            or (isinstance(parent, ast.Lambda) and child is parent.body)
        ]

    def unit(self, node: ast.AST) -> Unit:
        owners = [p.name for p, _ in self.around(node) if isinstance(p, Function | ast.ClassDef)]
        return Unit(self.module.name, owners[-1] if owners and self.functions(node) else "")

    def node_of(self, site: Site) -> ast.AST:
        """The assignment or the call that makes a patch."""
        holders = (parent for parent, _ in self.around(site.value or self.module.node))
        kinds = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Call
        nodes = (n for group in (holders, self.nodes) for n in group if isinstance(n, kinds))
        return next((node for node in nodes if node.lineno == site.line), self.module.node)

    def bindings(self, name: ast.Name) -> list[ast.AST]:
        """Of the name's binders, those of the scope that it is read from."""
        found = self.binders.get(name.id, [])
        if name.id in self.rebound:
            return found
        for scope in self.functions(name):
            if local := [node for node in found if self._scope(node) is scope]:
                return local
        return [node for node in found if self._scope(node) is None]

    def is_global(self, name: ast.Name) -> bool:
        return all(self._scope(node) is None for node in self.bindings(name))

    def value(self, node: ast.expr) -> ast.expr:
        """What a name is assigned, if that happens once; otherwise the node itself."""
        found = self.bindings(node) if isinstance(node, ast.Name) else []
        is_assigned = len(found) == 1 and isinstance(found[0], ast.Name)
        return (assigned_value(self.parents[found[0]]) if is_assigned else None) or node

    def imports(self, node: ast.AST) -> dict[str, str]:
        """The dotted name behind each name that a statement imports."""
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        pairs = imported_names(node, self.module.path) if is_import else ()  # type: ignore[arg-type]
        return {name: _dotted(origin) for name, origin in pairs}

    def spelling(self, node: ast.expr, depth: int = 0) -> str | None:
        """The dotted name of something imported, however the file gets at it."""
        if isinstance(node, ast.Attribute):
            owner = self.spelling(node.value, depth)
            return owner and f"{owner}.{node.attr}"
        if isinstance(node, ast.Call) and last_name(node) == "getattr" and len(node.args) > 1:
            owner, name = self.spelling(node.args[0], depth), literal_key(node.args[1])
            return f"{owner}.{name}" if owner and name else None
        if not isinstance(node, ast.Name) or depth > 8:
            return None
        if (value := self.value(node)) is not node:
            return self.spelling(value, depth + 1)
        origins = {self.imports(binder).get(node.id) for binder in self.bindings(node)}
        return origins.pop() if len(origins) == 1 else None

    def _scope(self, binder: ast.AST) -> ast.AST | None:
        kinds = Function | ast.Lambda | ast.ClassDef
        return next((p for p, _ in self.around(binder) if isinstance(p, kinds)), None)


def line_of(node: ast.AST) -> int:
    return int(getattr(node, "lineno", 0))


def bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, Function | ast.ClassDef | ast.ExceptHandler):
        return [node.name] if node.name else []
    return [node.arg] if isinstance(node, ast.arg) else []


def _dotted(origin: Imported) -> str:
    return ".".join(filter(None, origin))
