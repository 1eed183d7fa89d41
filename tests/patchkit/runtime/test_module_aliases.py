import importlib
import importlib.util
import sys

import pytest

from patchkit import AliasModule, RequiredPatchError, Wrap
from support.toy_host import patch, tag

OLD, NEW = "toy.attention.backends.registry", "toy.v1.backends.registry"
ALIAS = patch("alias", OLD, AliasModule(NEW))


@pytest.fixture(autouse=True)
def _real_module(toy):
    toy.write(NEW, "def f(): return 'f'")


def test_it_is_decided_without_importing_and_leaves_the_real_module_intact(toy):
    engine = toy.engine(ALIAS, patch("back", NEW, AliasModule(OLD)))
    report = engine.apply_aliases()
    assert (report["alias"].status, report["back"].status) == ("applied", "skipped")
    assert "toy" not in sys.modules

    namespace = {}
    exec(f"import {OLD}\nfrom {OLD} import f", namespace)
    real = sys.modules[NEW]
    assert namespace["toy"].attention.backends.registry is real and namespace["f"] is real.f
    assert real.__name__ == real.__spec__.name == NEW


def test_revert_removes_the_alias_and_the_parents_made_for_it(toy):
    engine = toy.apply(ALIAS)
    toy.load(OLD)
    engine.revert()
    assert not hasattr(sys.modules["toy"], "attention") and NEW in sys.modules
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(OLD)


@pytest.mark.parametrize("leftover", ["toy/attention/backends", "toy/attention/backends/registry"])
def test_folders_left_by_an_upgrade_do_not_count_as_the_module(toy, leftover):
    (toy.root / leftover / "__pycache__").mkdir(parents=True)
    toy.apply(ALIAS)
    assert toy.load(OLD) is sys.modules[NEW]


@pytest.mark.parametrize("loaded", [True, False])
def test_a_parent_that_is_a_plain_module_can_have_the_alias(toy, loaded):
    toy.write("toy.attention", "X = 1")
    if loaded:
        toy.load("toy.attention")
    engine = toy.apply(ALIAS)
    assert toy.load(OLD) is sys.modules[NEW] and sys.modules["toy.attention"].X == 1
    engine.revert()
    assert not hasattr(sys.modules["toy.attention"], "__path__")


def test_an_aliased_package_brings_its_submodules_without_running_them_twice(toy):
    engine = toy.apply(patch("alias", "toy.old", AliasModule("toy.v1")))
    assert toy.load("toy.old.backends.registry") is sys.modules[NEW]
    assert importlib.util.find_spec("toy.old.absent") is None
    engine.revert()
    assert not [name for name in sys.modules if name.startswith("toy.old")]
    assert sys.modules["toy.v1"].backends.registry is sys.modules[NEW]


def test_a_patch_may_name_its_target_through_an_alias(toy):
    toy.apply(patch("wrap", f"{OLD}:f", Wrap(tag("a"))), ALIAS)
    assert toy.load(NEW).f() == "a(f)"


def test_a_second_alias_of_one_path_is_skipped_or_fails(toy):
    toy.apply(ALIAS)
    report = toy.apply(ALIAS, patch("rival", OLD, AliasModule("toy.v1")), name="other").report()
    assert (report["alias"].status, report["rival"].status) == ("skipped", "failed")


def test_apply_aliases_works_inside_the_hosts_import_and_applies_nothing_else(toy):
    engine = toy.engine(ALIAS, patch("wrap", f"{NEW}:f", Wrap(tag("a"))))
    toy.load("plug.entry", "").engine = engine
    toy.write(
        "toy.__init__",
        f"from plug.entry import engine\nengine.apply_aliases()\nengine.apply_aliases()\n"
        f"from {OLD} import f",
    )
    assert toy.load("toy").f() == "f"
    engine.apply()
    assert toy.load("toy").f() == "a(f)"


def test_apply_aliases_lets_chosen_patches_wait_for_their_modules(toy):
    engine = toy.engine(*(patch(name, f"{NEW}:f", Wrap(tag(name))) for name in "ab"))
    report = engine.apply_aliases(also=lambda patch: patch.id == "a")
    assert (report["a"].status, report["b"].status) == ("pending", "skipped")
    assert "toy" not in sys.modules
    assert toy.load(NEW).f() == "a(f)"
    engine.apply()
    assert toy.load(NEW).f() == "b(a(f))"


def test_apply_aliases_leaves_raising_to_the_next_apply(toy):
    engine = toy.engine(patch("vital", OLD, AliasModule("toy.absent"), required=True))
    assert engine.apply_aliases()["vital"].status == "failed"
    with pytest.raises(RequiredPatchError, match=r"neither .* nor toy\.absent"):
        engine.apply()
