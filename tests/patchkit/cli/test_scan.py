"""``patchkit scan``, and ``audit`` held against it."""

import json

import pytest

from patchkit._cli import main

HOST = """
    REGISTRY, TABLE, ORDER = {}, {"kept": 1, "dropped": 2}, ["a"]
    LIMIT = GONE = 1
    class Runner:
        OPTIONS = {}
        def step(self): ...
        def stop(self): ...
    class Settings: ...
    settings = Settings()
    def first(): ...
    def second(): ...
    def third(): ...
    def register(name):
        global LAST
        REGISTRY[name] = LAST = name
"""
SPELLED = """\
import sys
from unittest import mock
from toy import core
from plug.helpers import Overlay, swap
core.first = len
core.register("the host does this to itself")
setattr(core.Runner, "extra", 1)
core.TABLE["kept"] = 3
mock.patch("toy.core.LIMIT", 5).start()
sys.modules["toy.shim"] = sys
@swap("toy.core")
def second(): ...
class Fast(Overlay[core.Runner]):
    def step(self): ...
Fast.install()
"""
HELPERS = """
    import importlib
    def swap(module):
        return lambda value: setattr(importlib.import_module(module), value.__name__, value)
    class Overlay:
        def __class_getitem__(cls, owner): return type("Bound", (cls,), {"owner": owner})
        @classmethod
        def install(cls):
            for name, value in vars(cls).items():
                if callable(value): setattr(cls.owner, name, value)
"""
HIDDEN = """\
from toy import core
def install():
    exec("del core.GONE")
    core.TABLE.pop("dropped")
    core.ORDER.append("b")
    core.third.__code__ = install.__code__
    core.settings.fast = True
    core.Runner.OPTIONS[int] = 1
    saved, core.Runner.stop = core.Runner.stop, None
    core.Runner.stop = saved
    import toy.late
    toy.late.f = None
"""


@pytest.fixture
def scan(toy, capsys):
    toy.write("toy.core", HOST)
    toy.write("toy.late", "import toy.core\ntoy.core.BY_THE_HOST = 1\ndef f(): ...")
    for name, source in dict(helpers=HELPERS, spelled=SPELLED, hidden=HIDDEN).items():
        toy.write(f"plug.{name}", source)

    def scan(*code):
        status = main(["scan", "--host", "toy", "--json", *code])
        output = capsys.readouterr()
        return status, json.loads(output.out)["changes"] if output.out else output.err

    return scan


def test_it_finds_changes_by_any_means_with_their_lines(scan):
    status, changes = scan("plug.hidden:install")
    assert status == 1 and all(change["patch"] is None for change in changes)
    assert [
        (c["line"], c["kind"], c["target"]) for c in changes if c["file"].endswith("hidden.py")
    ] == [
        (3, "remove", "toy.core:GONE"),
        (4, "remove", 'toy.core:TABLE["dropped"]'),
        (5, "edit", "toy.core:ORDER"),
        (6, "edit", "toy.core:third"),
        (7, "add", "toy.core:settings.fast"),
        (8, "add", "toy.core:Runner.OPTIONS[int]"),
        (12, "replace", "toy.late:f"),
    ]
    assert len(changes) == 7


def test_audit_sees_the_patches_that_running_makes(scan, toy, capsys):
    targets = {change["target"] for change in scan("plug.spelled")[1]}
    options = "--host", "toy", "--against", f"{toy.root}@1.0", "--json"
    main(["audit", str(toy.root / "plug/spelled.py"), *options])
    sites = json.loads(capsys.readouterr().out)["sites"]
    assert {site["target"] for site in sites if site["kind"] == "patch"} == targets
    assert len(targets) == 7


def test_declared_patches_are_named_and_pass(scan, toy):
    toy.write(
        "plug.declared",
        """
        from patchkit import *
        from toy.core import first
        PATCHES = PatchSet(name="demo", host="toy", patches=[
            Patch(id="now", target="toy.core:first", change=Wrap(lambda original: 1), why="x"),
            Patch(id="lazy", target="toy.late:g", change=Add(1), why="x"),
        ])
        Engine(PATCHES).apply()
        import toy.late
        """,
    )
    status, changes = scan("plug.declared")
    assert status == 0, changes
    assert [(c["patch"], c["kind"], c["target"], c["line"]) for c in changes] == [
        ("now", "replace", "toy.core:first", 5),
        ("lazy", "add", "toy.late:g", 6),
    ]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("plug.absent", "No module named"),
        ("plug/x.py", "MODULE:FUNCTION"),
        ("os:abort", "signal 6"),
    ],
)
def test_code_that_does_not_run_is_an_error(scan, code, cause):
    status, error = scan(code)
    assert status == 2 and cause in error
