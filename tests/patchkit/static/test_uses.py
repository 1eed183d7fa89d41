"""Overrides, abstract methods, calls, attributes and unpacking. Running the code is the oracle."""

import ast
import inspect
import re
import sys
import textwrap
from types import ModuleType
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from patchkit import Ref, Replace
from patchkit._static.uses.calls import binds
from support.toy_host import patch
from support.toy_releases import write_files

# «old|new» differs between the two releases.
HOST = """
import abc, enum
from dataclasses import InitVar, dataclass, field

@dataclass
class Cache:
    size: int«|; page: int»
    «hash_size|hashed_size»: int = 4
    notes: list = field(default_factory=list)
@dataclass
class Config:
    cache: Cache
def checked(cls):
    for name, value in cls.__dict__.items(): assert name
    return dataclass(cls)
def traced(cls):
    setattr(cls, "TRACE".lower(), 1)
    return cls
@checked
class Limits:
    «most|at_most»: int = 1
@traced
class Traced: ...
class Mode(enum.Enum):
    FAST = 1
    «SLOW|SAFE» = 2
def configure() -> Config: return Config(Cache(1«|, 2»))
def caches() -> dict[str, Cache]: return {"a": configure().cache}
def blocks(): return 1, 2«|, 3»
def build(size«, legacy=False|»): return size
«class Experts:|def Experts():»
    pass
class Scheduler:
    def __init__(self, config: Config«|, model»):
        self.config = config
        self.«waiting|queue» = []
        «pass|self._role = 1»
    def step(self):
        self.«on_step|on_each_step»()
        self.label(«count|number»=1)
        self.describe()
        return self.schedule(«|throttle=True»)
    def schedule(self«|, throttle=False»): return 1, 2
    def label(self, «count|number»): ...
    def «on_step|on_each_step»(self): ...
    def describe(self): return «0|self._role»
    def spare(self, a«|, b=None»): ...
class Engine(abc.ABC):
    @abc.abstractmethod
    def send(self): ...
    «pass|@abc.abstractmethod»
    def finish(self): ...
class Op:
    def __call__(self): return self.forward_oot(1«|, 2»)
    def forward_oot(self, *args, **kwargs): return self.forward_native(*args, **kwargs)
class Norm(Op):
    def forward_native(self, x«|, weight»): ...
class Worker:
    def warm_up(self) -> «None|float»: ...
@dataclass
class Window:
    length: «int|InitVar[int]» = 8
class Finder:
    def find(self) -> «tuple[int, ...]|tuple[tuple[int, ...], int]»: return (1, 2, 3)«|, 0»
def found(finder: Finder): «return finder.find()|blocks, count = finder.find()»
def pairs() -> list[tuple[int, int«|, int»]]: return [(1, 2«|, 3»)]
def output(): return «Cache(1)|Cache(1, 2), 0»
def sizes(): return 1, 2«, 3|»
class A:
    def f(self, x«|, y»): ...
class B:
    def f(self, x): ...
class X(A, B): ...
class Y(A): ...
class Z(X, Y): ...
def start(cls): return cls(configure()«|, "model"»)
def warm(worker: Worker): return «worker.warm_up()|max(worker.warm_up(), 0)»
"""
OLD, NEW = (re.sub("«(.*?)\\|(.*?)»", rf"\{side}", HOST) for side in (1, 2))
HEAD = "import toy\nfrom toy import mod\nfrom toy.mod import *\n"


def subclass(body, run="start(Mine).step()", base="Scheduler"):
    return f"class Mine({base}):\n{textwrap.indent(body, '    ')}\ndef run(): {run}"


