import sys
from types import ModuleType

import pytest

from patchkit import Add, Replace
from support.toy_host import patch

HOST = """
    TABLE = {"nccl": 1}
    def f(): ...
    class Scheduler:
        def __init__(self):
            self.running = []
        def update(self): ...
"""
NEW = "def new(): ..."


@pytest.mark.parametrize(
    "symbol",
    [
        "toy.mod",
        "toy.mod:Scheduler.update",
        "toy.mod:Scheduler.running",
        'toy.mod:TABLE["nccl"]',
        ("toy.old:f", "toy.mod:f"),
        "not_installed:anything",
    ],
)
def test_a_symbol_that_is_there_or_cannot_be_judged_passes(refusal, symbol):
    assert not refusal(HOST, NEW, "f", uses=[symbol])


@pytest.mark.parametrize(
    ("symbol", "hint"),
    [
        ("toy.mod:Scheduler.updat", "the nearest name is 'update'"),
        ('toy.mod:TABLE["ncl"]', "the nearest name is 'nccl'"),
        ("toy.old:Scheduler", "there is a toy.mod:Scheduler"),
    ],
)
def test_a_missing_one_refuses_the_patch(refusal, symbol, hint):
    assert f"uses {symbol}, which toy 1.0 lacks; {hint}" in refusal(HOST, NEW, "f", uses=[symbol])


def test_another_patch_may_add_it(refusal):
    adds = patch("adds", "toy.mod:extra", Add(1))
    assert not refusal(HOST, NEW, "f", uses=["toy.mod:extra"], others=[adds])


@pytest.mark.parametrize(("name", "refused"), [("g", False), ("sqrt", False), ("h", True)])
def test_a_used_module_is_read_and_not_imported(refusal, toy, name, refused):
    toy.write("toy.device", "from math import sqrt\ndef g(): ...\nopen('/no/such/device')")
    assert bool(refusal(HOST, NEW, "f", uses=[f"toy.device:{name}"])) == refused
    assert "toy.device" not in sys.modules


def test_a_half_imported_module_is_judged_by_its_source(toy):
    toy.write("toy.mod", HOST)
    toy.write("toy.outer", "import toy.mod\ndef later(): ...")
    engine = toy.apply(patch("p", "toy.mod:f", Replace(lambda: 1), uses=["toy.outer:later"]))
    toy.load("toy.outer")
    assert engine.report()["p"].status == "applied"


def test_a_moved_target_names_its_namesake(refusal, toy):
    toy.write("toy.math_utils", "def cdiv(a, b): ...")
    assert "there is a toy.math_utils:cdiv" in refusal(HOST, NEW, "cdiv")
    assert "toy.math_utils" not in sys.modules


@pytest.mark.parametrize(
    ("target", "nearest"),
    [("Scheduler.updte", "update"), ("Schedular.update", "Scheduler"), ('TABLE["NCCL"]', "nccl")],
)
def test_a_misspelt_target_names_the_nearest(refusal, target, nearest):
    assert repr(nearest) in refusal(HOST, NEW, target)


@pytest.mark.parametrize("used", ["toy.made:anything", "toy.unparsable:f"])
def test_a_used_module_without_readable_source_is_not_held_against_a_patch(toy, used):
    toy.write("toy.unparsable", "def f(:")
    toy.load("toy.mod", HOST)
    made = sys.modules["toy.made"] = ModuleType("toy.made")
    made.__getattr__ = lambda name: 1
    engine = toy.apply(patch("p", "toy.mod:f", Replace(lambda: 1), uses=[used]))
    assert engine.report()["p"].status == "applied"
