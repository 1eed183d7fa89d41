"""A patched target keeps its kind, and revert restores the raw namespace."""

import asyncio
import inspect
import math
import pickle

import pytest

from patchkit import AddEntries, Ref, Replace, Wrap
from support.toy_host import patch, tag

SOURCE = """
import functools

def plain(a, b=2, *, c=3): "Doc."; return "plain"
plain.priority, plain._compiled_marker = 5, True
async def coroutine(x): return x
def generator():
    return (yield 1)
async def stream(log):
    try:
        log.append((yield 1))
        yield 2
    except KeyError:
        yield "caught"
    finally:
        log.append("closed")
@functools.lru_cache
def cached(calls=[]):
    calls.append(1)
    return len(calls)

class Kernel:
    def __call__(self): ...
    def __getitem__(self, grid): return self
kernel = Kernel()

class Base:
    def inherited(self): return "inherited"

class Thing(Base):
    builtin = len
    def __init__(self, size=1): self.size = size
    def method(self): return "method"
    @staticmethod
    def static(): return "static"
    @classmethod
    def bound(cls): return cls.__name__
    @property
    def value(self): return self.size
    @value.setter
    def value(self, size): self.size = size
    @functools.cached_property
    def once(self): return "once"

class Child(Thing): ...
class Slotted:
    __slots__ = ("size",)
slotted, instance = Slotted(), Thing()
slotted.size = 1
"""


@pytest.fixture
def core(toy):
    return toy.load("toy.core", SOURCE)


def through(original, *args, **kwargs):
    return original(*args, **kwargs)


def wrap(toy, name, hook):
    engine = toy.apply(patch("p", f"toy.core:{name}", Wrap(hook)))
    assert engine.report()["p"].status == "applied", engine.report()["p"]
    return engine


def test_a_function_keeps_its_signature_and_gets_arguments_as_given(toy, core):
    signature = inspect.signature(core.plain)
    wrap(toy, "plain", lambda original, *args, **kwargs: (args, kwargs))
    assert core.plain(1, c=4) == ((1,), {"c": 4})
    assert inspect.signature(core.plain) == signature
    assert (core.plain.__name__, core.plain.__doc__, core.plain.priority) == ("plain", "Doc.", 5)


def test_wrappers_are_plain_functions_with_own_code_and_no_private_marks(toy, core):
    wrap(toy, "plain", through)
    wrap(toy, "Thing.method", through)
    assert inspect.isfunction(core.plain) and not hasattr(core.plain, "_compiled_marker")
    assert core.plain.__code__ is not core.Thing.method.__code__


async def awaiting(original, x):
    return await original(x + 1)


@pytest.mark.parametrize("hook", [awaiting, lambda original, x: original(x + 1)])
def test_a_coroutine_stays_one(toy, core, hook):
    wrap(toy, "coroutine", hook)
    assert inspect.iscoroutinefunction(core.coroutine)
    assert asyncio.run(core.coroutine(1)) == 2


def test_a_generator_stays_one_and_passes_send_and_return(toy, core):
    wrap(toy, "generator", through)
    assert inspect.isgeneratorfunction(core.generator)
    running = core.generator()
    assert next(running) == 1
    with pytest.raises(StopIteration, match="sent"):
        running.send("sent")


def test_an_async_generator_stays_one_and_passes_send_throw_and_close(toy, core):
    wrap(toy, "stream", through)
    assert inspect.isasyncgenfunction(core.stream)
    log = []

    async def drive():
        stream = core.stream(log)
        items = [await anext(stream), await stream.asend("sent"), await stream.athrow(KeyError())]
        await stream.aclose()
        return items, list(log), [item async for item in core.stream([])]

    assert asyncio.run(drive()) == ([1, 2, "caught"], ["sent", "closed"], [1, 2])


def test_a_cache_can_still_be_cleared_through_two_wraps(toy, core):
    wrap(toy, "cached", tag("a"))
    wrap(toy, "cached", tag("b"))
    assert core.cached() == core.cached() == "b(a(1))"
    core.cached.cache_clear()
    assert core.cached() == "b(a(2))"


def test_replacing_a_cached_function_with_a_bare_one_warns(toy, core):
    report = toy.apply(patch("p", "toy.core:cached", Replace(lambda calls=(): 0))).report()
    assert "cache_clear" in report["p"].warnings[0]


