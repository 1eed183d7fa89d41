"""Copies made by ``from m import f`` follow the patch, there and back."""

import pytest

from patchkit import Ref, Replace, Wrap
from support.toy_host import patch, tag

CORE = "def f(): return 'f'\ndef g(): return 'g'\nclass Old: ...\nLIMIT = 1000"


@pytest.fixture
def core(toy):
    return toy.load("toy.core", CORE)


@pytest.mark.parametrize("change", [Wrap(tag("a")), Replace(Ref("plug.code:new"))])
def test_copies_are_rebound_and_revert_undoes_later_ones_too(toy, core, change):
    toy.write("plug.code", "def new(): return 'a(f)'")
    original = core.f
    host = toy.load("toy.user", "from toy.core import f")
    plugin = toy.load("plug.user", "from toy.core import f as renamed")
    engine = toy.apply(patch("p", "toy.core:f", change))
    later = toy.load("toy.later", "from toy.core import f, f as renamed")
    assert host.f() == plugin.renamed() == later.f() == "a(f)"

    engine.revert()
    assert host.f is plugin.renamed is later.f is later.renamed is original
    assert toy.load("plug.code").new() == "a(f)"


def test_constants_are_not_chased(toy, core):
    user = toy.load("toy.user", "from toy.core import LIMIT")
    toy.apply(patch("p", "toy.core:LIMIT", Replace(5)))
    assert (core.LIMIT, user.LIMIT) == (5, 1000)


def test_the_replacements_own_way_to_the_original_is_spared(toy, core):
    toy.write("plug.helper", "from toy.core import f\ndef call(): return f()")
    code = toy.load(
        "plug.code",
        """
        from plug import helper
        from toy.core import f as original, f as unrelated
        def f(): return f"new({original()}, {helper.call()})"
        """,
    )
    engine = toy.apply(patch("p", "toy.core:f", Replace(code.f)))
    assert core.f() == code.unrelated() == "new(f, f)"
    engine.revert()
    assert (core.f(), code.unrelated(), code.f()) == ("f", "f", "new(f, f)")


def test_a_replacement_imported_over_a_wrap_does_not_run_the_hook_twice(toy, core):
    toy.write("plug.code", "from toy.core import f as old\ndef f(): return f'new({old()})'")
    engine = toy.apply(
        patch("wrap", "toy.core:f", Wrap(tag("a"))),
        patch("replace", "toy.core:f", Replace(Ref("plug.code:f")), phase="worker"),
    )
    engine.apply("worker")
    assert core.f() == "a(new(f))"


def test_a_lazy_landing_reaches_a_circular_importer_and_keeps_the_replacements_home(toy):
    toy.write("toy.core", CORE + "\nimport toy.circular")
    toy.write("toy.circular", "from toy.core import f")
    code = toy.load("plug.code", "def f(): return 'new'")
    declarations = toy.load("plug.declarations", "from plug.code import f")
    engine = toy.apply(patch("p", "toy.core:f", Replace(code.f)))
    outer = toy.load("toy.outer", "from toy.core import f")
    circular = toy.load("toy.circular")
    assert outer.f() == circular.f() == "new"
    engine.revert()
    assert (outer.f(), circular.f(), code.f(), declarations.f()) == ("f", "f", "new", "new")


def test_a_copy_taken_by_a_later_replacements_module_is_undone(toy, core):
    toy.write("plug.code", "from toy.core import f\ndef g(): return 'new'")
    engine = toy.apply(
        patch("f", "toy.core:f", Replace(lambda: "new")),
        patch("g", "toy.core:g", Replace(Ref("plug.code:g"))),
    )
    engine.revert()
    assert toy.load("plug.code").f() == "f"


def test_one_replacement_in_two_slots_is_undone_separately(toy, core):
    code = toy.load("plug.code", "def noop(): return 'noop'")
    first = toy.apply(patch("f", "toy.core:f", Replace(code.noop)))
    second = toy.apply(patch("g", "toy.core:g", Replace(code.noop)))
    later = toy.load("toy.later", "from toy.core import f, g")
    first.revert()
    assert (later.f(), later.g(), core.g()) == ("f", "noop", "noop")
    second.revert()
    assert (later.g(), code.noop()) == ("g", "noop")


