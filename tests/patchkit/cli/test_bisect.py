import json
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from patchkit._cli import main
from patchkit._cli.bisection import ever_smaller_causes, with_needs

SET = ["--set", "declared:PATCHES"]


@pytest.fixture(autouse=True)
def _declared(toy, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(toy.root))
    toy.write("toy.core")
    toy.write(
        "declared",
        """
        from patchkit import *
        def make(id, **fields):
            return Patch(id=id, target=f"toy.core:{id}", change=Add(1), why="x", **fields)
        PATCHES = PatchSet(name="demo", host="toy", patches=[
            make("base"), make("vital", required=True, requires="base"),
            make("a"), make("b"), make("c", requires="b"),
            make("d", group="g"), make("e", group="g"), make("f"),
        ])
        """,
    )


def bisect(capsys, *command, options=()):
    code = main(["bisect", *SET, "--json", *options, "--", *command])
    output = capsys.readouterr()
    return code, json.loads(output.out)["culprits"], output.err


def failing_with(*ids):
    """A shell command that fails unless one of the ids is disabled."""
    patterns = "|".join(f"*,{id},*" for id in ids)
    return "sh", "-c", f'echo noise; case ",$PATCHKIT_DISABLE," in {patterns}) ;; *) exit 3;; esac'


@pytest.mark.slow
def test_a_pair_that_fails_only_together_is_found_in_a_real_engine(capsys):
    script = (
        "import declared, patchkit, toy.core as core\n"
        "patchkit.Engine(declared.PATCHES).apply()\n"
        "assert core.vital and not {'a', 'f'} <= set(vars(core))"
    )
    assert bisect(capsys, sys.executable, "-c", script)[:2] == (1, ["a", "f"])


@pytest.mark.parametrize(
    ("guilty", "culprits"), [("a", "a"), ("af", "af"), ("b", "b"), ("c", "bc"), ("d", "de")]
)
def test_culprits_come_with_their_prerequisites_and_groups(capsys, guilty, culprits):
    code, found, progress = bisect(capsys, *failing_with(*guilty))
    assert (code, found) == (1, list(culprits))
    assert "run 1: 6 of 6 patches on ... fails with status 3" in progress


def test_required_patches_and_their_prerequisites_stay_on(capsys):
    code, found, text = bisect(capsys, *failing_with("base", "vital"))
    assert (code, found) == (1, [])
    assert "fails with no patches on but the required ones" in text


def test_patches_that_the_command_cannot_run_without_can_be_kept(capsys):
    shell, option, script = failing_with("a")
    command = shell, option, f'case ",$PATCHKIT_DISABLE," in *,f,*) exit 4;; esac; {script}'
    _, found, text = bisect(capsys, *command)
    assert not found and "--keep" in text
    assert bisect(capsys, *command, options=["--keep", "F*, d"])[1] == ["a"]

    assert main(["bisect", *SET, "--keep", "vitl", "--", "true"]) == 2
    assert "'vitl' matches no patch (did you mean 'vital'?)" in capsys.readouterr().err


def test_what_the_user_disabled_stays_off_and_a_passing_command_is_told(capsys, monkeypatch):
    monkeypatch.setenv("PATCHKIT_DISABLE", "a")
    code, found, text = bisect(capsys, *failing_with("a"))
    assert (code, found) == (0, []) and "passes with all patches" in text


def test_a_hang_counts_as_a_failure(capsys):
    assert "times out" in bisect(capsys, "sleep", "60", options=["--timeout", "0.05"])[2]


def test_a_command_that_cannot_start_is_wrong_usage(capsys):
    assert main(["bisect", *SET, "--", "no-such-program"]) == 2
    assert "cannot run no-such-program" in capsys.readouterr().err


IDS = list("abcdefghij")


@seed(2026)
@settings(max_examples=100, deadline=None, database=None)
@given(
    causes=st.lists(st.sets(st.sampled_from(IDS), min_size=1, max_size=3), min_size=1, max_size=3),
    edges=st.lists(st.lists(st.sampled_from(IDS), min_size=2, max_size=2), max_size=4),
)
def test_the_result_is_the_smallest_of_several_causes(causes, edges):
    needs = {id: [min(edge) for edge in edges if max(edge) == id] for id in IDS}

    def fails(enabled):
        assert enabled == with_needs(enabled, needs)
        return any(cause <= enabled for cause in causes)

    *_, found = ever_smaller_causes(IDS, needs, fails)
    assert fails(found) and len(found) == min(len(with_needs(cause, needs)) for cause in causes)