BREAKS = [
    ("override", "throttle", subclass("def schedule(self): ...")),
    ("override", "number", subclass("def label(self, count): ...")),
    ("override", "model", subclass("def __init__(self, config): ...", "start(Mine)")),
    ("override", "_role", subclass("def __init__(self, *args): ...")),
    ("override", "weight", subclass("def forward_oot(self, x): ...", "Mine()()", "Norm")),
    ("override", "nothing", subclass("def warm_up(self): ...", "warm(Mine())", "Worker")),
    ("override", "is a function", subclass("pass", "...", "Experts")),
    (
        "override",
        "never called; the nearest new name is 'on_each_step'",
        subclass("def on_step(self): CALLS.append(1)", "start(Mine).step(); CALLS.pop()")
        + "\nCALLS = []",
    ),
    ("abstract", "finish", subclass("def send(self): ...", "Mine()", "Engine")),
    ("call", "legacy", "def run(): build(1, legacy=True)"),
    ("call", "page", "def run(): Cache(size=1)"),
    (
        "call",
        "page",
        "from dataclasses import dataclass\n@dataclass\n"
        + subclass("x: int = 0", "Mine(1)", "Cache"),
    ),
    ("call", "model", subclass("def __init__(self, config, *more): super().__init__(config)")),
    ("call", "2", "def run():\n    from toy.mod import build as make\n    make(1, True)"),
    ("attribute", "'hashed_size'", "def run(): configure().cache.hash_size"),
    (
        "attribute",
        "hash_size",
        "def f(c: 'Config | None'): c.cache.hash_size\ndef run(): f(configure())",
    ),
    ("attribute", "hash_size", "def run(): [c.hash_size for c in caches().values()]"),
    (
        "attribute",
        "hash_size",
        "def run():\n    c = configure().cache\n    c.hash_size = c.hash_size * 2",
    ),
    ("attribute", "at_most", "def run(): Limits().most"),
    ("attribute", "SLOW", "def run(): Mode.SLOW"),
    ("attribute", "waiting", subclass("def f(self): return self.waiting", "start(Mine).f()")),
    ("unpack", "3 values", "def run(): a, b = blocks()"),
    ("unpack", "3 values", "def run():\n    both = blocks()\n    a, b = both"),
    ("unpack", "items of 3", "def run():\n    for a, b in pairs(): ..."),
    ("unpack", "item 2", "def run(): sizes()[2]"),
    ("unpack", ".size is read", "def run():\n    cache = output()\n    cache.size"),
    ("attribute", "InitVar", "def run(): [0][Window(length=0).length]"),
    ("attribute", "hash_size", "def f(c): c.hash_size\ndef run(): f(configure().cache)"),
    (
        "attribute",
        "waiting",
        subclass("def f(self):\n    if self.waiting: self.waiting = []", "start(Mine).f()"),
    ),
    ("override", "as a class", "def run(): isinstance(1, Experts)"),
    (
        "override",
        "tuple[int, ...]",
        subclass(
            "def find(self) -> tuple[int, ...]: return tuple(range(3))", "found(Mine())", "Finder"
        ),
    ),
    (
        "override",
        "throttle",
        "class Mixin:\n    def schedule(self): ...\n" + subclass("pass", base="Mixin, Scheduler"),
    ),
    ("override", "throttle", "def f(self): ...\n" + subclass("schedule = f")),
    (
        "override",
        "never called",
        subclass("def on_step(self): CALLS.append(1)", "start(Mine).step(); CALLS.pop()")
        + "\nCALLS = []\ndef tick(optimizer): optimizer.on_step()",
    ),
    (
        "call",
        "'y'",
        "class Mixin:\n    def g(self): super().f(1)\n"
        + subclass("pass", "Mine().g()", "Mixin, A"),
    ),
    ("call", "'y'", "def run(): Z().f(1)"),
    ("call", "'y'", subclass("def g(self): A.f(self, 1)", "Mine().g()", "A")),
    ("call", "legacy", "def run():\n    try: build(1, legacy=True)\n    except KeyError: ..."),
]
HOLDS = [
    "def run():\n    c = configure().cache\n"
    "    try: c.hashed_size\n    except AttributeError: c.hash_size",
    "class Mine:\n    f = B.f\ndef run(): Mine().f(1)",
    "def run(): blocks()[1]; blocks().count(1)",
    "def run(): build(1); configure().cache.size; Mode.FAST.value; a, *rest = blocks()",
    "def run(): build(*[1], **{})",
    "def run(): Traced().trace",
    "def run():\n    if toy.__version__ == '1.0': build(1, legacy=True)",
    "def run():\n    if toy.__version__ != '1.0': return\n    a, b = blocks()",
    "def run():\n    try: build(1, legacy=True)\n    except TypeError: build(1)",
    "def run():\n    c = configure().cache\n    if hasattr(c, 'hash_size'): c.hash_size",
    "def run(): getattr(configure().cache, 'hash_size', None)",
    "def run():\n    c = configure().cache\n    c.mine = 1\n    return c.mine",
    "def run():\n    c = configure().cache\n    c = 'text'\n    return c.upper()",
    subclass("def schedule(self, *args, **kwargs): ..."),
    subclass("def spare(self, renamed, b=None): ..."),
    subclass("def own(self): ..."),
    subclass("def schedule(self): raise NotImplementedError", "start(Mine)"),
    subclass("def __init__(self): ...\ndef describe(self): ...", "Mine()"),
    subclass("def send(self): ...\ndef finish(self): ...", "Mine()", "Engine"),
    subclass("def send(self): ...", "...", "Engine")
    + "\nclass Last(Mine):\n    def finish(self): ...",
    subclass(
        "if toy.__version__ == '1.0':\n    def schedule(self): ...\n"
        "else:\n    def schedule(self, throttle=False): ..."
    ),
]


def runs(plugin, host, version):
    package, module = ModuleType("toy"), ModuleType("toy.mod")
    package.__version__, package.mod = version, module
    with mock.patch.dict(sys.modules, {"toy": package, "toy.mod": module}):
        exec(host, vars(module))
        try:
            exec(plugin, namespace := {"__name__": "toy"})
            namespace["run"]()
        except (AttributeError, IndexError, TypeError, ValueError):
            return False
    return True