@pytest.mark.parametrize("order", [1, -1])
def test_aliases_false_changes_one_slot_and_stacks_on_the_shared_patch(toy, core, order):
    user = toy.load("toy.user", "from toy.core import f")
    other = toy.load("toy.other", "from toy.core import f")
    patches = [
        patch("shared", "toy.core:f", Wrap(tag("shared"))),
        patch("local", "toy.user:f", Wrap(tag("local")), aliases=False),
    ]
    engines = {p.id: toy.apply(p) for p in patches[::order]}
    assert (user.f(), other.f()) == ("local(shared(f))", "shared(f)")
    engines["shared"].revert()
    assert (user.f(), other.f()) == ("local(f)", "f")
    engines["local"].revert()
    assert user.f is core.f


@pytest.mark.parametrize("change", [Wrap(tag("a")), Replace(Ref("plug.code:f"))])
def test_revert_undoes_later_copies_of_a_slot_without_aliases(toy, core, change):
    code = toy.load("plug.code", "def f(): return 'a(f)'")
    engine = toy.apply(patch("p", "toy.core:f", change, aliases=False))
    later = toy.load("toy.later", "from toy.core import f")
    engine.revert()
    assert later.f is core.f and (core.f(), code.f()) == ("f", "a(f)")


def test_patching_a_copy_of_another_replacement_leaves_its_definition_alone(toy, core):
    code = toy.load("plug.code", "def new(): return 'new'")
    first = toy.apply(patch("p", "toy.core:f", Replace(code.new), aliases=False))
    later = toy.load("toy.later", "from toy.core import f")
    second = toy.apply(patch("q", "toy.later:f", Wrap(tag("a"))))
    assert (later.f(), code.new()) == ("a(new)", "new")
    first.revert()
    second.revert()
    assert (later.f(), code.new()) == ("f", "new")


def test_a_function_patched_under_two_of_its_names_has_one_stack(toy, core):
    user = toy.load("toy.user", "from toy.core import f as renamed")
    report = toy.apply(
        patch("a", "toy.core:f", Wrap(tag("a"))),
        patch("b", "toy.user:renamed", Wrap(tag("b"))),
        patch("first", "toy.core:f", Replace(lambda: "first")),
        patch("second", "toy.user:renamed", Replace(lambda: "second")),
    ).report()
    assert core.f() == user.renamed() == "b(a(first))"
    assert [outcome.status for outcome in report] == ["applied"] * 3 + ["failed"]


def test_a_replaced_class_that_lives_on_is_applied_with_a_warning(toy, core, capsys):
    user = toy.load(
        "toy.user", "from toy.core import Old\nHANDLERS = {Old: 1}\nclass Heir(Old): ..."
    )
    code = toy.load("plug.code", "from toy.core import Old\nclass New(Old): ...")
    outcome = toy.apply(patch("p", "toy.core:Old", Replace(code.New))).report()["p"]
    assert outcome.status == "applied" and user.Old is code.New
    assert outcome.warnings == (
        "the original Old is still a key of toy.user:HANDLERS, the base of toy.user:Heir",
    )
    assert capsys.readouterr().err.count(outcome.warnings[0]) == 1


def test_a_function_that_lives_on_in_a_registry_is_named_too(toy, core):
    toy.load("toy.user", "from toy.core import f\nOPS = {'f': f}")
    outcome = toy.apply(patch("p", "toy.core:f", Wrap(tag("a")))).report()["p"]
    assert outcome.warnings == ("the original f is still a value of toy.user:OPS",)


def test_the_pass_does_not_wake_lazy_modules(toy, core):
    toy.write("toy.sleeper", "raise RuntimeError('woken')")
    toy.load(
        "toy.lazy",
        """
        import importlib.util, sys
        spec = importlib.util.find_spec("toy.sleeper")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[spec.name] = sleeper = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sleeper)
        """,
    )
    toy.apply(patch("p", "toy.core:Old", Replace(type("New", (), {}))))
    assert core.Old.__name__ == "New"
