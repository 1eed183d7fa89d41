"""Walks one file of a plugin, and notes each contact with the host and the guards around it."""

from __future__ import annotations

import ast
import builtins
import itertools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import UnionType

from patchkit._checks.bodies.variables import assigned
from patchkit._declare import Target
from patchkit._static.inference.frames import Frame, call_behind, statements
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import assigned_value, assignment_targets, imported_names
from patchkit._static.parsing.syntax import (
    Function,
    absolute_module,
    dotted,
    last_name,
    literal_key,
    walking,
)
from patchkit._static.plugin import mutations
from patchkit._static.plugin.helpers import Helper, Helpers
from patchkit._static.plugin.names import SYS_MODULES, Meaning, Names
from patchkit._static.plugin.sites import (
    Branch,
    Edge,
    Fallback,
    Guard,
    Handled,
    How,
    Scan,
    Site,
    Unit,
    Use,
    UseForm,
)

Owns = Callable[[str], bool]
"""Tells whether a top-level package belongs to the host, or to the plugin."""
_EXITS = frozenset({"exit", "_exit", "quit", "abort"})
_CLASS_TESTS = ("isinstance", "issubclass")
_HOST_PATH = re.compile(r"(\w+)(?:[.:][A-Za-z_]\w*)+")
_PATH = re.compile(r"(?:\w+[.:])*([A-Z]\w+)")


def scan(module: Module, is_host: Owns, is_plugin: Owns, helpers: Helpers) -> Scan:
    """Scan one file of a plugin."""
    with walking(module.path):
        return _Scanner(module, is_host, is_plugin, helpers).run()


