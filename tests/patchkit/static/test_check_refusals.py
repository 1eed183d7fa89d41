"""``check`` calls broken what the engine refuses, and nothing that it applies."""

import pytest

from patchkit import Add, AddEntries, AliasModule, Ref, Replace, Wrap
from support.toy_host import patch

HOST = """
import abc, enum, types, typing
from dataclasses import dataclass
LIMIT = 1
FROZEN = types.MappingProxyType({"a": 1})
class Mode(enum.Enum):
    A = 1
@dataclass
class Config:
    size: int = 1
    shared: typing.ClassVar[int] = 1
class Derived(Config): ...
class Pair(typing.NamedTuple):
    left: int = 0
class Base(abc.ABC):
    @abc.abstractmethod
    def send(self, data, flush=False): ...
class Sender(Base):
    def send(self, data, flush=False): ...
def leaf(a): ...
"""
PLUGIN = """
from toy.mod import Base, Sender
def hook(original, *args, **kwargs): ...
def function(a): ...
class Fit(Sender):
    def send(self, renamed, flush=False, more=None): ...
class Stale(Sender):
    def send(self, data): ...
class Lacking(Base): ...
"""
HOOK, FUNCTION = Wrap(Ref("plug:hook")), Replace(Ref("plug:function"))


@pytest.fixture
def both(gate):
    def judge(*patches):
        modules = dict(mod=HOST, other="from toy.mod import Sender, leaf")
        gate.toy.write("plug", PLUGIN)
        gate.declare(*patches)
        run = gate.check(gate.release("1.0", **modules))
        for name, source in modules.items():
            gate.toy.load(f"toy.{name}", source)
        report = gate.toy.apply(*patches).report()
        assert run.verdicts == [
            "ok" if report[p.id].status == "applied" else "broken" for p in patches
        ]
        return [kind for kind, _ in run.findings]

    return judge


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("Mode.B", Add(2), "refused"),
        ("Mode.A", Replace(2), "refused"),
        ("Mode.label", Add(Ref("plug:function")), None),
        ("Config.size", Replace(2), "refused"),
        ("Derived.size", Replace(2), "refused"),
        ("Config.shared", Replace(2), None),
        ("Config.__post_init__", Add(Ref("plug:function")), "refused"),
        ("Pair.left", Replace(2), "refused"),
        ('FROZEN["a"]', Replace(2), "refused"),
        ("Sender", HOOK, "refused"),
        ("LIMIT", HOOK, "refused"),
        ("Sender", Replace(Ref("plug:Fit")), None),
        ("Sender", Replace(Ref("plug:Stale")), "override"),
        ("Sender", Replace(Ref("plug:Lacking")), "abstract"),
    ],
)
def test_one_patch(both, name, change, kind):
    assert both(patch("p", f"toy.mod:{name}", change)) == ([kind] if kind else [])


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        ("toy.mod:LIMIT", "toy.mod:LIMIT", Replace(2)),
        ("toy.mod:leaf", "toy.other:leaf", FUNCTION),
        ("toy.mod:Sender.send", "toy.other:Sender.send", Replace(Ref("plug:hook"))),
    ],
)
def test_the_second_replacement_of_one_target(both, first, second, change):
    assert both(patch("a", first, change), patch("b", second, change)) == ["refused"]


def test_patches_that_can_share_a_target(both):
    assert (
        both(*(patch(f"p{n}", "toy.mod:leaf", c) for n, c in enumerate([HOOK, FUNCTION, HOOK])))
        == []
    )


def test_two_aliases_under_one_path(both):
    aliases = [patch(name, "toy.old", AliasModule(f"toy.{name}")) for name in ("mod", "other")]
    assert both(*aliases) == ["refused"]


def test_rivals_with_guards_of_their_own_are_unknown(gate):
    gate.declare(*(patch(id, "toy.mod:LIMIT", Replace(2), guard=lambda _: True) for id in "ab"))
    assert gate.check(gate.release("1.0", mod=HOST)).verdicts == ["ok", "unknown"]


def test_a_target_in_another_package_is_judged_as_it_is_installed(gate):
    gate.toy.write("plug", PLUGIN)
    gate.toy.write("elsewhere", "def leaf(a): ...\ndef wider(a, b): ...")
    targets = ["elsewhere:leaf", "elsewhere:wider", "elsewhere:gone", "uninstalled:leaf"]
    gate.declare(*(patch(f"p{n}", target, FUNCTION) for n, target in enumerate(targets)))
    run = gate.check(gate.release("1.0", mod=HOST))
    assert run.verdicts == ["ok", "broken", "broken", "unknown"]
    assert "patches on elsewhere are judged against" in run.err


def test_the_parameters_of_a_triton_kernel_are_compared(gate):
    kernel = "import triton\n@triton.jit\ndef kernel(x{}): ..."
    gate.toy.write("plug", kernel.format(""))
    gate.declare(patch("p", "toy.mod:kernel", Replace(Ref("plug:kernel"))))
    releases = [gate.release(f"1.{n}", mod=kernel.format(", y" * n)) for n in (0, 1)]
    assert gate.check(*releases).verdicts == ["ok", "broken"]


def test_add_entries_is_judged_as_the_engine_does(gate):
    gate.declare(
        patch("some", "toy.mod:TABLE", AddEntries({"a": 0, "b": 2})),
        patch("none", "toy.mod:TABLE", AddEntries({"a": 0})),
        patch("list", "toy.mod:LIST", AddEntries({"a": 0})),
    )
    run = gate.check(gate.release("1.0", mod="TABLE = {'a': 1}\nLIST = []"))
    assert run.verdicts == ["ok", "ok", "broken"]
    assert [kind for kind, _ in run.findings] == ["obsolete", "refused"]
