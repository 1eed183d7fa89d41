"""A patch is in effect however the host has built its target, and the rest stays as it was."""

import asyncio
import copy
import gc
import pickle
import subprocess
import sys

import pytest

from patchkit import Add, Ref, Replace, Wrap
from support.toy_host import patch, tag

MAPPINGS = """
from collections import OrderedDict, UserDict
from collections.abc import MutableMapping
def builds(base):
    class Builds(base):
        def __getitem__(self, key): return super().__getitem__(key)()
    return Builds(a=list)
PLAIN, ORDERED, USER = map(builds, (dict, OrderedDict, UserDict))
class Remembers(dict):
    built = {}
    def __getitem__(self, key): return self.built.setdefault(key, super().__getitem__(key)())
REMEMBERS = Remembers(a=list)
class Hides(MutableMapping):
    store = {"a": list}
    def __getitem__(self, key): return self.store[key]()
    def __setitem__(self, key, value): self.store[key] = value
    __delitem__ = __iter__ = __len__ = None
HIDES = Hides()
"""


@pytest.mark.parametrize("name", ["PLAIN", "ORDERED", "USER"])
def test_a_mapping_that_builds_on_read(toy, name):
    table = getattr(toy.load("toy.core", MAPPINGS), name)
    engine = toy.apply(
        patch("a", f'toy.core:{name}["a"]', Replace(set)),
        patch("b", f'toy.core:{name}["b"]', Add(dict)),
    )
    assert {o.status for o in engine.report()} == {"applied"}
    assert (table["a"], table["b"]) == (set(), {})
    engine.revert()
    assert table["a"] == [] and "b" not in table


def test_one_that_remembers_warns_and_one_that_hides_its_store_is_left_alone(toy):
    core = toy.load("toy.core", MAPPINGS)
    names = ("REMEMBERS", "HIDES")
    report = toy.apply(*(patch(n, f'toy.core:{n}["a"]', Replace(set)) for n in names)).report()
    assert "what it had built before" in report["REMEMBERS"].warnings[0]
    assert "builds an entry on each read" in report["HIDES"].reason
    assert core.HIDES.store == {"a": list}


DESCRIPTORS = """
class classproperty:
    __slots__ = ("f",)
    def __init__(self, f): self.f = f
    def __get__(self, obj, cls): return self.f(cls)
class named:
    def __init__(self, f, prefix=""): self.f, self.prefix = f, prefix
    def __set_name__(self, owner, name): self.name = name
    def __get__(self, obj, cls): return f"{self.prefix}{self.name}={self.f(obj)}"
class C:
    __slots__ = ("slot",)
    @classproperty
    def size(cls): return "old"
    @named
    def plain(self): return "old"
    optioned = named(lambda self: "old", prefix="!")
"""


@pytest.mark.parametrize(
    ("change", "inner"), [(Replace(lambda me: "new"), "new"), (Wrap(tag("a")), "a(old)")]
)
def test_a_handmade_descriptor_is_built_again_or_the_patch_is_refused(toy, change, inner):
    core = toy.load("toy.core", DESCRIPTORS)
    before = dict(vars(core.C))
    names = ("size", "plain", "optioned", "slot")
    engine = toy.apply(*(patch(name, f"toy.core:C.{name}", change) for name in names))
    assert [o.status for o in engine.report()] == ["applied", "applied", "failed", "failed"]
    assert "cannot be built again" in engine.report()["optioned"].reason
    assert (core.C.size, core.C().plain) == (inner, f"plain={inner}")
    engine.revert()
    assert dict(vars(core.C)) == before


def test_a_descriptor_that_a_patch_brings_learns_its_name(toy):
    core = toy.load("toy.core", DESCRIPTORS)
    toy.apply(patch("p", "toy.core:C.extra", Add(core.named(lambda self: 1))))
    assert core.C().extra == "extra=1"


NAMES_ITSELF = """
class Base:
    def __init__(self, n): self.trail = [n]
    @classmethod
    def make(cls): return cls(0)
class C(Base):
    def __init__(self, n):
        super(C, self).__init__(n)
        self.trail.append(C.__name__)
    @classmethod
    def make(cls): return super(C, cls).make()
class Heir(C): ...
"""
SUBCLASS = """
import toy.core
class New(toy.core.C):
    def __init__(self, n):
        super().__init__(n)
        self.trail.append("new")
"""


def test_a_class_that_names_itself_in_super(toy):
    toy.write("plug", SUBCLASS)
    core = toy.load("toy.core", NAMES_ITSELF)
    code = core.C.__init__.__code__
    engine = toy.apply(patch("p", "toy.core:C", Replace(Ref("plug:New"))))
    assert (core.C.make().trail, core.Heir(1).trail) == ([0, "New", "new"], [1, "New"])
    engine.revert()
    assert core.C.__init__.__code__ is code


