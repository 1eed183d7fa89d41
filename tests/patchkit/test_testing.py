import subprocess
import sys

import pytest

from patchkit import PatchSet, Replace, Wrap
from patchkit.testing import applied, no_leaks
from support.toy_host import patch, tag

WRAP = patch("p", "toy.core:f", Wrap(tag("a")), phase="worker")


@pytest.fixture(autouse=True)
def _host(toy):
    toy.write("toy.core", "def f(): return 'f'\ndef g(): return 'g'")


def test_a_patch_lasts_for_the_block_even_if_the_block_raises():
    with pytest.raises(ZeroDivisionError), applied(WRAP):
        assert sys.modules["toy.core"].f() == "a(f)"
        raise ZeroDivisionError
    assert sys.modules["toy.core"].f() == "f"


def test_a_named_patch_of_a_set_brings_what_it_requires_and_no_more():
    needy = patch("needy", "toy.core:f", Wrap(tag("b")), requires="p", after="other")
    other = patch("other", "toy.core:g", Wrap(tag("c")))
    with applied(PatchSet(name="s", host="toy", patches=[WRAP, needy, other]), "needy"):
        assert (sys.modules["toy.core"].f(), sys.modules["toy.core"].g()) == ("b(a(f))", "g")


@pytest.mark.parametrize(
    ("fields", "reason"), [({"versions": ">=2"}, "p skipped: wants toy>=2"), ({}, "p failed")]
)
def test_a_patch_that_does_not_land_fails_the_test(fields, reason):
    broken = patch("p", "toy.core:absent", Replace(1), **fields)
    with pytest.raises(AssertionError, match=reason), applied(broken, host_version="1.0"):
        pytest.fail("the block must not run")


def test_a_pending_patch_is_a_leak_and_earlier_patches_are_not(toy):
    toy.apply(patch("earlier", "toy.core:g", Wrap(tag("a"))))
    with pytest.raises(AssertionError, match=r"leaked patches: p$"), no_leaks():
        toy.engine(WRAP).apply("worker")
    assert (toy.load("toy.core").f(), toy.load("toy.core").g()) == ("f", "a(g)")


def test_the_pytest_plugin_blames_the_leaking_test_and_protects_the_next(toy):
    toy.write(
        "test_inner",
        """
        import toy.core
        from patchkit import *

        def test_leaks():
            leak = Patch(id="leak", target="toy.core:f", change=Replace(lambda: 0), why="x")
            Engine(PatchSet(name="s", host="toy", patches=[leak])).apply()

        def test_is_unaffected():
            assert toy.core.f() == "f"
        """,
    )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "patchkit.testing", "-p", "no:cacheprovider"],
        cwd=toy.root,
        env=toy.environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        capture_output=True,
        text=True,
    )
    assert "ERROR test_inner.py::test_leaks" in result.stdout
    assert "leaked patches: leak" in result.stdout and "2 passed, 1 error" in result.stdout