class _Scanner(ast.NodeVisitor):
    def __init__(self, module: Module, is_host: Owns, is_plugin: Owns, helpers: Helpers) -> None:
        self._helpers = helpers
        self._none_if_missing: dict[str, set[str]] = {}
        """The imports that a handler sets to ``None``, each with all that its ``try`` binds."""
        self._callee: ast.expr | None = None
        self._spelled: set[ast.AST] = set()
        """The strings that a site already covers."""
        self._module, self._is_host, self._is_plugin = module, is_host, is_plugin
        self._scan = Scan(module)
        self._names = Names()
        self._unit = Unit(module.name)
        self._class_name = ""
        self._guards: tuple[Guard, ...] = ()
        self._bodies: deque[tuple[Function, Frame, Names, Unit, tuple[Guard, ...]]] = deque()
        self._frame: Frame | None = None

    def run(self) -> Scan:
        self._block(self._module.node.body)
        # A function runs after the scope around it has bound its names.
        while self._bodies:
            function, self._frame, outer, self._unit, self._guards = self._bodies.popleft()
            self._names = Names(outer)
            self._hide(function.args)
            self._block(function.body)
        for node in self._spelled.intersection(self._scan.unchecked):
            del self._scan.unchecked[node]  # type: ignore[arg-type]
        self._scan.sites.sort(key=lambda site: site.line)
        return self._scan

    # Recording

    def _touch(self, node: ast.stmt | ast.expr, how: How, meanings: Iterable[Meaning]) -> None:
        for symbol, bound_under in meanings:
            package, guards = symbol.module.partition(".")[0], (*self._guards, *bound_under)
            if self._is_host(package):
                site = Site(self._module, node.lineno, how, symbol, self._unit, guards, node=node)
                self._scan.sites.append(site)
            elif self._is_plugin(package):
                body = (
                    getattr(self._frame.node, "body", ()) if self._frame else self._module.node.body
                )
                is_always = (
                    how == "import"
                    and not (guards or (self._frame and self._frame.outer))
                    and isinstance(body, list)
                    and node in body
                )
                edge = Edge(
                    self._unit, symbol, guards, how == "import", node is self._callee, is_always
                )
                self._scan.edges.setdefault(self._unit, []).append(edge)

    def _mutate(
        self,
        node: ast.stmt | ast.expr,
        found: Iterable[mutations.Mutation],
        definition: Function | ast.ClassDef | None = None,
    ) -> bool:
        """Record the mutations as patch sites, and return whether any changes the host."""
        is_hosts = False
        for how, (symbol, bound_under), value in found:
            package, sites = symbol.module.partition(".")[0], self._scan.foreign_patches
            if self._is_host(package):
                is_hosts, sites = True, self._scan.sites
            elif self._is_plugin(package) or package in sys.stdlib_module_names or how == "module":
                continue
            target = self._names.split(symbol)
            guards, function = (*self._guards, *bound_under), definition or self._function(value)
            source = next((meaning.symbol for meaning in self._names.meanings(value)), None)
            place = (self._module, node.lineno, how, target, self._unit, guards)
            decorator = node if definition and isinstance(node, ast.Call) else None
            sites.append(Site(*place, value, function, source, self._frame, decorator, node))
            self._note_spelled(node if definition is not node else ast.Pass(), value)
        return is_hosts

    def _note_spelled(self, node: ast.AST, but: ast.expr | None = None) -> None:
        parts = set(ast.walk(node)).difference(ast.walk(but) if but else ())
        names = (self._names.bound.get(part.id) for part in parts if isinstance(part, ast.Name))
        self._spelled.update(parts, (name for name in names if isinstance(name, ast.Constant)))

    def _symbols(self, node: ast.expr) -> list[Target]:
        """What an expression names, among the imports and the file's own definitions."""
        path = dotted(node)
        is_own = path and path[0] in self._module.scope.names
        own = [Target(self._module.name, tuple(path))] if is_own else []
        return [meaning.symbol for meaning in self._names.meanings(node)] or own

    def _helper(self, call: ast.expr) -> Helper | None:
        """The patch helper that is called, if the call hands it something of the host's."""
        if not isinstance(call, ast.Call):
            return None
        arguments = (*call.args, *(keyword.value for keyword in call.keywords))
        if not any(map(self._names_the_host, arguments)):
            return None
        return next(filter(None, map(self._helpers.function, self._symbols(call.func))), None)

    def _names_the_host(self, node: ast.expr) -> bool:
        paths = [meaning.symbol.module for meaning in self._names.meanings(node)]
        paths += [key] if isinstance(key := self._names.key(node), str) else []
        return any(self._is_host(re.split("[.:]", path)[0]) for path in paths)

    def _decorate(self, node: Function | ast.ClassDef) -> list[Meaning]:
        """Note the patches that its decorators make. Returns where a class's members are copied."""
        owners: list[Meaning] = []
        for decorator in node.decorator_list:
            if not (isinstance(decorator, ast.Call) and (helper := self._helper(decorator))):
                self.visit(decorator)
                continue
            self._block([decorator.func, *decorator.args])
            if helper.copies_members and isinstance(node, ast.ClassDef):
                owners += mutations.helper_owner(decorator, helper, self._names)[0]
                self._scan.overlays[node] = helper.arguments(decorator, helper.owner)[0]
                self._note_spelled(decorator)
            else:
                found = mutations.by_helper(decorator, helper, self._names, node.name)
                if not self._mutate(decorator, found, node):
                    self._scan.unchecked[decorator] = None
        return owners

    def _overlay(self, node: ast.ClassDef, owners: list[Meaning]) -> None:
        """Note each member of the class as a patch of the owner."""
        for line, _ in statements(node.body if owners else ()):
            function = line if isinstance(line, Function) else None
            value = assigned_value(line)
            targets = assignment_targets(line) if value else []  # type: ignore[arg-type]
            names = (
                [function.name] if function else [t.id for t in targets if isinstance(t, ast.Name)]
            )
            for name, (symbol, guards) in itertools.product(names, owners):
                slot = Meaning(Target(symbol.module, (*symbol.path, name)), guards)
                assert isinstance(line, ast.stmt)
                self._mutate(line, [mutations.Mutation("assignment", slot, value)], function)

    def _needs_value(self, node: ast.expr) -> None:
        """Note a use that raises if the name is the ``None`` which a failed import has left."""
        flags = self._none_if_missing.get(node.id) if isinstance(node, ast.Name) else None
        tests = (guard.test for guard in self._guards if isinstance(guard, Branch))
        if flags and flags.isdisjoint(last_name(part) for test in tests for part in ast.walk(test)):
            self._touch(
                node, "fallback", [Meaning(m.symbol) for m in self._names.meanings(node)[:1]]
            )

    def _takes_apart(self, node: ast.stmt | ast.expr, value: ast.expr) -> None:
        if call_behind(self._module, self._frame, value):
            self._use("result", node)

    def _use(self, how: UseForm, node: ast.stmt | ast.expr, unit: Unit | None = None) -> None:
        use = Use(self._module, how, node, self._frame, unit or self._unit, self._guards)
        if note(self._scan, use) and not self._is_foreign(getattr(node, "func", node)):
            self._scan.uses.append(use)

    def _is_foreign(self, node: ast.AST) -> bool:
        """Whether it is a built-in or lies in another package."""
        root = (dotted(node) or [""])[0]
        if root not in self._names.bound:
            scope = self._module.scope
            return hasattr(builtins, root) and not (root in scope.names or scope.stars)
        meanings = self._names.bound[root]
        if not (isinstance(meanings, list) and meanings):
            return False
        packages = (meaning.symbol.module.partition(".")[0] for meaning in meanings)
        return not any(self._is_host(package) or self._is_plugin(package) for package in packages)

    def _own_unit(self, name: str) -> Unit:
        return Unit(self._module.name, self._unit.name or self._class_name or name)

    @contextmanager
    def _inside(self, node: ast.AST) -> Iterator[None]:
        outer, self._frame = self._frame, Frame(node, self._frame, self._module.path)
        yield
        self._frame = outer

    def _function(self, value: ast.expr | None) -> Function | ast.Lambda | None:
        found = self._names.bound.get(value.id) if isinstance(value, ast.Name) else value
        return found if isinstance(found, Function | ast.Lambda) else None

    # Control flow

    @contextmanager
    def _under(self, *guards: Guard) -> Iterator[None]:
        outer, self._guards = self._guards, (*self._guards, *guards)
        yield
        self._guards = outer

    def _lasting(self) -> tuple[Guard, ...]:
        """The guards that still hold for what is defined here and used later."""
        return tuple(guard for guard in self._guards if not isinstance(guard, Handled))

    def _block(self, body: Sequence[ast.AST], *guards: Guard) -> None:
        with self._under(*guards):
            for statement in body:
                self.visit(statement)
                self._guards += tuple(_aftermath(statement, self._frame))

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._block(node.body, Branch(node.test, True, self._frame))
        self._block(node.orelse, Branch(node.test, False, self._frame))

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._block([node.body], Branch(node.test, True, self._frame))
        self._block([node.orelse], Branch(node.test, False, self._frame))

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        outcome = isinstance(node.op, ast.And)
        for index, value in enumerate(node.values):
            self._block(
                [value], *(Branch(test, outcome, self._frame) for test in node.values[:index])
            )

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        for case in node.cases:
            self._block(
                case.body, Branch(ast.NamedExpr(ast.Name("_"), node.subject), True, self._frame)
            )

    def visit_Try(self, node: ast.Try) -> None:
        handlers = tuple((_caught([each.type]), not self._raises(each)) for each in node.handlers)
        first = len(self._scan.sites)
        self._block(node.body, Handled(handlers))
        tried = tuple(site.target for site in self._scan.sites[first:] if site.kind == "import")
        for handler in node.handlers:
            is_probe = not _caught([handler.type]).isdisjoint(("AttributeError", "TypeError"))
            self._block(handler.body, Fallback(tried, True, is_probe))
        self._block(node.orelse, Fallback(tried, failed=False))
        self._block(node.finalbody)
        bound = assigned([node])
        for line in (line for handler in node.handlers for line in handler.body):
            value = assigned_value(line)
            if isinstance(value, ast.Constant) and value.value is None:
                self._none_if_missing |= dict.fromkeys(assigned([line]), bound)
        if any(_ends_in(handler.body, ast.Return | ast.Continue) for handler in node.handlers):
            self._guards += (Fallback(tried, failed=False),)

    def _raises(self, handler: ast.ExceptHandler) -> bool:
        """Whether a handler raises, at once or later from a saved error with no try between."""
        match handler.body:
            case [ast.Assign([ast.Name(kept)], ast.Name(handler.name))] if self._frame:
                later = [
                    node
                    for node in ast.walk(self._frame.node)
                    if isinstance(node, ast.Try | ast.Raise) and node.lineno > handler.lineno
                ]
                raised = [dotted(n.exc) for n in later if isinstance(n, ast.Raise) and n.exc]
                return [kept] in raised and not any(isinstance(n, ast.Try) for n in later)
        return _gives_up(handler.body)

    def visit_With(self, node: ast.With) -> None:
        self._block(node.items)
        calls = [
            item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)
        ]
        quiet = [error for call in calls if last_name(call) == "suppress" for error in call.args]
        self._block(node.body, *([Handled(((_caught(quiet), True),))] if quiet else []))

    # Scopes

    def visit_FunctionDef(self, node: Function) -> None:
        defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
        self._decorate(node)
        self._block(list(defaults))
        unit, frame = self._own_unit(node.name), Frame(node, self._frame, self._module.path)
        self._bodies.append((node, frame, self._names, unit, self._lasting()))
        self._use("function", node, unit)
        if not self._class_name:
            self._names.bound[node.name] = node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> None:
        self.visit_FunctionDef(node)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        outer, self._names = self._names, Names(self._names)
        self._hide(node.args)
        with self._inside(node):
            self.visit(node.body)
        self._names = outer

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        edges, own = self._scan.edges.setdefault(self._unit, []), self._own_unit(node.name)
        first = len(edges)
        owners = self._decorate(node)
        self._block(node.bases)
        for base in node.bases:
            if (
                isinstance(base, ast.Subscript)
                and self._names_the_host(base.slice)
                and any(map(self._helpers.is_overlay_base, self._symbols(base.value)))
            ):
                owners += self._names.meanings(base.slice)
                self._scan.overlays[node] = base.slice

        if own != self._unit:  # whatever uses the class uses its bases
            inherited = [edge._replace(source=own) for edge in edges[first:]]
            self._scan.edges.setdefault(own, []).extend(inherited)
        self._use("class", node, own)
        for base in node.bases:
            self._use("as class", base)
            self._needs_value(base)
        outer, self._class_name = self._class_name, self._class_name or node.name
        before = dict(self._names.bound.maps[0])
        with self._inside(node):
            self._overlay(node, owners)
            self._block(node.body)
        # What a class body binds is seen neither by its methods nor by the code after it.
        self._class_name, self._names.bound.maps[0] = outer, before
        self._names.bound[node.name] = None

    def _hide(self, arguments: ast.arguments) -> None:
        for node in ast.iter_child_nodes(arguments):
            if isinstance(node, ast.arg):
                self._names.bound[node.arg] = None

    def visit_ListComp(self, node: ast.ListComp) -> None:
        """Visit a comprehension, which binds its variables in its own scope before its element."""
        outer, self._names = self._names, Names(self._names)
        tests = [
            Branch(test, True, self._frame)
            for generator in node.generators
            for test in generator.ifs
        ]
        with self._inside(node):
            self._block([generator.target for generator in node.generators])
            self._block(node.generators)
            self._block([n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)], *tests)
        self._names = outer

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp  # type: ignore[assignment]

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str) and (path := _PATH.fullmatch(node.value)):
            self._scan.handed_over.add(path[1])
        if (
            isinstance(node.value, str)
            and (path := _HOST_PATH.fullmatch(node.value))
            and self._is_host(path[1])
        ):
            self._scan.unchecked[node] = None

    def visit_Return(self, node: ast.Return) -> None:
        if node.value:
            hand_over(self._scan, node.value)
            self.visit(node.value)

    # Imports, changes and uses

    def visit_Import(self, node: ast.Import) -> None:
        self._touch(node, "import", [Meaning(Target(alias.name)) for alias in node.names])
        self._names.modules.update(alias.name for alias in node.names)
        for name, origin in imported_names(node, self._module.path):
            self._bind_import(name, Target(origin.module))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = absolute_module(node, self._module.path)
        for alias in node.names:
            symbol = Target(module, () if alias.name == "*" else (alias.name,))
            if alias.name == "*" and self._is_host(module.partition(".")[0]):
                self._scan.unchecked[ast.copy_location(ast.Name(f"{module}.*"), node)] = None
            self._touch(node, "import", [Meaning(symbol)])
            self._bind_import(alias.asname or alias.name, symbol)

    def _bind_import(self, name: str, symbol: Target) -> None:
        # Past the end of a try, its handlers protect nothing; the name is bound if it succeeded.
        succeeded = Fallback(
            (symbol,) if self._is_host(symbol.module.partition(".")[0]) else (), False
        )
        guards = tuple(succeeded if isinstance(g, Handled) else g for g in self._guards)
        self._names.bind(name, [Meaning(symbol)], guards)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value is None or last_name(assignment_targets(node)[0]) == "__all__":
            return
        self.visit(node.value)
        hand_over(self._scan, node.value)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple | ast.List):
            self._takes_apart(node, node.value)
        elif self._frame and isinstance(self._frame.node, ast.ClassDef) and dotted(node.value):
            self._use("member", node, self._own_unit(self._frame.node.name))
        for target in assignment_targets(node):
            self._assign(node, target, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_Assign(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.generic_visit(node)
        self._mutate(node, mutations.by_assignment(node.target, None, self._names))

    def visit_For(self, node: ast.For) -> None:
        if isinstance(node.target, ast.Tuple | ast.List):
            self._takes_apart(node, node.iter)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if isinstance(literal_key(node.slice), int):
            self._takes_apart(node, node.value)
        self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> None:
        if not isinstance(node.op, ast.Add | ast.Mult | ast.Mod):  # these also work on tuples
            self._takes_apart(node, node.left)
        self.generic_visit(node)

    def _assign(self, node: ast.stmt, target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Name):
            bound = value if isinstance(value, ast.Constant) else self._names.meanings(value)
            self._names.bind(target.id, bound or None, self._lasting())
        elif isinstance(target, ast.Tuple | ast.List):
            values = getattr(value, "elts", [])
            for index, element in enumerate(target.elts):
                paired = len(values) == len(target.elts)
                self._assign(node, element, values[index] if paired else None)
        elif self._mutate(node, mutations.by_assignment(target, value, self._names)):
            if isinstance(target, ast.Attribute):
                self._use("patch", target)
        else:
            self.generic_visit(target)
            if isinstance(target, ast.Attribute):
                self._use("attribute", target)
            if isinstance(target, ast.Subscript) and self._names.means(target.value, SYS_MODULES):
                self._scan.installs_unnamed_modules |= self._names.key(target.slice) is None

    def visit_Call(self, node: ast.Call) -> None:
        self._use("call", node)
        self._scan.called.update(symbol.name for symbol, _ in self._names.meanings(node.func))
        self._needs_value(node.func)
        if self._mutate(node, mutations.by_call(node, self._names)):
            self._block(node.args[1:])
            return
        if helper := self._helper(node):
            if not self._mutate(node, mutations.by_helper(node, helper, self._names)):
                self._scan.unchecked[node] = None
        elif last_name(node) in ("setattr", "getattr", "delattr") and len(node.args) > 1:
            if self._names_the_host(node.args[0]) and self._names.key(node.args[1]) is None:
                self._scan.unchecked[node] = None
        elif last_name(node) == "import_module" and (modules := self._names.meanings(node)):
            self._touch(node, "import", modules)
            self._note_spelled(node)
        elif last_name(node) in _CLASS_TESTS and len(node.args) == 2:
            for cls in getattr(node.args[1], "elts", node.args[1:]):
                self._use("as class", cls)
                self._needs_value(cls)
        self._callee = node.func
        if last_name(node) in ("getattr", "hasattr") and len(node.args) > 1:
            self._scan.own_attributes.add(str(self._names.key(node.args[1])))
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if meanings := self._names.meanings(node):
            self._touch(node, "attribute", meanings)
        else:
            self._scan.own_attributes.add(node.attr)
        self._use("attribute", node)
        self._needs_value(node.value)
        self._takes_apart(node, node.value)
        if meanings and dotted(node):
            while isinstance(node.value, ast.Attribute):
                self._use("attribute", node := node.value)
        else:
            self.visit(node.value)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._names.bound[node.id] = None
            return
        meanings = self._names.meanings(node)
        if not meanings and node.id in self._module.scope.names:
            meanings = [Meaning(Target(self._module.name, (node.id,)))]
        own = [m for m in meanings if not self._is_host(m.symbol.module.partition(".")[0])]
        self._touch(node, "attribute", own)


def _aftermath(statement: ast.AST, frame: Frame | None) -> Iterator[Branch]:
    """What holds after a statement that leaves the block on one of its branches."""
    if isinstance(statement, ast.If):
        for body, outcome in ((statement.body, False), (statement.orelse, True)):
            if _ends_in(body, ast.Return | ast.Continue | ast.Raise):
                yield Branch(statement.test, outcome, frame)
    elif isinstance(statement, ast.Assert):
        yield Branch(statement.test, True, frame)


def _ends_in(body: list[ast.stmt], kinds: type | UnionType) -> bool:
    return bool(body) and isinstance(body[-1], kinds)


_ONLY_LOOK = frozenset({"cast", "isinstance", "issubclass", "super"})
_ONLY_SHAPE = frozenset({"dataclass", "final", "total_ordering"})


def note(scan: Scan, use: Use) -> bool:
    """Note in the scan what a use reads, sets and calls. Returns whether a rule should see it."""
    node = use.node
    if use.how == "class":
        assert isinstance(node, ast.ClassDef)
        if not _ONLY_SHAPE.issuperset(map(last_name, node.decorator_list)):
            scan.handed_over.add(node.name)
    elif use.how == "call":
        assert isinstance(node, ast.Call)
        _note_call(scan, use, node)
    elif use.how in ("attribute", "patch") and isinstance(node, ast.Attribute):
        if use.is_store:
            scan.stores.setdefault(node.attr, []).append(use)
        elif last_name(node.value) != "super":
            scan.reads.setdefault(node.attr, []).append(use)
    return use.how != "patch"


def hand_over(scan: Scan, value: ast.expr) -> None:
    """Note the names that a value passes on to other code."""
    if isinstance(value, ast.Name | ast.Attribute):
        scan.handed_over.add(last_name(value))
    elif isinstance(value, ast.Dict | ast.IfExp | ast.List | ast.Tuple):
        for part in ast.iter_child_nodes(value):
            if isinstance(part, ast.expr):
                hand_over(scan, part)


def _note_call(scan: Scan, use: Use, call: ast.Call) -> None:
    name = last_name(call)
    scan.called.add(name)
    scan.calls.setdefault(name, []).append(use)
    if name not in _ONLY_LOOK:
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            hand_over(scan, argument)
    if len(call.args) > 1 and isinstance(attribute := literal_key(call.args[1]), str):
        if name in ("setattr", "__setattr__"):
            scan.stores.setdefault(attribute, []).append(use)
        elif name in ("getattr", "hasattr"):
            scan.reads.setdefault(attribute, []).append(use)


def _caught(types: Iterable[ast.expr | None]) -> frozenset[str]:
    errors = [error for item in types for error in getattr(item, "elts", [item])]
    return frozenset(last_name(error) if error else "BaseException" for error in errors)


def _gives_up(body: list[ast.stmt]) -> bool:
    """Whether a block raises or ends the process, on every branch."""
    for line in body:
        if isinstance(line, ast.Raise):
            return True
        if (
            isinstance(line, ast.Expr)
            and isinstance(line.value, ast.Call)
            and last_name(line.value) in _EXITS
        ):
            return True
        if isinstance(line, ast.If) and _gives_up(line.body) and _gives_up(line.orelse):
            return True
    return False
