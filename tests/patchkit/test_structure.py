"""The shape that docs/architecture.md describes."""

import ast
import graphlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest

import patchkit
from patchkit import Ref
from patchkit._declare import Change, Tier
from support.toy_host import patch

ROOT = Path(patchkit.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_text())
    for pattern in ("*.py", "_*/**/*.py")
    for path in ROOT.glob(pattern)
}

# Each name may import only those before it.
ORDERS = {
    "patchkit": "_version _errors _suggest _log _env _status_files _declare _plan _checks _static"
    " _runtime __init__ testing _cli __main__",
    "patchkit._runtime": "__init__ lock imports attributes undo copies reporting applying engine",
    "patchkit._static": "__init__ files parsing sources symbols inference plugin uses gate"
    " audit emit report",
}


def nodes(*kinds):
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


@pytest.mark.parametrize("package", ORDERS)
def test_imports_run_one_way(package):
    order = ORDERS[package].split()

    def part(name):
        inside = name.startswith(f"{package}.")
        return name.removeprefix(f"{package}.").partition(".")[0] if inside else None

    assert set(map(part, MODULES)) - {None} == set(order)
    upward = []
    for module, node in nodes(ast.Import, ast.ImportFrom):
        assert not getattr(node, "level", 0), f"{module} has a relative import"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for name in (prefix + alias.name for alias in node.names):
            if part(module) and part(name):
                imported = part(name) if part(name) in order else "__init__"
                if order.index(imported) > order.index(part(module)):
                    upward.append(f"{module} imports {name}")
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    graph = defaultdict(set)
    for module, node in nodes(ast.ImportFrom):
        for alias in node.names:
            names = (f"{node.module}.{alias.name}", node.module, f"{node.module}.__init__")
            graph[module] |= set([name for name in names if name in MODULES][:1])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_no_code_reads_a_findings_sentence():
    """A message may be shown, joined or stored, but never searched or taken apart."""
    readers = []
    for module, node in nodes(ast.Attribute, ast.Compare, ast.Call):
        is_search = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("re.")
        if is_search or not isinstance(node, ast.Call):
            parts = node.args if is_search else ast.iter_child_nodes(node)
            if any(getattr(part, "attr", None) in ("message", "wording") for part in parts):
                readers.append((module, ast.unparse(node)))
    assert readers == [("patchkit._checks.findings", "self.wording.format_map")]


def test_only_a_kinds_own_file_names_it():
    """This rules out isinstance, match, and tables by type alike."""
    kinds = [value for value in vars(patchkit).values() if isinstance(value, type)]
    homes = {kind.__name__: kind.__module__ for kind in kinds if issubclass(kind, Change)}
    assert len(set(homes.values())) == len(homes) >= 4
    strays = {
        (module, name)
        for module, node in nodes(ast.Name, ast.Attribute)
        if getattr(getattr(node, "value", None), "id", None) != "ast"
        if homes.get(name := getattr(node, "id", None) or node.attr, module) != module
    }
    assert strays == set()


@dataclass(frozen=True)
class Then(Change):
    """A kind that patchkit has never heard of: pass the target's result through a function."""

    function: object

    @property
    def carried(self):
        return (self.function,)

    def check(self, rules):
        pass

    def prepare(self, installer):
        then = installer.load(self.function)
        return installer.stack(lambda original, *args: then(original(*args)), Tier.WRAP)


def test_a_new_kind_needs_nothing_outside_its_own_class(toy):
    toy.write("toy.core", "def f(x): return x + 1")
    toy.write("plug.code", "def double(x): return 2 * x")
    engine = toy.apply(patch("p", "toy.core:f", Then(Ref("plug.code:double"))))
    assert engine.report()["p"].status == "pending"
    core = toy.load("toy.core")
    assert (core.f(2), engine.report()["p"].status) == (6, "applied")
    engine.revert()
    assert core.f(2) == 3
