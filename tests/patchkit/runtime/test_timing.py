"""Half-imported modules, import cycles, reloads and threads."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkit import Add, Ref, Replace, RequiredPatchError, Wrap
from support.toy_host import patch, tag

F = "def f(): return 'f'\n"
WRAP = patch("p", "toy.core:f", Wrap(tag("a")))


@pytest.fixture
def shared(toy):
    """A module through which a test hands things to the toy host's modules."""
    return toy.load("shared", "")


def test_a_half_imported_target_is_pending_and_is_applied_when_its_import_ends(toy, shared):
    shared.engine = toy.engine(WRAP)
    core = toy.load("toy.core", f"import shared\n{F}during = shared.engine.apply()['p']\n{F}")
    assert str(core.during) == "p pending: waits for toy.core to finish importing"
    assert core.f() == "a(f)" and type(core.__spec__) is importlib.machinery.ModuleSpec


def test_a_half_imported_target_with_a_spec_of_its_own_is_applied_at_the_next_hook(toy, shared):
    shared.engine = toy.engine(WRAP, patch("q", "toy.other:f", Wrap(tag("a"))))
    toy.write("toy.other", F)
    core = toy.load(
        "toy.core",
        "__spec__.__class__ = type('Own', (type(__spec__),), {})\n"
        f"import shared\nshared.engine.apply()\n{F}",
    )
    assert core.f() == "f"
    toy.load("toy.other")
    assert core.f() == "a(f)"


def test_a_required_patch_on_a_half_imported_target_fails_that_import(toy, shared):
    shared.engine = toy.engine(patch("p", "toy.core:absent", Replace(1), required=True))
    toy.write("toy.core", "import shared\nshared.engine.apply()")
    for _ in range(2):
        with pytest.raises(RequiredPatchError):
            toy.load("toy.core")


@pytest.mark.parametrize("first", ["toy.core", "plug.code"])
def test_a_replacement_that_imports_its_target_is_applied_whichever_comes_first(toy, first):
    toy.write("toy.core", F)
    toy.write("plug.code", "from toy.core import f as old\ndef f(): return f'new({old()})'")
    toy.apply(patch("p", "toy.core:f", Replace(Ref("plug.code:f"))))
    toy.load(first)
    assert sys.modules["toy.core"].f() == "new(f)"


@pytest.mark.parametrize("need", ["from toy.outer import LATE", "import toy.outer\ntoy.outer.LATE"])
def test_a_replacement_that_needs_a_half_imported_module_waits_for_it(toy, need):
    toy.write("toy.core", F)
    toy.write(
        "toy.outer",
        """
        import sys, toy
        toy.outer = sys.modules[__name__]
        from toy.core import f
        LATE = 1
        """,
    )
    toy.write("plug.code", f"{need}\ndef f(): return 'new'")
    toy.apply(patch("p", "toy.core:f", Replace(Ref("plug.code:f"))))
    assert toy.load("toy.outer").f() == "new"


@pytest.mark.parametrize("log_format", ["console", "json"])
def test_modules_that_patchkits_own_dependencies_import_can_be_targets(toy, log_format):
    result = toy.run(
        """
        from patchkit import *
        engine = Engine(PatchSet(name="s", host="toy", patches=[
            Patch(id="a", target="wrapt.wrappers:EXTRA", change=Add(1), why="x"),
            Patch(id="b", target="structlog.exceptions:absent", change=Replace(1), why="x"),
        ]))
        engine.apply()
        import structlog
        print(engine.report().summary())
        """,
        PATCHKIT_LOG_FORMAT=log_format,
    )
    assert result.stdout == "1 applied, 0 pending, 0 skipped, 1 failed\n"
    assert "b failed" in result.stderr


def test_a_blocked_module_fails_its_group(toy):
    toy.load("toy.core", F)
    toy.write("toy.blocked", F)
    sys.modules["toy.blocked"] = None
    engine = toy.apply(
        *(patch(name, f"toy.{name}:f", Wrap(tag("a")), group="g") for name in ("core", "blocked"))
    )
    assert [outcome.status for outcome in engine.report()] == ["failed", "failed"]


def test_a_namespace_package_is_a_target_too(toy):
    toy.write("toy.core")
    (toy.root / "toy/space").mkdir()
    toy.apply(patch("p", "toy.space:EXTRA", Add(1)))
    assert toy.load("toy.space").EXTRA == 1


def test_a_users_reload_gets_its_patches_again_exactly_once(toy):
    core = toy.load("toy.core", F + "class C:\n  def m(self): return 'm'")
    user = toy.load("toy.user", "from toy.core import f")
    loader = type(core.__loader__)
    engine = toy.apply(
        WRAP, patch("m", "toy.core:C.m", Wrap(tag("a"))), patch("add", "toy.core:X", Add(1))
    )
    importlib.reload(core)
    assert (core.f(), user.f(), core.C().m(), core.X) == ("a(f)", "a(f)", "a(m)", 1)
    assert {outcome.status for outcome in engine.report()} == {"applied"}
    engine.revert()
    assert (core.f(), user.f(), core.C().m()) == ("f", "f", "m")
    assert type(core.__loader__) is loader


def test_a_module_that_is_dropped_and_imported_again_is_patched_again(toy):
    toy.write("toy.core", F)
    engine = toy.apply(WRAP)
    toy.load("toy.core")
    del sys.modules["toy.core"]
    assert engine.report()["p"].status == "pending"
    assert toy.load("toy.core").f() == "a(f)"


def test_apply_from_many_threads_applies_once(toy):
    count = 20
    core = toy.load("toy.core", "".join(f"def f{n}(): return 'f'\n" for n in range(count)))
    toy.write("plug.code", "import time\ntime.sleep(0.02)\ndef hook(f): return f'a({f()})'")
    engine = toy.engine(
        *(
            patch(f"p{n}", f"toy.core:f{n}", Wrap(Ref("plug.code:hook")), group=f"g{n // 3}")
            for n in range(count)
        ),
        patch("new", "toy.core:f0", Replace(lambda: "f")),
        patch("add", "toy.core:X", Add(1)),
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(5):
            with ThreadPoolExecutor(4) as pool:
                reports = list(pool.map(lambda _: engine.apply(), range(4)))
            assert {str(o.status) + o.reason for report in reports for o in report} == {"applied"}
            assert {getattr(core, f"f{n}")() for n in range(count)} == {"a(f)"}
            engine.revert()
    finally:
        sys.setswitchinterval(interval)


def test_apply_does_not_wait_for_a_thread_that_is_importing_the_target(toy, shared):
    shared.entered, shared.proceed = threading.Event(), threading.Event()
    toy.write("toy.core", f"import shared\nshared.entered.set()\nshared.proceed.wait(20)\n{F}")
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(toy.load, "toy.core")
        assert shared.entered.wait(20)
        status = toy.apply(WRAP).report()["p"].status
        shared.proceed.set()
        assert (status, importing.result().f()) == ("pending", "a(f)")


def test_no_lock_is_held_while_a_replacement_is_imported(toy, shared):
    toy.load("toy.core", F)
    toy.write("toy.other", F)
    toy.write(
        "plug.code",
        """
        import threading
        thread = threading.Thread(target=__import__, args=["toy.other"], daemon=True)
        thread.start()
        thread.join(20)
        hung = thread.is_alive()
        def f(): return "new"
        """,
    )
    toy.apply(
        patch("other", "toy.other:f", Wrap(tag("a"))),
        patch("p", "toy.core:f", Replace(Ref("plug.code:f"))),
    )
    assert not sys.modules["plug.code"].hung and sys.modules["toy.other"].f() == "a(f)"
