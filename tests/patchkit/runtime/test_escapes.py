"""Nothing that a guard, another package, an interrupt or a fork does gets past "log and skip"."""

import asyncio
import inspect
import itertools
import sys
from types import ModuleType, SimpleNamespace

import pytest

from patchkit import Add, AliasModule, Ref, Replace, RequiredPatchError, Wrap
from patchkit._runtime.copies import rebind
from support.toy_host import patch, tag

F = "def f(): return 'f'\n"


class Ambiguous:
    def __bool__(self):
        raise ValueError("two elements")


class Placeholder:
    """What a library leaves in place of something that an extra would install."""

    def __getattribute__(self, name):
        raise ImportError("install the extra")

    def __call__(self, *args):
        raise ImportError("install the extra")


class BindingPlaceholder(Placeholder):
    def __get__(self, instance, owner):
        return self


class Unspeakable(Exception):
    def __str__(self):
        raise TypeError


def raising(error):
    def guard(context):
        raise error

    return guard


async def asynchronous(context):
    return False


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        (lambda context: Ambiguous(), "neither true nor false (ValueError: two elements)"),
        (lambda context: Placeholder(), "returned a Placeholder"),
        (asynchronous, "returned a coroutine"),
        (lambda context: (no for no in [False]), "returned a generator"),
        (lambda context: "".isdigit, "not True, False or a Skip"),
        (raising(Unspeakable()), "raised Unspeakable"),
        (raising(asyncio.CancelledError()), "raised CancelledError"),
    ],
)
def test_a_guard_without_a_usable_answer_fails_only_its_patch(toy, guard, cause):
    core = toy.load("toy.core", F)
    engine = toy.apply(
        patch("p", "toy.core:f", Wrap(tag("p")), guard=guard),
        patch("q", "toy.core:f", Wrap(tag("q"))),
    )
    outcome = engine.report()["p"]
    assert outcome.status == "failed" and cause in outcome.reason
    assert core.f() == "q(f)" and engine.digest()


def test_a_guard_that_is_itself_a_placeholder_fails_its_patch(toy):
    engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("p")), guard=Placeholder()))
    assert "its guard Placeholder raised ImportError" in engine.report()["p"].reason


def test_a_replacements_module_may_raise_what_is_no_exception(toy):
    toy.write("toy.core", F)
    toy.write("plug.code", "class Stop(BaseException): ...\nraise Stop('no device')")
    engine = toy.apply(patch("p", "toy.core:f", Replace(Ref("plug.code:f"))))
    assert toy.load("toy.core").f() == "f" and "Stop: no device" in engine.report()["p"].reason


@pytest.mark.parametrize("kind", [Placeholder, BindingPlaceholder])
@pytest.mark.parametrize("target", ["f", 'TABLE["k"]'])
def test_a_placeholder_over_a_patch_displaces_it(toy, kind, target):
    core = toy.load("toy.core", F + "TABLE = {'k': lambda: 'k'}")
    engine = toy.apply(patch("p", f"toy.core:{target}", Wrap(tag("a"))))
    core.f = core.TABLE = theirs = kind()
    statuses = [step()["p"].status for step in (engine.report, engine.apply, engine.revert)]
    assert statuses == ["displaced", "displaced", "reverted"] and core.f is theirs


def test_the_search_for_copies_wakes_no_lazy_module(toy, monkeypatch):
    lazy = type("Lazy", (ModuleType,), {"__dict__": property(raising(ImportError()))})("lazy")
    core = toy.load("toy.core", F)
    lazy.f = core.f
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
    assert lazy.f() == "a(f)"


@pytest.mark.parametrize("entry_points", ["[patchkit.sets]\nx = rival:SET", "[scripts]\nbare"])
def test_another_packages_set_or_metadata_cannot_stop_apply(toy, monkeypatch, entry_points):
    core = toy.load("toy.core", F)
    toy.write("rival", "raise SystemExit('no device')")
    (folder := toy.root / "rival-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: rival\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(entry_points)
    monkeypatch.setenv("PATCHKIT_DISABLE", "rival.*")
    toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
    assert core.f() == "a(f)"


def test_unreadable_metadata_of_the_host_makes_its_release_unknown(toy):
    (folder := toy.root / "toy-1.dist-info").mkdir()
    (folder / "METADATA").write_bytes(b"Name: toy\nVersion: \xff\n")
    core = toy.load("toy.core", F)
    engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))), version=None)
    assert engine.host_version is None and core.f() == "a(f)"


