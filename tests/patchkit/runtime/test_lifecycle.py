import importlib
import sys

import pytest

from patchkit import Add, Engine, Ref, Replace, RequiredPatchError, Skip, Status, Wrap
from patchkit._cli import main
from support.toy_host import patch, tag

CORE = "def f(x=0): return 'f'\ndef g(): return 'g'\nLIMIT = 1\nTABLE = {'nccl': 1, 7: 2}"


@pytest.fixture
def core(toy):
    return toy.load("toy.core", CORE)


def test_a_patch_waits_for_its_module_and_is_applied_with_it(toy):
    toy.write("toy.core", CORE)
    toy.write("plug.code", "def f(x=0): return 'new'")
    engine = toy.apply(patch("p", "toy.core:f", Replace(Ref("plug.code:f"))))

    assert str(engine.report()["p"]) == "p pending: waits for toy.core to be imported"
    assert not {"toy", "toy.core", "plug.code"} & set(sys.modules)
    assert toy.load("toy.core").f is sys.modules["plug.code"].f
    assert engine.report()["p"].status == "applied"


def test_constants_and_entries_are_replaced_added_and_restored(toy, core):
    before = dict(vars(core)), dict(core.TABLE)
    engine = toy.apply(
        patch("constant", "toy.core:LIMIT", Replace(None)),
        patch("entry", 'toy.core:TABLE["nccl"]', Replace("ours")),
        patch("number", "toy.core:TABLE[7]", Replace(8)),
        patch("new-entry", "toy.core:TABLE['a.b:c']", Add(3)),
        patch("new-name", "toy.core:EXTRA", Add(4)),
    )
    assert engine.report().summary() == "5 applied, 0 pending, 0 skipped, 0 failed"
    assert (core.LIMIT, core.EXTRA, core.TABLE) == (None, 4, {"nccl": "ours", 7: 8, "a.b:c": 3})

    assert {outcome.status for outcome in engine.revert()} == {Status.REVERTED}
    assert (vars(core), core.TABLE) == before


def test_add_is_skipped_where_the_host_has_the_name_even_through_getattr(toy):
    envs = toy.load(
        "toy.envs",
        """
        def __getattr__(name):
            if name == "OLD":
                return 1
            raise AttributeError(name)
        """,
    )
    report = toy.apply(
        patch("old", "toy.envs:OLD", Add(2)), patch("gone", "toy.envs:GONE", Add(3))
    ).report()
    assert report["old"].reason == "no longer needed: toy 1.0 already has toy.envs:OLD"
    assert (envs.OLD, envs.GONE) == (1, 3)


def test_a_name_served_by_module_getattr_is_replaced_and_then_served_again(toy):
    envs = toy.load("toy.envs", "def __getattr__(name):\n  return getattr(3, name)")
    engine = toy.apply(patch("p", "toy.envs:real", Replace(4)))
    assert envs.real == 4
    engine.revert()
    assert envs.real == 3 and "real" not in vars(envs)


def test_apply_is_idempotent_and_works_again_after_revert(toy, core):
    engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
    engine.apply()
    assert core.f() == "a(f)"
    engine.revert()
    assert core.f() == "f"
    engine.apply()
    assert core.f() == "a(f)"


def test_revert_cancels_a_pending_patch(toy):
    toy.write("toy.core", CORE)
    report = toy.apply(patch("p", "toy.core:f", Wrap(tag("a")))).revert()
    assert report["p"].status == "reverted"
    assert toy.load("toy.core").f() == "f"


def test_the_worker_phase_implies_the_global_one(toy, core):
    engine = toy.engine(
        patch("w", "toy.core:f", Wrap(tag("w")), phase="worker"),
        patch("g", "toy.core:g", Wrap(tag("g"))),
    )
    engine.apply(phase="worker")
    engine.apply("global")
    assert (core.f(), core.g()) == ("w(f)", "g(g)")


def test_the_front_end_neither_imports_a_worker_target_nor_runs_its_guard(toy):
    toy.write("toy.device", "raise SystemExit('initialised the device')")
    asked = []
    report = toy.apply(
        patch("w", "toy.device:f", Wrap(tag("w")), phase="worker", guard=asked.append, group="g"),
        patch("x", "toy.device:g", Wrap(tag("x")), phase="worker", group="g"),
    ).report()
    assert "worker phase" in report["w"].reason
    assert not asked and "toy.device" not in sys.modules


@pytest.mark.parametrize(
    ("guard", "status", "reason"),
    [
        (lambda context: context.facts["tp"] == 2 and context.version.major == 1, "applied", ""),
        (lambda context: context.facts.get("other", True), "applied", ""),
        (lambda context: False, "skipped", "said no"),
        (lambda context: Skip("no fused kernel"), "skipped", "no fused kernel"),
        (lambda context: context.facts["other"], "skipped", "needs the fact 'other'"),
        (lambda context: {}["x"], "failed", "KeyError"),
        (lambda context: None, "failed", "returned None"),
    ],
)
def test_guards(toy, core, guard, status, reason):
    outcome = toy.engine(patch("p", "toy.core:f", Wrap(tag("a")), guard=guard)).apply(tp=2)["p"]
    assert outcome.status == status and reason in outcome.reason
    assert (core.f() == "a(f)") == (status == "applied")


