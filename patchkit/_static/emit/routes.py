"""The ways from a plugin's entry points to a patch, through its imports and calls."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.audit.project import ImportRoot
from patchkit._static.emit.answers import Answers, KnownArguments, Truth
from patchkit._static.emit.hurdles import Hurdle, Hurdles, Proviso
from patchkit._static.emit.layout import FileLayout, bound_by, line_of
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.plugin.sites import Branch, Site, Unit

IN_WORKER = Proviso("a worker starts", "")
"""The one proviso that a declaration can state, as its phase."""

_MOST_ROUTES = 8
_LAST = 10**9


class Route(NamedTuple):
    versions: int
    provisos: frozenset[Proviso] = frozenset()
    order: tuple[int, ...] = ()
    """The lines on the way. Of two routes, the lesser is taken first."""

    def past(self, hurdles: Iterable[Hurdle], *lines: int) -> list[Route]:
        routes = [self._replace(order=(*self.order, *lines))]
        for truth, proviso in hurdles:
            parts = [(truth.yes, set()), (~(truth.yes | truth.no), {proviso})]
            routes = [
                Route(route.versions & versions, route.provisos | more, route.order)
                for route in routes
                for versions, more in parts
                if route.versions & versions
            ]
        return routes


class _Link(NamedTuple):
    to: Unit
    node: ast.AST
    how: str
    """``import``, ``name``, ``string``, or ``entry`` for what the host may call in a module."""


class Routes:
    def __init__(self, root: ImportRoot, answers: Answers, always: int, sites: list[Site]) -> None:
        self._root, self._answers = root, answers
        self._modules = {scan.module.name: scan.module for scan in root.scans}
        self.file = cache(self._file)
        self._links: dict[Unit, list[_Link]] = defaultdict(list)
        self._found: dict[Unit, dict[KnownArguments, list[Route]]] = defaultdict(dict)
        self._sources: dict[Unit, set[Unit]] = defaultdict(set)
        self._strings: dict[ast.AST, FileLayout] = {}
        self._find_sources()
        starts = self._link({site.unit for site in sites})
        waiting: list[tuple[Unit, KnownArguments, Route]] = [
            (unit, frozenset(), route)
            for index, unit in reversed(list(enumerate(sorted(starts))))
            for route in Route(always).past(self._computed_imports(unit), index)
        ]
        while waiting:
            waiting += reversed(list(self._visit(*waiting.pop())))

    def to(self, site: Site) -> list[Route]:
        file = self.file(site.module)
        node, routes = file.node_of(site), []
        for known, found in self._found[site.unit].items():
            hurdles = [*Hurdles(self._answers, file, known).before(node), *_method(file, node)]
            hurdles += self._chosen_owner(file, site, node, known)
            routes += [further for route in found for further in route.past(hurdles, site.line)]
        return routes

    def is_named(self, unit: Unit) -> bool:
        return bool(self._sources[unit])

    def _file(self, module: Module) -> FileLayout:
        return FileLayout(module, self._root.shown(module.path))

    def _chosen_owner(
        self, file: FileLayout, site: Site, node: ast.AST, known: KnownArguments
    ) -> Iterator[Hurdle]:
        """`owner.name = ...` patches one of several things if branches bind `owner` apart."""
        target = getattr(node, "targets", None) or getattr(node, "args", None) or [node]
        owner = next((name for name in ast.walk(target[0]) if isinstance(name, ast.Name)), None)
        binders = file.bindings(owner) if owner else []
        if owner and len(binders) > 1 and file.spelling(owner) is None:
            tests = {g.test: g.outcome for g in site.guards if isinstance(g, Branch)}
            hurdles = Hurdles(self._answers, file, known)
            around = {parent for binder in binders for parent, _ in file.around(binder)}
            for test in (test for test in tests if file.parents.get(test) in around):
                yield hurdles.branch(test, tests[test])

    # The graph

    def _find_sources(self) -> None:
        plugin = self._root.plugin
        packages = "|".join({re.escape(name.partition(".")[0]) for name in self._modules})
        strings = re.compile(rf"""["']((?:{packages})[.:][\w.:]*\w)["']""")
        for scan in self._root.scans:
            for edge in (edge for edges in scan.edges.values() for edge in edges):
                for unit in plugin.units(edge.destination, edge.is_import):
                    if not (edge.is_import and _holds(unit.module, edge.source.module)):
                        self._sources[unit].add(edge.source)
            if spelt := set(strings.findall(scan.module.text)):
                file = self.file(scan.module)
                for node in file.nodes:
                    if isinstance(node, ast.Constant) and node.value in spelt:
                        self._link_string(file, node, str(node.value))
        for unit, sources in self._sources.items():
            sources.discard(unit)

    def _link_string(self, file: FileLayout, node: ast.AST, path: str) -> None:
        """A path such as "plugin.worker.Worker", which the host is given to load."""
        call = file.parents[node]
        is_import = isinstance(call, ast.Call) and last_name(call) == "import_module"
        for unit in self._root.plugin.units(Target(path.replace(":", ".")), True):
            if not _holds(unit.module, file.module.name):
                # The host loads it later, so only the choice itself stands in the way.
                source = file.unit(node) if is_import else Unit(unit.module.partition(".")[0])
                self._links[source].append(_Link(unit, node, "import" if is_import else "string"))
                self._sources[unit].add(source)
                self._strings[node] = file

    def _link(self, goals: set[Unit]) -> set[Unit]:
        """Link up the code that leads to the goals, and return the modules where it starts."""
        starts, needed = set(), list(goals)
        for unit in needed:
            sources = set(self._sources[unit])
            for source in sources:
                self._links[source] += self._mentions(source, unit)
            if not sources and not unit.name:
                starts.add(unit)
            elif not sources and (definition := self._definition(unit)):
                self._links[Unit(unit.module)].append(_Link(unit, definition, "entry"))
                sources = {Unit(unit.module)}
            needed += sorted(sources.difference(needed))
        for source, links in self._links.items():
            wanted = (link for link in links if link.to in needed)
            self._links[source] = sorted(wanted, key=lambda link: (_line(link), link.to))
        return starts

    def _mentions(self, source: Unit, unit: Unit) -> Iterator[_Link]:
        if source.module not in self._modules:
            return
        file, units = self.file(self._modules[source.module]), self._root.plugin.units
        spellings = {unit.name}
        for node in (node for nodes in file.binders.values() for node in nodes):
            paths = file.imports(node)
            spellings |= {name for name, path in paths.items() if path.endswith(f".{unit.name}")}
            whole = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for path in () if unit.name else whole or paths.values():
                is_it = _holds(unit.module, path) and unit in units(Target(path), True)
                if is_it and file.unit(node) == source:
                    yield _Link(unit, node, "import")
        for node in (node for name in spellings for node in file.reads.get(name, ())):
            if file.unit(node) == source:
                yield _Link(unit, node, "name")

    def _definition(self, unit: Unit) -> ast.AST | None:
        module = self._modules.get(unit.module)
        binders = self.file(module).binders.get(unit.name, []) if module else []
        return next((node for node in binders if isinstance(node, Function | ast.ClassDef)), None)

    def _computed_imports(self, unit: Unit) -> Iterator[Hurdle]:
        """A module that no import names may be one that the plugin picks at run time."""
        parent = unit.module.rpartition(".")[0]
        for module in self._modules.values() if parent else ():
            if "import_module" in module.text or "__import__" in module.text:
                file = self.file(module)
                for node in (*file.reads["import_module"], *file.reads["__import__"]):
                    call = file.parents[node]
                    if not (isinstance(call, ast.Call) and call.args):
                        continue
                    text = ast.unparse(call)
                    is_near = module.name == parent or f"'{parent}." in text
                    is_fixed = isinstance(call.args[0], ast.Constant) and len(call.args) == 1
                    if is_near and not (is_fixed and not call.keywords):
                        yield Hurdle(Truth(), Proviso(f"`{text}` loads it", file.place(call)))

    # The search

    def _visit(
        self, unit: Unit, known: KnownArguments, route: Route
    ) -> Iterator[tuple[Unit, KnownArguments, Route]]:
        found = self._found[unit].setdefault(known, [])
        wider = [other for other in found if not route.versions & ~other.versions]
        rivals = [other for other in wider if len(other.provisos) <= len(route.provisos)]
        if len(rivals) >= _MOST_ROUTES or any(r.provisos <= route.provisos for r in rivals):
            return
        found.append(route)
        for other in found:
            # Both branches of a test lead here.
            odd = route.provisos ^ other.provisos
            if len(odd) == 2 and len({(p.subject, p.place) for p in odd}) == 1:
                both = route.provisos & other.provisos
                yield unit, known, Route(route.versions & other.versions, both, other.order)
        for link in self._links[unit]:
            passed, hurdles = self._follow(unit, link, known)
            for further in route.past(hurdles, _line(link), link.to.module.count(".")):
                yield link.to, passed, further

    def _follow(
        self, unit: Unit, link: _Link, known: KnownArguments
    ) -> tuple[KnownArguments, list[Hurdle]]:
        file = self._strings.get(link.node) or self.file(self._modules[unit.module])
        finder = Hurdles(self._answers, file, known)
        if link.how == "string":
            return frozenset(), list(_choice(file, finder, link.node))
        hurdles = [*finder.before(link.node), *_method(file, link.node)]
        function = self._definition(link.to) if link.to.name else None
        if not isinstance(function, Function):
            return frozenset(), hurdles
        call = file.parents[link.node]
        if isinstance(call, ast.Call) and call.func is link.node:
            return _known_arguments(function, call), hurdles
        is_bare = len(function.args.args) == len(function.args.defaults)
        if link.how == "entry" and is_bare and not function.decorator_list:
            return frozenset(), hurdles
        called = Proviso(f"{function.name} is called", file.place(link.node))
        return frozenset(), [*hurdles, Hurdle(Truth(), called)]


def _holds(package: str, module: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _line(link: _Link) -> int:
    return line_of(link.node) + _LAST * (link.how in ("entry", "string"))


def _method(file: FileLayout, node: ast.AST) -> Iterator[Hurdle]:
    """Nothing tells whether a method runs, but a worker's constructor does in every worker."""
    for function in file.functions(node)[-1:]:
        cls = file.parents[function]
        if isinstance(cls, ast.ClassDef) and isinstance(function, Function):
            is_worker = "Worker" in cls.name and function.name == "__init__"
            runs = Proviso(f"{cls.name}.{function.name} is called", file.place(function))
            yield Hurdle(Truth(), IN_WORKER if is_worker else runs)


def _choice(file: FileLayout, hurdles: Hurdles, node: ast.AST) -> Iterator[Hurdle]:
    """The tests of the nearest `if`, with its `elif`s."""
    inner: ast.AST | None = None
    for parent, child in file.around(node):
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            if inner and parent.orelse not in (inner, [inner]):
                return
            body = parent.body if isinstance(parent.body, list) else [parent.body]
            yield hurdles.branch(parent.test, child in body)
            inner = parent


def _known_arguments(function: Function, call: ast.Call) -> KnownArguments:
    if any(isinstance(a, ast.Starred) for a in call.args) or any(not k.arg for k in call.keywords):
        return frozenset()
    parameters = function.args
    names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    values: dict[str, ast.expr | None] = {
        **dict(zip(reversed(names), reversed(parameters.defaults), strict=False)),
        **dict(zip((p.arg for p in parameters.kwonlyargs), parameters.kw_defaults, strict=True)),
        **dict(zip(names, call.args, strict=False)),
        **{str(keyword.arg): keyword.value for keyword in call.keywords},
    }
    changed = {name for line in function.body for n in ast.walk(line) for name in bound_by(n)}
    return frozenset(
        (name, bool(value.value))
        for name, value in values.items()
        if isinstance(value, ast.Constant) and name not in changed
    )