def test_without_its_source_such_a_class_gets_a_warning(toy):
    toy.write("plug", SUBCLASS)
    toy.load("toy.core", NAMES_ITSELF)
    (toy.root / "toy" / "core.py").unlink()
    outcome = toy.apply(patch("p", "toy.core:C", Replace(Ref("plug:New")))).report()["p"]
    assert "C.__init__ names its class in super()" in outcome.warnings[0]


@pytest.mark.parametrize("extra", ["", "def __reduce__(self): return type(self), (self.n,)"])
def test_an_instance_of_a_replaced_class_still_pickles_and_copies(toy, extra):
    core = toy.load("toy.core", f"class C:\n  def __init__(self, n): self.n = n\n  {extra}")
    held = core.C(7)
    engine = toy.apply(patch("p", "toy.core:C", Replace(type("New", (core.C,), {}))))
    assert type(copy.copy(held)) is type(copy.deepcopy(held)) is type(held)
    data = pickle.dumps(held)
    assert pickle.loads(data).n == 7 and b"patchkit" not in data
    reader = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).n)"]
    assert subprocess.check_output(reader, input=data, env=toy.environment()) == b"7\n"
    engine.revert()
    assert b"pkgutil" not in pickle.dumps(held)


def test_a_partial_or_a_default_that_holds_the_original_is_named(toy):
    source = """
        import dataclasses, functools
        def f(x): ...
        ONE = functools.partial(f, 1)
        class C: ...
        @dataclasses.dataclass
        class Config:
            c: C = dataclasses.field(default_factory=C)
    """
    toy.load("toy.core", source)
    engine = toy.apply(
        patch("f", "toy.core:f", Wrap(tag("a"))), patch("c", "toy.core:C", Replace(int))
    )
    assert [o.warnings for o in engine.report()] == [
        ("the original f is still the function of toy.core:ONE",),
        ("the original C is still a default of toy.core:Config",),
    ]


ASYNC = """
import asyncio, types
closed = []
async def stream():
    try:
        yield 1
    finally:
        await asyncio.sleep(0)
        closed.append(True)
@types.coroutine
def old():
    yield
    return "done"
"""


@pytest.mark.parametrize("ending", ["shutdown", "dropped", "cycle"])
def test_an_abandoned_async_generator_is_closed_once_and_quietly(toy, ending):
    core = toy.load("toy.core", ASYNC)
    hand_on = Wrap(lambda original: original())
    toy.apply(*(patch(id, "toy.core:stream", hand_on) for id in "ab"))
    errors, kept = [], []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, seen: errors.append(seen))
        holder = [core.stream()]
        await anext(holder[0])
        {"shutdown": kept, "dropped": [], "cycle": holder}[ending].append(holder)
        del holder
        gc.collect()
        await asyncio.sleep(0.01)

    asyncio.run(main())
    assert (errors, core.closed) == ([], [True])


def test_a_generator_that_can_be_awaited_stays_so(toy):
    core = toy.load("toy.core", ASYNC)
    toy.apply(patch("p", "toy.core:old", Wrap(lambda original: original())))

    async def main():
        return await core.old()

    assert asyncio.run(main()) == "done"


@pytest.mark.parametrize(
    "change",
    [Wrap(lambda new, *a, **k: new(*a, **k)), Replace(lambda *a, **k: object.__new__(a[0]))],
)
def test_a_class_takes_its_arguments_during_and_after_a_patch_of_new(toy, change):
    core = toy.load("toy.core", "class C:\n  def __init__(self, n): self.n = n\nclass D(C): ...")
    for _ in range(2):
        engine = toy.apply(patch("p", "toy.core:C.__new__", change))
        assert engine.report()["p"].status == "applied" and core.C(1).n == 1
        engine.revert()
        assert (core.C(2).n, core.D(3).n) == (2, 3)


def test_methods_that_python_makes_class_methods_are_made_so(toy):
    core = toy.load("toy.core", "class C: ...")
    toy.apply(patch("p", "toy.core:C.__class_getitem__", Add(lambda cls, item: (cls, item))))
    assert core.C[1] == (core.C, 1)


def test_a_method_that_is_no_longer_abstract_lets_its_class_be_built_until_the_revert(toy):
    source = "import abc\nclass A(abc.ABC):\n  @abc.abstractmethod\n  def f(self): ...\n"
    core = toy.load("toy.core", f"{source}class B(A): ...\nclass C(B): ...")
    engine = toy.apply(patch("p", "toy.core:B.f", Replace(lambda self: 1)))
    assert core.C().f() == 1 and core.A.__abstractmethods__ == {"f"}
    engine.revert()
    assert core.B.__abstractmethods__ == core.C.__abstractmethods__ == {"f"}