MEMBERS = [
    ("method", lambda c: c().method(), "method", lambda self: "new"),
    ("inherited", lambda c: c().inherited(), "inherited", lambda self: "new"),
    ("static", lambda c: c().static(), "static", lambda: "new"),
    ("bound", lambda c: c.bound(), "Child", lambda cls: "new"),
    ("value", lambda c: c().value, 1, lambda self: "new"),
    ("once", lambda c: c().once, "once", lambda self: "new"),
    ("builtin", lambda c: c().builtin("ab"), 2, lambda obj, /: "new"),
]


@pytest.mark.parametrize(("name", "use", "result", "new"), MEMBERS, ids=[m[0] for m in MEMBERS])
def test_class_members_keep_their_kind_and_revert_exactly(toy, core, name, use, result, new):
    before = dict(vars(core.Thing)), dict(vars(core.Base))
    for change, expected in [(Wrap(tag("a")), f"a({result})"), (Replace(new), "new")]:
        engine = toy.apply(patch("p", f"toy.core:Thing.{name}", change))
        assert engine.report()["p"].status == "applied"
        assert use(core.Child) == expected and vars(core.Base) == before[1]
        engine.revert()
        assert list(vars(core.Thing).items()) == list(before[0].items())


def test_a_property_keeps_its_setter(toy, core):
    wrap(toy, "Thing.value", tag("a"))
    core.instance.value = 7
    assert core.instance.value == "a(7)"


def test_init_is_wrapped_with_self_first(toy, core):
    wrap(toy, "Thing.__init__", lambda original, self, size=1: original(self, size * 2))
    assert core.Thing(4).size == 8


def test_a_wrap_of_an_inherited_method_follows_later_patches_of_the_base(toy, core):
    wrap(toy, "Child.inherited", tag("child"))
    base = wrap(toy, "Base.inherited", tag("base"))
    assert core.Child().inherited() == "child(base(inherited))"
    base.revert()
    assert core.Child().inherited() == "child(inherited)"


def test_attributes_of_instances(toy, core):
    engine = toy.apply(
        patch("method", "toy.core:instance.method", Wrap(tag("a"))),
        patch("slot", "toy.core:slotted.size", Replace(2)),
        patch("computed", "toy.core:instance.value", Replace(2)),
    )
    assert (core.instance.method(), core.slotted.size) == ("a(method)", 2)
    assert "computed by the class Thing" in engine.report()["computed"].reason
    engine.revert()
    assert (vars(core.instance), core.slotted.size) == ({"size": 1}, 1)


@pytest.mark.parametrize(("name", "advice"), [("Thing", "__init__"), ("kernel", "use Replace")])
def test_what_a_function_cannot_stand_in_for_is_not_wrapped(toy, core, name, advice):
    original = getattr(core, name)
    outcome = toy.apply(patch("p", f"toy.core:{name}", Wrap(through))).report()["p"]
    assert outcome.status == "failed" and advice in outcome.reason
    assert getattr(core, name) is original


def test_wrapped_functions_and_methods_can_be_pickled(toy, core):
    user = toy.load("toy.user", "from toy.core import generator")
    for name in ("plain", "cached", "Thing.inherited", "Thing.static"):
        wrap(toy, name, through)
    toy.apply(patch("local", "toy.user:generator", Wrap(through), aliases=False))
    for value in (core.plain, core.cached, core.Thing.inherited, core.Thing.static, user.generator):
        assert pickle.loads(pickle.dumps(value)) is value


def test_add_entries_leaves_the_hosts_keys_and_reverts(toy):
    core = toy.load("toy.core", "TABLE = {'a': 1}\nLIST = []")
    engine = toy.apply(
        patch("some", "toy.core:TABLE", AddEntries({"a": 0, "b": 2, "c": Ref("math:pi")})),
        patch("none", "toy.core:TABLE", AddEntries({"a": 0})),
        patch("list", "toy.core:LIST", AddEntries({"a": 0})),
    )
    assert [outcome.status for outcome in engine.report()] == ["applied", "skipped", "failed"]
    assert dict(core.TABLE) == {"a": 1, "b": 2, "c": math.pi}
    del core.TABLE["b"]
    assert engine.report()["some"].status == "displaced"
    engine.revert()
    assert core.TABLE == {"a": 1}