def test_a_group_over_many_modules_is_applied_with_the_first(toy):
    names = [f"toy.part{n}" for n in range(200)]
    for name in names:
        toy.write(name, F)
    toy.apply(*(patch(name, f"{name}:f", Wrap(tag("a")), group="g") for name in names))
    toy.load(names[7])
    assert {sys.modules[name].f() for name in names} == {"a(f)"}


def is_interrupted(action, step):
    """Run ``action``, with Ctrl-C at the given call of a function of the runtime."""
    steps = itertools.count()

    def trace(frame, event, argument):
        code = frame.f_code
        is_ours = "patchkit._runtime" in frame.f_globals.get("__name__", "")
        is_step = not code.co_flags & inspect.CO_GENERATOR
        if is_ours and is_step and next(steps) == step:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("action", ["apply", "revert"])
@pytest.mark.parametrize(
    ("change", "result"), [(Wrap(tag("a")), "a(f)"), (Replace(lambda: "new"), "new")]
)
def test_after_an_interrupt_at_any_call_the_status_is_true(
    toy, monkeypatch, action, change, result
):
    monkeypatch.setenv("PATCHKIT_STATUS", "off")
    core, user = toy.load("toy.core", F), toy.load("toy.user", "from toy.core import f")
    original = core.f
    # The other modules of this process would add thousands of steps that are all alike.
    searched = SimpleNamespace(modules={"toy.core": core, "toy.user": user})
    monkeypatch.setattr(rebind, "sys", searched)
    engine = toy.apply(
        patch("p", "toy.core:f", change, group="g"),
        patch("add", "toy.core:X", Add(1), group="g"),
        patch("alias", "toy.old", AliasModule("toy.core")),
    )
    for step in itertools.count():
        engine.revert() if action == "apply" else engine.apply()
        if not is_interrupted(getattr(engine, action), step):
            break
        is_applied = engine.report()["p"].status == "applied"
        assert not is_applied or core.f() == user.f() == result, step
        if action == "apply":
            assert {outcome.status for outcome in engine.apply()} == {"applied"}, step
            assert core.f() == user.f() == result, step
        engine.revert()
        assert core.f is user.f is original and not hasattr(core, "X"), step
    assert step > 50


def test_a_fork_during_the_first_apply_leaves_the_child_able_to_apply(toy):
    toy.write("toy.core", F)
    result = toy.run(
        """
        import os, signal, sys, threading, time, toy.core
        from patchkit import *

        class Slow:
            '''Holds the first import of the checks where it has its lock and no module yet.'''
            def find_spec(self, name, path, target=None):
                if name.endswith("applying.checks") and not begun.is_set():
                    begun.set()
                    time.sleep(0.2)

        begun = threading.Event()
        wrap = Patch(id="p", target="toy.core:f", change=Wrap(lambda f: "new"), why="x")
        engine = Engine(PatchSet(name="s", host="toy", patches=[wrap]), "1")
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=engine.apply).start()
        assert begun.wait(20)
        if os.fork() == 0:
            signal.alarm(20)
            print(engine.apply()["p"], toy.core.f(), flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert result.stdout == "p applied new\n"


@pytest.mark.parametrize("strict", [False, True])
def test_a_fatal_failure_does_not_say_that_the_host_goes_on(toy, monkeypatch, strict):
    toy.load("toy.core", F)
    broken = {"id": "p", "target": "toy.core:absent", "change": Replace(1)}
    assert "own code stays" in toy.apply(patch(**broken)).report()["p"].reason
    monkeypatch.setenv("PATCHKIT_STRICT", str(strict))
    with pytest.raises(RequiredPatchError, match=r"has no toy\.core:absent") as raised:
        toy.apply(patch(**broken, required=not strict))
    assert "stays" not in str(raised.value)


def test_a_report_reads_like_a_mapping_and_still_iterates_over_outcomes(toy):
    toy.load("toy.core", F)
    report = toy.apply(*(patch(id, "toy.core:f", Wrap(tag(id))) for id in "ba")).report()
    outcomes = [report["b"], report["a"]]
    assert list(report.keys()) == ["b", "a"] and list(report.values()) == list(report) == outcomes
    assert list(report.items()) == list(zip("ba", outcomes, strict=True))
    assert (report.get("a"), report.get("c"), report.get("c", 1)) == (outcomes[1], None, 1)
