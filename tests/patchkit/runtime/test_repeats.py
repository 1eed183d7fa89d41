"""One patch is applied once, however many engines apply it."""

import functools
import importlib

import pytest

from patchkit import Add, Ref, Replace, Wrap
from patchkit.testing import applied
from support.toy_host import patch, tag

CODE = "def hook(original): return f'a({original()})'\ndef new(): return 'new'\n"


@pytest.fixture
def core(toy):
    return toy.load("toy.core", "def f(): return 'f'")


@pytest.mark.parametrize("first_out", [0, 1])
def test_two_engines_share_a_patch_until_the_last_reverts(toy, core, first_out):
    original = core.f
    patches = [
        patch("new", "toy.core:f", Replace(lambda: "new")),
        patch("wrap", "toy.core:f", Wrap(tag("a")), requires="add"),
        patch("add", "toy.core:X", Add(1)),
    ]
    engines = [toy.apply(*patches), toy.apply(*patches)]
    assert core.f() == "a(new)"
    engines.pop(first_out).revert()
    assert {(o.status, o.warnings) for o in engines[0].report()} == {("applied", ())}
    assert (core.f(), core.X) == ("a(new)", 1)
    engines[0].revert()
    assert core.f is original and not hasattr(core, "X")


def test_two_waiting_engines_land_it_once_and_once_again_after_a_reload(toy):
    toy.write("toy.late", "def f(): return 'f'")
    engines = [toy.apply(patch("p", "toy.late:f", Wrap(tag("a")))) for _ in range(2)]
    late, user = toy.load("toy.late"), toy.load("toy.user", "from toy.late import f")
    for _ in range(2):
        assert late.f() == user.f() == "a(f)"
        assert [str(engine.report()["p"]) for engine in engines] == ["p applied"] * 2
        importlib.reload(late)
    for engine in engines:
        engine.revert()
    assert late.f() == user.f() == "f"


@pytest.mark.parametrize("by_ref", [False, True])
def test_a_reloaded_plugin_is_the_same_plugin_unless_its_code_has_changed(toy, core, by_ref):
    code = toy.load("plug.code", CODE)

    def register():
        hook = Ref("plug.code:hook") if by_ref else code.hook
        return toy.apply(patch("p", "toy.core:f", Wrap(hook))).report()["p"]

    register()
    toy.write("plug.code", f"# A comment.\n{CODE}")
    importlib.reload(code)
    assert (str(register()), core.f()) == ("p applied", "a(f)")
    toy.write("plug.code", CODE.replace("a(", "edited("))
    importlib.reload(code)
    assert "failed: another engine has applied an earlier version" in str(register())
    assert core.f() == "a(f)"


def prefixed(label, original):
    return f"{label}({original()})"


@pytest.mark.parametrize("make", [tag, lambda label: functools.partial(prefixed, label)])
def test_a_different_hook_under_the_same_names_is_applied_with_a_warning(toy, core, make):
    toy.apply(patch("p", "toy.core:f", Wrap(make("a"))))
    (warning,) = toy.apply(patch("p", "toy.core:f", Wrap(make("b")))).report()["p"].warnings
    assert core.f() == "b(a(f))" and "a different p of set demo" in warning


def test_another_set_may_use_the_same_id_and_hook(toy, core):
    wrap = patch("p", "toy.core:f", Wrap(tag("a")))
    toy.apply(wrap)
    assert not toy.apply(wrap, name="other").report()["p"].warnings and core.f() == "a(a(f))"


def test_a_test_may_apply_a_set_that_the_plugin_has_applied(toy, core):
    engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
    with applied(engine.patch_set, "p"):
        assert core.f() == "a(f)"
    assert core.f() == "a(f)"
