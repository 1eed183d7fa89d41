import sys

import pytest

from patchkit import Add, AliasModule, Ref, Replace
from support.toy_host import patch
from support.toy_releases import NEVER_RUN

F = "def f(a): ..."


def replacing(target="toy.mod:f", **fields):
    return patch("p", target, Replace(lambda a: a), **fields)


def test_the_json_and_the_status(gate):
    gate.declare(replacing(versions=">=2"))
    releases = [gate.release("10.0", mod=""), gate.release("1.0"), gate.release("2.0", mod=F)]
    run = gate.check(*releases)
    assert run.status == 1
    assert run.json["schema"] == 1
    assert [(r["id"], r["version"], r["verdict"]) for r in run.json["results"]] == [
        ("p", "1.0", "out-of-range"),
        ("p", "2.0", "ok"),
        ("p", "10.0", "broken"),
    ]
    assert run.findings == [("missing-target", "toy 10.0 has no toy.mod:f")]
    assert gate.check(releases[2]).status == 0


def test_neither_the_host_nor_the_replacement_is_run(gate):
    gate.toy.write("plug", f"import toy.mod\ndef new(a): ...\n{NEVER_RUN}")
    gate.declare(patch("p", "toy.mod:f", Replace(Ref("plug:new"))))
    assert gate.check(gate.release("1.0", mod=f"{F}\n{NEVER_RUN}")).verdicts == ["ok"]
    assert not {"toy", "plug"} & set(sys.modules)


def test_a_tuple_target_is_found_on_both_sides_of_a_move(gate):
    gate.declare(replacing(("toy.utils:f", "toy.math:f")))
    run = gate.check(gate.release("1.0", utils=F), gate.release("2.0", utils="", math=F))
    assert run.verdicts == ["ok", "ok"]


@pytest.mark.parametrize(
    ("target", "source", "doubt"),
    [
        ("uninstalled:Stream", "", "the target is in uninstalled"),
        ("toy.mod:C.f", "import torch\nclass C(torch.Module): ...", "inherited from torch.Module"),
        ("toy.mod:f", "import torch\n@torch.jit\ndef f(other): ...", "unless a decorator"),
    ],
)
def test_unknown_is_explained_and_does_not_fail(gate, target, source, doubt):
    gate.declare(replacing(target))
    run = gate.check(gate.release("1.0", mod=source))
    assert (run.status, run.verdicts, run.findings) == (0, ["unknown"], [])
    assert doubt in run.json["results"][0]["doubts"][0]


def test_an_addition_becomes_obsolete_and_needs_its_owner(gate):
    gate.declare(patch("p", "toy.mod:f", Add(1)))
    lazy = gate.release("1.0", mod="def __getattr__(name): return load(name)")
    run = gate.check(lazy, gate.release("2.0", mod=F), gate.release("3.0"))
    assert run.verdicts == ["ok", "ok", "broken"]
    assert [kind for kind, _ in run.findings] == ["obsolete", "missing-target"]


def test_an_alias_needs_its_real_module(gate):
    gate.declare(patch("p", "toy.old", AliasModule("toy.new")))
    run = gate.check(gate.release("1.0", old=""), gate.release("2.0", new=""), gate.release("3.0"))
    assert run.verdicts == ["ok", "ok", "broken"]
    assert [kind for kind, _ in run.findings] == ["obsolete", "missing-import"]


@pytest.mark.parametrize(
    ("plugin", "verdict"),
    [
        ("from toy.mod import gone\ndef new(a): ...", "broken"),
        ("import plug.helper\ndef new(a): ...", "broken"),
        ("def new(a):\n  from . import helper", "broken"),
        ("from toy import mod\ndef new(a): return mod.gone", "broken"),
        ("def inner():\n  import toy.gone\ndef new(a): inner()", "broken"),
        ("def unrelated():\n  import toy.gone\ndef new(a): ...", "ok"),
        ("try:\n  import plug.helper\nexcept ImportError:\n  pass\ndef new(a): ...", "ok"),
        ("if toy_at_least('2'):\n  import toy.gone\ndef new(a): ...", "ok"),
        ("if toy_at_least('1'):\n  import toy.gone\ndef new(a): ...", "broken"),
        ("if anything():\n  import toy.gone\ndef new(a): ...", "broken"),
        ("import toy.aliased\ndef new(a): ...", "ok"),
        ("def other(a): ...", "broken"),
        ("def new(a:", "broken"),
    ],
)
def test_what_a_ref_imports_from_the_host(gate, plugin, verdict):
    gate.toy.write("plug.helper", "from toy.mod import gone")
    gate.toy.write("plug.main", plugin)
    gate.declare(
        patch("p", "toy.mod:f", Replace(Ref("plug.main:new"))),
        patch("alias", "toy.aliased", AliasModule("toy.mod")),
    )
    run = gate.check(gate.release("1.0", mod=F))
    assert run.verdicts == [verdict, "ok"]
    assert {kind for kind, _ in run.findings} <= {"missing-import"}


def advice(run):
    return {(item["id"], item["kind"]): item for item in run.json["advice"]}


def test_advice_on_ranges(gate):
    gate.declare(
        replacing(),
        patch("narrow", "toy.mod:X", Replace(2), versions="==2.0"),
        patch("needless", "toy.mod:Y", Add(2)),
    )
    found = advice(
        gate.check(
            gate.release("1.0", mod=""),
            gate.release("2.0", mod=f"X = 1\n{F}"),
            gate.release("3.0", mod="X = Y = 1"),
        )
    )
    assert {key: item["versions"] for key, item in found.items()} == {
        ("p", "too-wide"): ["1.0", "3.0"],
        ("narrow", "could-widen"): ["3.0"],
        ("needless", "obsolete"): ["3.0"],
    }
    assert ">=2.0,<3.0 leaves that out" in found["p", "too-wide"]["message"]


def test_patches_that_split_the_releases_are_not_told_to_widen(gate):
    gate.declare(replacing(versions="<2"), patch("q", "toy.mod:f", Replace(1), versions=">=2"))
    assert not advice(gate.check(gate.release("1.0", mod=F), gate.release("2.0", mod=F)))


def test_a_long_run_of_releases_is_abridged(gate):
    gate.declare(replacing())
    run = gate.check(*(gate.release(f"{n}.0", mod=F if n == 5 else "") for n in range(1, 7)))
    assert "broken on 1.0 to 4.0, 6.0;" in advice(run)["p", "too-wide"]["message"]
