"""Imports run one way, shared code knows no device, and each variable is written once."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

from support.processes import python
from support.releases import NEWEST
from vllm_fl import settings

ROOT = Path(__file__).parents[2]
ROWS = [
    ("", "worker", "engine_core", "cli", "probes"),
    ("devices",),
    ("platforms", "runner", "sleep", "weight_transfer"),
    ("layers", "triton_fallbacks", "distributed", "models"),
    ("compat",),
    ("ops",),
    ("support", "guards", "settings", "device", "_"),
]
DEVICE_WORDS = re.compile(r"^(ascend|npu|cuda|cpu|hccl|npu_ipc|torch_npu)$", re.IGNORECASE)


def modules(package):
    trees = {}
    for path in (ROOT / package).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


OURS = modules("vllm_fl")


def imports(tree):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield full if full in OURS else node.module


GRAPH = {name: set(imports(tree)) & set(OURS) for name, tree in OURS.items()}
EDGES = [(name, other) for name, others in GRAPH.items() for other in others]


def row(name):
    if name.endswith(".probes"):  # a device's own
        return 0
    top = re.sub("^_.*", "_", [*name.split("."), ""][1])
    (number,) = [number for number, names in enumerate(ROWS) if top in names]
    return number


def device(name):
    return name.split(".")[2] if name.startswith("vllm_fl.devices.") else None


def test_the_three_packages_import_one_way():
    def used(package, *prefixes):
        found = {name for tree in modules(package).values() for name in imports(tree)}
        return {name for name in found if name.startswith(prefixes)}

    heavy = ("vllm", "torch", "flag_gems", "patches")
    assert used("patchkit", *heavy) == set()
    allowed = {"vllm_fl.guards", "vllm_fl.settings", "vllm_fl.support.releases"}
    assert used("patches", *heavy) <= allowed
    assert used("vllm_fl", "vllm_fl_patches") == set()


def test_imports_run_down_the_rows():
    assert [(name, other) for name, other in EDGES if row(name) > row(other)] == []


def test_no_import_closes_a_circle():
    # A package's __init__ is its front, which may gather or lazily load what lies in it.
    graph = {name: {o for o in GRAPH[name] if not o.startswith(f"{name}.")} for name in GRAPH}
    assert len(list(TopologicalSorter(graph).static_order())) == len(GRAPH)


def test_nothing_outside_a_device_imports_it_or_its_software():
    assert [(a, b) for a, b in EDGES if device(b) not in (None, device(a))] == []
    shared = {name: tree for name, tree in OURS.items() if not device(name)}
    for name, tree in shared.items():
        assert not {module.partition(".")[0] for module in imports(tree)} & {"torch_npu", "numba"}
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        assert not [text for text in texts if "vllm_fl.devices." in str(text)], name


def branches(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_npu"):
            yield node.attr
        if isinstance(node, ast.Compare | ast.MatchValue):
            words = [str(c.value) for c in ast.walk(node) if isinstance(c, ast.Constant)]
            text = ast.unparse(node)
            # Whether a tensor lies in the host's memory is a question for every device.
            in_host_memory = ".type " in text and set(words) <= {"cpu", "meta"}
            if any(map(DEVICE_WORDS.match, words)) and not in_host_memory:
                yield text


def test_shared_code_branches_on_no_device():
    assert list(branches(ast.parse("a = x.is_cuda or d.type == 'npu' or name in ('cpu',)")))[2:]
    found = {name: list(branches(tree)) for name, tree in OURS.items() if not device(name)}
    assert {name: texts for name, texts in found.items() if texts} == {}


def test_each_variable_is_written_once_and_documented():
    trees = [*OURS.values(), *modules("patches").values()]
    nodes = (node for tree in trees for node in ast.walk(tree))
    written = Counter(node.value for node in nodes if isinstance(node, ast.Constant))
    names = [*settings.READ, *settings.UNREAD, *(default.name for default in settings.DEFAULTS)]
    assert {name: written[name] for name in names} == dict.fromkeys(names, 1)
    strays = {text for text in written if re.fullmatch(r"VLLM_FL_\w+", str(text))}
    assert strays <= set(names)
    manual = "".join(
        (ROOT / "docs" / page).read_text() for page in ("environment.md", "switching.md")
    )
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_only_the_table_sets_a_variable():
    setting = re.compile(r"environ\.(setdefault|update)|putenv|environ\[(?!settings\.)[^]]*\] =")
    found = [name for name, tree in OURS.items() if setting.search(ast.unparse(tree))]
    assert found == ["vllm_fl.settings"]


def test_choosing_a_device_and_listing_patches_load_neither_torch_nor_vllm():
    script = (
        "import sys, vllm_fl; from patchkit._cli import main; main(['list']);"
        "print(vllm_fl.register(), {'vllm', 'torch'} & set(sys.modules))"
    )
    output = python("-c", script, VLLM_FL_PLATFORM="cpu", VLLM_VERSION=NEWEST).stdout
    assert output.endswith("CPUPlatform set()\n")
