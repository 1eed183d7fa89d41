"""``audit --emit``. The oracle is the hand-made plugin: what is switched on must do the same."""

import os
import subprocess
import sys
import textwrap

import pytest

from support.toy_releases import write_files

HOST = """
    FLAG = False
    TABLE = {"kept": 1}
    class C:
        @staticmethod
        def still(): return "host"
    def first(): return "host"
    def second(): return "host"
    def scale(values, factor):
        total = 0
        for value in values:
            if value < 0:
                raise ValueError(value)
            total += value * factor
        return min(total, 100), len(values)
"""
VALUES = "def ours(*_): return 'ours'\ndef other(): return 'other'\ndef chip(): return False"
HEAD = "from toy import mod\nfrom plug.values import chip, other, ours\n"
SEEN = "print(mod.first(), mod.second(), mod.FLAG, mod.TABLE, getattr(mod.C(), 'new', str)())"
BY_HAND = f"import plug\nfrom toy import mod\n{SEEN}"
DECLARED = f"""
import patchkit, starter
from toy import mod
report = patchkit.Engine(starter.PATCHES, "1.0").apply()
assert all(outcome.status == "applied" for outcome in report), list(map(str, report))
{SEEN}
"""


@pytest.fixture
def release(gate):
    return gate.release("1.0", mod=HOST)


@pytest.fixture
def emit(gate, release):
    """The text and the summary, once the text has passed ``check``."""

    def emit(main, values="", init="import plug.main", **others):
        modules = {"main": main, **others}
        files = {f"plug/{name}.py": HEAD + textwrap.dedent(text) for name, text in modules.items()}
        files |= {"plug/__init__.py": init, "plug/values.py": f"{VALUES}\n{values}"}
        root = write_files(gate.toy.root, files)
        options = "--host", "toy", "--against", release, "--emit", root / "starter.py"
        run = gate.run("audit", root / "plug", *options)
        assert run.status in (0, 1), run.err
        gate.toy.load("starter")
        assert gate.run("check", "--set", "starter:PATCHES", "--against", release).status == 0
        return (root / "starter.py").read_text(), run.err.strip().rpartition(": ")[2]

    return emit


def test_what_is_switched_on_does_what_the_hand_made_patches_did(emit, gate, release):
    def output(code):
        path = os.pathsep.join(map(str, [release, gate.toy.root]))
        environment = {**os.environ, "PYTHONPATH": path, "PATCHKIT_STATUS": "off"}
        return subprocess.check_output(
            [sys.executable, "-B", "-c", code], env=environment, text=True
        )

    _, summary = emit("""
        mod.first = ours
        setattr(mod, "second", other)
        mod.FLAG = True
        mod.TABLE["new"] = 2
        mod.C.new = ours
    """)
    assert summary == "5 on, 0 switched off, 0 left as comments"
    by_hand = output(BY_HAND)
    write_files(gate.toy.root, {"plug/main.py": ""})
    assert output(DECLARED) == by_hand == "ours other True {'kept': 1, 'new': 2} ours\n"


@pytest.mark.parametrize(
    ("main", "others"),
    [
        ("if chip():\n    mod.first = ours", {}),
        ("def load():\n    mod.first = ours\nload()", {}),
        ("for _ in ():\n    mod.first = ours", {}),
        ("try:\n    mod.first = ours\nexcept Exception: ...", {}),
        ("", {"forgotten": "mod.first = ours"}),
        ("if chip():\n    import plug.small", {"small": "mod.first = ours"}),
        ("mod.first = other\nmod.first = ours", {}),
        ("mod.first = ours", {"fallback": "from toy.mod import first"}),
        ("mod.first = mod.second", {}),
        ("mod.first = lambda: 1", {}),
        ("def f(): ...\nmod.first = f\ndef f(): return 1", {}),
        ("mod.FLAG += 1", {}),
        ("mod.TABLE.setdefault('kept', 2)", {}),
        ("MINE = {}\nmod.TABLE = MINE\nmod.TABLE['kept'] = 2", {}),
        ("mod.C.still = ours", {}),
        ("mod.scale = other", {}),
    ],
)
def test_all_else_is_off_with_its_source_quoted(emit, main, others):
    text, summary = emit(main, **others)
    lines = [line.strip() for source in (main, *others.values()) for line in source.splitlines()]
    assert summary.startswith("0 on, ")
    assert all(f"# > {line}" in text for line in lines if line.startswith("mod."))


def test_an_entry_point_counts_as_an_import(emit, gate):
    write_files(
        gate.toy.root, {"pyproject.toml": '[project.entry-points.toy]\np = "plug:register"'}
    )
    assert emit("mod.first = ours", init="def register():\n    import plug.main")[1].startswith(
        "1 on"
    )


def test_a_near_copys_edits_are_offered_as_a_comment(emit):
    copy = textwrap.dedent(HOST)[textwrap.dedent(HOST).index("def scale") :]
    copy = copy.replace("value * factor", "value * factor * 2")
    text, _ = emit("from plug.values import scale\nmod.scale = scale", copy)
    assert "#   Edit('total += value * factor', 'total += value * factor * 2')" in text
    assert 'change=Replace(Ref("plug.values:scale"))' in text


def test_emit_overwrites_nothing(gate, release):
    plugin = write_files(gate.folder, {"plug.py": "import toy"}) / "plug.py"
    run = gate.run("audit", plugin, "--host", "toy", "--against", release, "--emit", plugin)
    assert run.status == 2 and "File exists" in run.err
