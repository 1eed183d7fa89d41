"""``audit --fix``. The oracle is Python: the fixed plugin must run on every release."""

import codecs
import os
import subprocess
import sys

import pytest

from support.toy_releases import write_files

MOVED = "def moved(a):\n    b = a + 1\n    return b\n"
BASE = """
class Base:
    def step(self, n{}): return n{}
    def run(self): return self.step(1{})
"""
OLD = dict(
    mod=MOVED
    + "def named(a): return a * 2\ndef changed(a): return 1\nKEPT = 5\n"
    + "from toy.home import exported"
    + BASE.format("", "", ""),
    home="def exported(): return 7\ndef namesake(): return 0",
)
NEW = dict(
    mod="def renamed(a): return a * 2\ndef altered(a): return 2\nKEPT = 5"
    + BASE.format(", scale=1", " * scale", ", scale=3"),
    home=OLD["home"],
    elsewhere=MOVED,
)
PLUGIN = """\
# Its licence, caf\xe9.
from toy.mod import (
    Base,  # the base
    KEPT,
    exported,
    moved,
)


class Mine(Base):
    def step(self, n):  # counts
        from toy.mod import named as twice  # late

        return twice(super().step(n))


print(moved(1), KEPT, exported(), Mine().run())
"""


@pytest.fixture
def releases(gate):
    return gate.release("1.0", **OLD), gate.release("2.0", **NEW)


@pytest.fixture
def fix(gate, releases):
    def fix(content, *options):
        plugin = write_files(gate.folder, {"plug.py": content}) / "plug.py"
        sources = "--since", releases[0], "--against", releases[1]
        return gate.run("audit", plugin, "--host", "toy", *sources, "--fix", *options), plugin

    return fix


def output(plugin, release):
    environment = os.environ | {"PYTHONPATH": str(release)}
    return subprocess.check_output([sys.executable, "-B", plugin], env=environment, text=True)


@pytest.mark.parametrize(
    "content",
    [
        PLUGIN.encode(),
        codecs.BOM_UTF8 + PLUGIN.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{PLUGIN}".encode("latin-1"),
        PLUGIN.replace("    ", "\t").rstrip().encode(),
    ],
    ids=["plain", "windows", "latin-1", "tabs"],
)
def test_a_move_a_rename_and_a_new_parameter(fix, releases, content):
    run, plugin = fix(content)
    assert run.status == 0 and "fixed 4 sites in 1 files" in run.err, run
    assert [output(plugin, release) for release in releases] == ["2 5 7 2\n", "2 5 7 6\n"]
    fixed = plugin.read_bytes()
    assert fixed.splitlines()[0] == content.splitlines()[0]
    assert all(comment in fixed for comment in (b"# the base", b"# counts", b"# late"))
    assert b"\r" not in content or fixed.count(b"\r\n") == fixed.count(b"\n")
    assert fix(fixed)[1].read_bytes() == fixed


@pytest.mark.parametrize(
    "source",
    [
        "from toy.mod import changed",
        "from toy.mod import moved; moved(1)",
        "from toy.mod import Base\nclass Mine(Base):\n    def step(self, n): return n",
    ],
)
def test_what_is_not_certain_stays_broken(fix, source):
    run, plugin = fix(source)
    assert (run.status, plugin.read_text()) == (1, source)


def test_a_diff_changes_nothing_and_applies(fix, gate, monkeypatch):
    monkeypatch.chdir(gate.folder)
    expected = fix(PLUGIN.encode())[1].read_bytes()
    run, plugin = fix(PLUGIN.encode(), "--diff")
    assert (run.status, plugin.read_bytes()) == (0, PLUGIN.encode())
    subprocess.run(["git", "apply"], input=run.out.encode(), check=True)
    assert plugin.read_bytes() == expected


def test_it_needs_the_release_to_keep_running_on(gate, releases):
    run = gate.run("audit", releases[0], "--host", "toy", "--against", releases[1], "--fix")
    assert run.status == 2 and "--fix needs --since" in run.err
