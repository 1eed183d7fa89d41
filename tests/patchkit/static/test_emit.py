"""``audit --emit``. The oracle is the hand-made plugin: its declarations must do what it does."""

import os
import subprocess
import sys
import textwrap

import pytest

from support.toy_releases import write_files

HOST = """
    import math
    FLAG = False
    TABLE = {"kept": 1}
    def first(): return "host"
    def second(): return "host"
    def scale(values, factor):
        total = 0
        for value in values:
            if value < 0:
                raise ValueError(value)
            total += value * factor
        limit = math.floor(total)
        return min(limit, 100), len(values)
"""
VALUES = "def ours(): return 'ours'\ndef other(): return 'other'\ndef chip(): return False"
HEAD = "import toy\nfrom toy import mod\nfrom plug.values import chip, other, ours\n"
SEEN = "print(mod.first(), mod.second(), mod.FLAG, mod.TABLE, mod.scale([90, 30], 1))"
BY_HAND = f"import plug.main\nfrom toy import mod\n{SEEN}"
DECLARED = f"""
import patchkit, starter, toy
from toy import mod
report = patchkit.Engine(starter.PATCHES, toy.__version__).apply()
assert all(outcome.status in ("applied", "skipped") for outcome in report), list(map(str, report))
{SEEN}
"""


@pytest.fixture
def emit(gate):
    """The text, once it has passed ``check`` and been seen to do the same on both releases."""
    releases = [gate.release(v, mod=HOST, init=f"__version__ = {v!r}") for v in ("1.0", "2.0")]

    def output(code, release):
        path = os.pathsep.join(map(str, [release, gate.toy.root]))
        environment = {**os.environ, "PYTHONPATH": path, "PATCHKIT_STATUS": "off"}
        return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)

    def emit(main, values="", **others):
        modules = {"__init__": "", "main": main, **others}
        files = {f"plug/{n}.py": HEAD * bool(t) + textwrap.dedent(t) for n, t in modules.items()}
        files["plug/values.py"] = f"{VALUES}\n{textwrap.dedent(values)}"
        root = write_files(gate.toy.root, files)
        against = ["--against", *releases]
        run = gate.run(
            "audit", root / "plug", "--host", "toy", *against, "--emit", root / "starter.py"
        )
        assert run.status in (0, 1), run.err
        gate.toy.load("starter")
        assert gate.run("check", "--set", "starter:PATCHES", *against).status == 0
        for release in releases:
            assert output(DECLARED, release) == output(BY_HAND, release)
        return (root / "starter.py").read_text()

    return emit


def test_a_version_test_becomes_a_range(emit):
    text = emit("""
        if toy.__version__ >= "2.0":
            mod.first = ours
        else:
            mod.first = other
        mod.TABLE["new"] = 2
    """)
    assert 'versions=">=2.0"' in text and 'versions="<2.0"' in text


def test_another_condition_leaves_the_patch_off_with_a_note(emit):
    text = emit(
        "if chip():\n    import plug.small\nif chip():\n    mod.second = ours\nmod.FLAG = True",
        small="mod.first = ours",
    )
    assert text.count("guard=off(") == 2 and "`chip()` is true" in text


def test_a_swap_stays_temporary_and_its_restoring_line_is_no_patch(emit):
    text = emit("""
        def load():
            saved = mod.first
            mod.first = ours
            try:
                return mod.first()
            finally:
                mod.first = saved
        load()
    """)
    assert text.count("Patch(") == 1 and "during" in text and "restores the original" in text


def test_of_two_patches_of_one_target_the_later_is_declared(emit):
    text = emit("import plug.early\nmod.first = other", early="mod.first = ours")
    assert text.count("Patch(") == 1 and "overwrites" in text


def test_a_near_copy_becomes_edits(emit):
    copy = textwrap.dedent(HOST)[textwrap.dedent(HOST).index("def scale") :]
    copy = copy.replace("100", "CEILING").replace("value * factor", "value * factor * 2")
    text = emit(
        "from plug.values import scale\nmod.scale = scale", f"import math\nCEILING = 500\n{copy}"
    )
    assert text.count("change=Edit(") == 2 and "Replace" not in text
    assert 'Ref("plug.values:CEILING")' in text
