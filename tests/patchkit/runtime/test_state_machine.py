"""Whatever is applied, imported, reloaded and reverted, every namespace returns to what it was."""

import importlib
import sys

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from patchkit import Add, AliasModule, Ref, Replace, RequiredPatchError, Wrap
from support.toy_host import patch

# Each module keeps what it defines under a name that no patch can rebind.
SOURCES = {
    "toy.core": """
        def f(): return "f"
        class Base:
            def m(self): return "m"
            @staticmethod
            def s(): return "s"
        class Heir(Base): ...
        TABLE = {"k": lambda: "k"}
        PRISTINE = [dict(globals()), dict(vars(Base)), dict(vars(Heir)), dict(TABLE)]
        """,
    "toy.user": "from toy.core import f, f as renamed, Base",
    "toy.side": "def f(): return 'f'\nPRISTINE = [{'f': f}]",
    "plug.code": """
        import toy.core
        globals().update({f"new{n}": (lambda *args: "new") for n in range(50)})
        class Other(toy.core.PRISTINE[0]["Base"]): ...
        """,
    "plug.broken": "raise RuntimeError('broken')",
}
USES = {
    "toy.core:f": lambda m: m.f(),
    "toy.core:Base.m": lambda m: m.Base().m(),
    "toy.core:Base.s": lambda m: m.Base.s(),
    "toy.core:Heir.m": lambda m: m.Heir().m(),
    'toy.core:TABLE["k"]': lambda m: m.TABLE["k"](),
    "toy.user:renamed": lambda m: m.renamed(),
    "toy.side:f": lambda m: m.f(),
    "toy.side:added": lambda m: m.added(),
}
CHANGES = st.one_of(
    st.tuples(st.sampled_from(list(USES)), st.just("wrap")),
    st.tuples(st.sampled_from(list(USES)), st.just("replace")),
    st.sampled_from(
        [
            ("toy.side:added", "add"),
            ('toy.core:TABLE["new"]', Add(1)),
            ("toy.core:Base", Replace(Ref("plug.code:Other"))),
            ("toy.old.core", AliasModule("toy.core")),
            ("toy.core:f", Replace(Ref("plug.broken:f"))),
            ("toy.core:Heir", "wrap"),
        ]
    ),
)
FIELDS = st.fixed_dictionaries(
    {
        "aliases": st.sampled_from([True, True, False]),
        "group": st.sampled_from([None, None, "g"]),
        "required": st.sampled_from([False] * 9 + [True]),
    }
)


def marking(id):
    return lambda original, *args: f"<{id}>{original(*args)}"


def public(namespace):
    return {k: v for k, v in namespace.items() if not k.startswith("__") and k != "PRISTINE"}


class Machine(RuleBasedStateMachine):
    def __init__(self, toy):
        super().__init__()
        self.toy, self.engines, self.count = toy, [], 0

    @rule(declared=st.lists(st.tuples(CHANGES, FIELDS), min_size=1, max_size=4))
    def apply_a_new_set(self, declared):
        patches = []
        for (target, change), fields in declared:
            self.count += 1
            id = f"p{self.count}"
            new = Ref(f"plug.code:new{self.count}")
            made = {"wrap": Wrap(marking(id)), "replace": Replace(new), "add": Add(new)}
            change = made.get(change, change)
            patches.append(patch(id, target, change, **fields))
        self.engines.append(self.toy.engine(*patches))
        self.attempt(self.engines[-1].apply)

    @rule(choice=st.integers(0, 9), action=st.sampled_from(["apply", "revert"]))
    def apply_again_or_revert(self, choice, action):
        if self.engines:
            self.attempt(getattr(self.engines[choice % len(self.engines)], action))

    @rule(name=st.sampled_from(["toy.core", "toy.user", "toy.side", "plug.code"]))
    def import_a_module(self, name):
        self.attempt(importlib.import_module, name)

    @rule()
    def reload_a_module(self):
        if "toy.side" in sys.modules:
            self.attempt(importlib.reload, sys.modules["toy.side"])

    def attempt(self, action, *args):
        try:
            action(*args)
        except RequiredPatchError as error:
            assert " failed: " in str(error)

    @invariant()
    def a_wrap_runs_once_if_it_is_applied_and_not_at_all_if_it_never_was(self):
        for engine in self.engines:
            for outcome in engine.report():
                declared = engine.patch_set[outcome.id]
                module = sys.modules.get(declared.targets[0].module)
                assert bool(outcome.reason) == (outcome.status != "applied")
                if module and isinstance(declared.change, Wrap) and declared.target in USES:
                    is_there = hasattr(module, declared.targets[0].path[0])
                    result = USES[declared.target](module) if is_there else ""
                    runs = result.count(f"<{outcome.id}>")
                    assert runs == (outcome.status == "applied"), (outcome, result)

    @invariant()
    def no_group_is_partly_in_effect(self):
        for engine in self.engines:
            found = {o.status for o in engine.report() if engine.patch_set[o.id].group}
            assert not {"applied", "failed"} <= found

    def teardown(self):
        try:
            for engine in self.engines:
                engine.revert()
            self.check_pristine()
        finally:
            for name in [name for name in sys.modules if name.startswith(("toy", "plug."))]:
                del sys.modules[name]

    def check_pristine(self):
        core, side, user, code = map(
            sys.modules.get, ["toy.core", "toy.side", "toy.user", "plug.code"]
        )
        if core:
            now = [vars(core), vars(core.Base), vars(core.Heir), core.TABLE]
            assert list(map(public, now)) == list(map(public, core.PRISTINE))
        if side:
            assert public(vars(side)) == public(side.PRISTINE[0])
        if user:
            # A required patch may have aborted the execution of toy.core that these came from.
            assert all(f is f.__globals__["PRISTINE"][0]["f"] for f in (user.f, user.renamed))
            assert user.Base.__module__ == "toy.core"
        if code:
            assert {getattr(code, f"new{n}")() for n in range(50)} == {"new"}
            assert code.Other.__name__ == "Other"
        assert not [name for name in sys.modules if name.startswith("toy.old")]


@pytest.mark.parametrize("examples", [100, pytest.param(1000, marks=pytest.mark.nightly)])
def test_every_namespace_returns_to_what_it_was(toy, monkeypatch, examples):
    monkeypatch.setenv("PATCHKIT_LOG_LEVEL", "critical")
    monkeypatch.setenv("PATCHKIT_STATUS", "off")
    for name, source in SOURCES.items():
        toy.write(name, source)
    run_state_machine_as_test(
        seed(2026)(lambda: Machine(toy)),
        settings=settings(
            max_examples=examples,
            stateful_step_count=12,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