def test_a_fact_that_arrives_later_lets_the_patch_land(toy, core):
    engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a")), guard=lambda c: c.facts["on"]))
    assert engine.apply("worker", on=True)["p"].status == "applied"


def test_requires_waits_while_the_other_is_pending_but_after_does_not(toy, core):
    toy.write("toy.late", "def h(): return 'h'")
    engine = toy.apply(
        patch("needy", "toy.core:f", Wrap(tag("a")), requires="late"),
        patch("ordered", "toy.core:g", Wrap(tag("a")), after="late"),
        patch("late", "toy.late:h", Wrap(tag("a"))),
    )
    assert engine.report()["needy"].reason == "requires late, which is pending"
    assert (core.f(), core.g()) == ("f", "a(g)")
    toy.load("toy.late")
    assert core.f() == "a(f)"


def test_requires_skips_when_the_other_fails_late(toy, core):
    toy.write("toy.late")
    engine = toy.apply(
        patch("late", "toy.late:h", Wrap(tag("a"))),
        patch("needy", "toy.core:f", Wrap(tag("a")), requires="late"),
        patch("needier", "toy.core:g", Wrap(tag("a")), requires="needy"),
    )
    toy.load("toy.late")
    assert [outcome.status for outcome in engine.report()] == ["failed", "skipped", "skipped"]
    assert [outcome.status for outcome in engine.apply()] == ["failed", "skipped", "skipped"]


class TestMovedTarget:
    PLACES = ("toy.utils:cdiv", "toy.utils.math_utils:cdiv")
    CDIV = "def cdiv(): return 'cdiv'"

    @pytest.mark.parametrize("home", ["toy.utils.__init__", "toy.utils.math_utils"])
    @pytest.mark.parametrize("places", [PLACES, PLACES[::-1]])
    def test_a_tuple_finds_it_on_both_sides(self, toy, home, places):
        toy.write("toy.utils.math_utils")
        toy.write(home, self.CDIV)
        toy.apply(patch("p", places, Wrap(tag("a"))))
        assert toy.load(home.removesuffix(".__init__")).cdiv() == "a(cdiv)"

    def test_the_first_place_that_exists_wins(self, toy):
        toy.write("toy.first", self.CDIV)
        second = toy.load("toy.second", self.CDIV)
        toy.apply(patch("p", ("toy.first:cdiv", "toy.second:cdiv"), Wrap(tag("a"))))
        assert (toy.load("toy.first").cdiv(), second.cdiv()) == ("a(cdiv)", "cdiv")

    def test_a_single_place_fails_says_where_it_went_and_spares_the_rest(self, toy, core):
        toy.load("toy.utils.math_utils", self.CDIV)
        report = toy.apply(
            patch("p", self.PLACES[0], Wrap(tag("a"))), patch("q", "toy.core:f", Wrap(tag("a")))
        ).report()
        assert report["p"].status == "failed" and "toy.utils.math_utils" in report["p"].reason
        assert core.f() == "a(f)"

    def test_a_missing_module_fails_instead_of_waiting_for_ever(self, toy, capsys):
        toy.write("toy.core", CORE)
        assert toy.apply(patch("p", "toy.gone:f", Wrap(tag("a")))).report()["p"].status == "failed"
        assert "p failed: toy 1.0 has no toy.gone:f" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "nearest"), [("toy.core:LIMT", "LIMIT"), ('toy.core:TABLE["ncl"]', "nccl")]
)
def test_a_misspelt_name_or_key_fails_with_the_nearest(toy, core, target, nearest):
    outcome = toy.apply(patch("p", target, Replace(0))).report()["p"]
    assert outcome.status == "failed" and nearest in outcome.reason
    assert "LIMT" not in vars(core) and "ncl" not in core.TABLE


def test_an_incompatible_replacement_is_refused_and_logged(toy, core, capsys):
    outcome = toy.apply(patch("p", "toy.core:f", Replace(lambda: "new"))).report()["p"]
    assert outcome.status == "failed" and core.f() == "f"
    assert outcome.reason in capsys.readouterr().err


def test_a_replacement_that_needs_a_missing_package_fails_alone(toy, core):
    toy.write("plug.code", "import not_installed_anywhere")
    report = toy.apply(
        patch("p", "toy.core:f", Replace(Ref("plug.code:f"))),
        patch("q", "toy.core:g", Wrap(tag("a"))),
    ).report()
    assert report["p"].status == "failed" and "not_installed_anywhere" in report["p"].reason
    assert core.g() == "a(g)"