def spelt_out(source):
    names = sorted(set(re.findall(r"^(?:class|def) (\w+)", OLD, re.M)))
    return HEAD.replace("*", ", ".join(names)) + source


@pytest.fixture
def releases(gate):
    hosts = {"1.0": OLD, "2.0": NEW}
    return [gate.release(v, init=f"__version__ = {v!r}", mod=host) for v, host in hosts.items()]


@pytest.fixture
def audit(gate, releases):
    def audit(source):
        plugin = write_files(gate.folder, {"plug.py": source}) / "plug.py"
        return gate.run("audit", plugin, "--host", "toy", "--json", "--against", *releases)

    return audit


@pytest.mark.parametrize(("kind", "words", "source"), BREAKS, ids=range(len(BREAKS)))
def test_what_fails_on_the_new_release_is_broken_there(audit, kind, words, source):
    source = spelt_out(source)
    assert (runs(source, OLD, "1.0"), runs(source, NEW, "2.0")) == (True, False)
    broken = [site for site in audit(source).json["sites"] if site["verdict"] == "broken"]
    assert {site["version"] for site in broken} == {"2.0"}
    assert any(site["kind"] == kind and words in site["message"] for site in broken), broken


@pytest.mark.parametrize("source", HOLDS, ids=range(len(HOLDS)))
def test_what_runs_on_both_is_broken_on_neither(audit, source):
    source = spelt_out(source)
    assert runs(source, OLD, "1.0") and runs(source, NEW, "2.0")
    run = audit(source)
    assert [site for site in run.json["sites"] if site["verdict"] == "broken"] == []
    assert run.status == 0


def test_a_stale_override_that_no_call_trips_over_is_unknown(audit):
    sites = audit(spelt_out(subclass("def spare(self, a): ...\ndef f(self): self.spare(1)")))
    found = [s["verdict"] for s in sites.json["sites"] if s["target"].endswith("Scheduler.spare")]
    assert found == ["ok", "unknown"]


@pytest.mark.parametrize(("kind", "words", "source"), BREAKS, ids=range(len(BREAKS)))
def test_check_finds_the_same_in_the_code_that_a_patch_reaches(gate, releases, kind, words, source):
    hook = "\ndef hook(*args, **kwargs): run()\ndef apart(*args, **kwargs): ..."
    gate.toy.write("plug", spelt_out(source) + hook)
    gate.declare(
        patch("reaches", "toy.mod:caches", Replace(Ref("plug:hook"))),
        patch("apart", "toy.mod:warm", Replace(Ref("plug:apart"))),
    )
    run = gate.check(*releases)
    on_import = "broken" if "is a function" in words else "ok"
    assert run.verdicts == ["ok", "broken", "ok", on_import]
    assert any(found == kind and words in message for found, message in run.findings)


def test_check_heeds_an_ignore_and_a_waiver(gate, releases):
    source = "def hook(): build(1, legacy=True){}"
    change = Replace(Ref("plug:hook"))
    for comment, waive, verdict in [
        ("", {}, "broken"),
        ("  # patchkit: ignore[call]", {}, "ok"),
        ("  # patchkit: ignore[unpack]", {}, "broken"),
        ("", {"call": "It never runs."}, "ok"),
    ]:
        gate.toy.write("plug", spelt_out(source.format(comment)))
        gate.declare(patch("p", "toy.mod:caches", change, waive=waive))
        assert gate.check(releases[1]).verdicts == [verdict]


def test_check_reads_a_function_that_the_patch_holds_itself(gate, releases):
    source = "def hook():\n    from toy.mod import blocks\n    a, b = blocks()"
    gate.declare(patch("p", "toy.mod:caches", Replace(gate.toy.load("plug", source).hook)))
    assert gate.check(*releases).verdicts == ["ok", "broken"]


@seed(2026)
@settings(max_examples=400, deadline=None, database=None)
@given(
    st.lists(st.booleans(), min_size=8, max_size=8),
    st.integers(0, 4),
    st.sets(st.sampled_from("abcdez")),
)
def test_a_call_binds_where_python_binds_it(present, positional, keywords):
    parts = ["a, /", "b", "c=0", "*rest", "d", "e=0", "**more"]
    chosen = [part for part, is_in in zip(parts, present, strict=False) if is_in]
    if (present[4] or present[5]) and not present[3]:
        chosen.insert(sum(present[:3]), "*")
    function = eval(f"lambda {', '.join(chosen)}: None")
    text = f"f({', '.join(['0'] * positional + [f'{name}=0' for name in sorted(keywords)])})"
    try:
        works = eval(text, {"f": function}) is None
    except TypeError:
        works = False
    assert binds(inspect.signature(function), ast.parse(text, mode="eval").body, 0) == works
