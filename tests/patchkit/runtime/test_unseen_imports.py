"""A patch does not stay pending once its target's code has been loaded, by whatever route."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from types import ModuleType

import pytest

from patchkit import Replace, RequiredPatchError, Wrap
from support.toy_host import patch, tag

F = "def f(): return 'f'\n"
WRAP = patch("p", "toy.core:f", Wrap(tag("a")))
BROKEN = patch("p", "toy.core:absent", Replace(1), required=True)


class Eager:
    """Another package's finder, which answers without asking those behind it."""

    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, path) if name == "toy.core" else None


class Polling:
    """One that asks all the others."""

    def find_spec(self, name, path=None, target=None):
        others = [finder for finder in sys.meta_path if finder is not self]
        return next(filter(None, (other.find_spec(name, path, target) for other in others)), None)


@pytest.fixture(autouse=True)
def _host(toy):
    toy.write("toy.core", F)
    toy.write("toy.other")
    toy.load("toy")
    yield
    sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, Eager | Polling)]


def from_file(toy, name):
    spec = importlib.util.spec_from_file_location(name, toy.root / "toy/core.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("kind", [Eager, Polling])
def test_a_finder_put_in_front_of_ours_changes_nothing(toy, kind):
    engine = toy.apply(WRAP)
    sys.meta_path.insert(0, finder := kind())
    assert toy.load("toy.core").f() == "a(f)" and not engine.report()["p"].warnings
    assert next(iter(sys.meta_path)) is finder is sys.meta_path.pop(0)


def test_behind_such_a_finder_a_required_patch_still_stops_the_import(toy):
    toy.apply(BROKEN)
    sys.meta_path.insert(0, Eager())
    with pytest.raises(RequiredPatchError):
        toy.load("toy.core")


def test_in_a_new_list_of_finders_the_targets_own_imports_give_it_away(toy):
    toy.write("toy.core", f"import toy.other\n{F}")
    engine = toy.apply(WRAP)
    sys.meta_path = [Eager(), *sys.meta_path]
    assert toy.load("toy.core").f() == "a(f)" and not engine.report()["p"].warnings


@pytest.mark.parametrize("occasion", ["import", "report", "apply"])
@pytest.mark.parametrize("route", ["file", "stub"])
def test_a_module_loaded_by_hand_is_patched_at_the_next_occasion(toy, route, occasion):
    toy.write("toy.first")
    toy.write("toy.core", f"import toy.first\n{F}")
    engine = toy.apply(WRAP)
    if route == "file":
        core = from_file(toy, "toy.core")
    else:
        core = sys.modules["toy.core"] = ModuleType("toy.core")
        core.f = lambda: "f"
    toy.load("toy.other") if occasion == "import" else getattr(engine, occasion)()
    assert core.f() == "a(f)" and "was applied late" in engine.report()["p"].warnings[0]


def test_a_required_patch_that_fails_late_stops_the_next_import(toy):
    toy.apply(BROKEN)
    from_file(toy, "toy.core")
    with pytest.raises(RequiredPatchError, match=r"toy\.core:absent"):
        toy.load("toy.other")


def test_a_lazy_module_is_left_asleep_and_patched_when_it_wakes(toy):
    engine = toy.apply(WRAP)
    spec = importlib.util.find_spec("toy.core")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    core = sys.modules["toy.core"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
    assert engine.report()["p"].status == "pending"
    assert core.f() == "a(f)"


def test_a_module_that_renames_itself_is_patched_in_time(toy):
    toy.write("toy.core", f"__name__ = 'public'\n{F}")
    toy.apply(WRAP)
    assert toy.load("toy.core").f() == "a(f)"


def test_a_file_run_under_another_name_fails_the_patch_until_it_is_imported(toy):
    engine = toy.apply(WRAP)
    copy = from_file(toy, "toy.copy")
    assert "p failed: the file of toy.core has run as toy.copy" in str(engine.report()["p"])
    assert (toy.load("toy.core").f(), copy.f()) == ("a(f)", "f")
    assert "has run as toy.copy" in engine.report()["p"].warnings[0]


APPLY = """
from patchkit import *
wrap = Patch(id="p", target="toy.core:f", change=Wrap(lambda f: "new"), required=True, why="x")
engine = Engine(PatchSet(name="s", host="toy", patches=[wrap]), "1")
"""


def test_a_required_patch_on_the_main_module_stops_it(toy):
    toy.write("toy.core", f"{F}{APPLY}try: engine.apply()\nexcept Exception as error: print(error)")
    result = toy.run("import runpy\nrunpy.run_module('toy.core', None, '__main__', True)")
    assert "p failed: the file of toy.core has run as __main__" in result.stdout


def test_a_required_patch_that_never_got_an_occasion_is_told_of_at_exit(toy):
    stub = "import sys\ncore = sys.modules['toy.core'] = type(sys)('toy.core')\ncore.f = lambda: 1"
    assert "was applied late" in toy.run(f"{APPLY}engine.apply()\n{stub}").stderr