@pytest.mark.parametrize("body", ["raise RuntimeError('boom')", "raise SystemExit('boom')"])
def test_raising_inside_an_import_hook_fails_that_patch_and_the_import_goes_on(toy, body):
    toy.write("toy.core", CORE + "\nfrom builtins import int as Number")
    toy.write("plug.code", body)
    first = toy.apply(
        patch("ref", "toy.core:f", Replace(Ref("plug.code:f"))),
        patch("change", "toy.core:Number.extra", Add(1)),
        patch("fine", "toy.core:g", Wrap(tag("a"))),
    )
    toy.apply(patch("other", "toy.core:g", Wrap(tag("b"))), name="second")
    assert toy.load("toy.core").g() == "b(a(g))"
    assert [outcome.status for outcome in first.report()] == ["failed", "failed", "applied"]
    assert "boom" in first.report()["ref"].reason


class TestRequiredPatchThatCannotLand:
    BROKEN = patch("vital", "toy.core:absent", Replace(1), required=True)

    def test_raises_one_message_from_every_apply(self, toy, core, capsys):
        engine = toy.engine(self.BROKEN, patch("fine", "toy.core:f", Wrap(tag("a"))))
        for _ in range(2):
            with pytest.raises(RequiredPatchError, match=r"vital failed.*PATCHKIT_DISABLE=vital"):
                engine.apply()
        assert core.f() == "a(f)"
        assert "toy.core:absent" not in capsys.readouterr().err

    def test_raises_from_every_import_of_a_lazy_target(self, toy):
        toy.write("toy.core", CORE)
        toy.apply(self.BROKEN)
        for _ in range(2):
            with pytest.raises(RequiredPatchError, match="vital failed"):
                importlib.import_module("toy.core")

    def test_raises_when_its_prerequisite_fails(self, toy, core):
        engine = toy.engine(
            patch("base", "toy.core:absent", Replace(1)),
            patch("vital", "toy.core:f", Wrap(tag("a")), requires="base", required=True),
        )
        with pytest.raises(RequiredPatchError, match="vital failed: requires base"):
            engine.apply()

    def test_can_still_be_disabled_with_a_warning(self, toy, core, monkeypatch, capsys):
        monkeypatch.setenv("PATCHKIT_DISABLE", "vital")
        assert toy.apply(self.BROKEN).report()["vital"].status == "disabled"
        assert "output may be wrong" in capsys.readouterr().err

    def test_warns_when_its_prerequisite_is_disabled(self, toy, core, monkeypatch, capsys):
        monkeypatch.setenv("PATCHKIT_DISABLE", "base")
        toy.apply(
            patch("base", "toy.core:g", Wrap(tag("a"))),
            patch("vital", "toy.core:f", Wrap(tag("a")), requires="base", required=True),
        )
        assert "vital skipped: requires base, which is disabled; it is required" in (
            capsys.readouterr().err
        )

    def test_strict_makes_every_patch_one(self, toy, core, monkeypatch):
        monkeypatch.setenv("PATCHKIT_STRICT", "1")
        with pytest.raises(RequiredPatchError, match="PATCHKIT_STRICT"):
            toy.apply(patch("p", "toy.core:absent", Replace(1)))


def test_a_changed_upstream_body_stays_and_the_reason_names_the_ways_on(toy, tmp_path):
    toy.write("toy.core", CORE)
    toy.write("toy.__init__", "__version__ = '1.0'")
    declared = toy.load(
        "declared",
        f"""
        from patchkit import *
        p = Patch(id="p", target="toy.core:g", change=Replace(lambda: "new"), why="x")
        SET = PatchSet(name="s", host="toy", patches=[p], lock={str(tmp_path / "s.lock")!r})
        """,
    )
    (toy.root / "toy-1.0.dist-info").mkdir()
    (toy.root / "toy-1.0.dist-info/METADATA").write_text("Name: toy\nVersion: 1.0\n")
    assert main(["lock", "--set", "declared:SET", "--against", str(toy.root)]) == 0
    core = toy.load("toy.core", CORE.replace("'g'", "'changed'"))

    engine = toy.apply(*declared.SET, name="s", lock=declared.SET.lock)
    assert core.g() == "changed"
    for way in ("check`", "verify --accept`", "lock`", "PATCHKIT_ALLOW_DRIFT=p "):
        assert way in engine.report()["p"].reason


def test_wrong_use_of_the_engine_is_named(toy):
    engine = toy.engine(patch("attention", "toy.core:f", Replace(1)))
    with pytest.raises(ValueError, match="'global' or 'worker'"):
        engine.apply("wroker")
    with pytest.raises(KeyError, match="did you mean 'attention'"):
        engine.report()["atention"]
    with pytest.raises(TypeError, match="takes a PatchSet"):
        Engine([])
