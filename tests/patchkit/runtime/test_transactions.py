"""Order, groups, conflicts, and other people's patches."""

import functools
import sys

import pytest
import wrapt

from patchkit import Add, Ref, Replace, Wrap
from support.toy_host import patch, tag

CORE = """
def f(): return "f"
def g(): return "g"
class Thing:
    def method(self): return "method"
    @classmethod
    def bound(cls): return "bound"
"""


@pytest.fixture
def core(toy):
    return toy.load("toy.core", CORE)


def statuses(engine):
    return {outcome.id: outcome.status for outcome in engine.report()}


def test_replacements_lie_beneath_wraps_and_the_later_wrap_is_outer(toy, core):
    engine = toy.apply(
        patch("c", "toy.core:f", Wrap(tag("c")), after="b"),
        patch("a", "toy.core:f", Wrap(tag("a")), phase="worker"),
        patch("b", "toy.core:f", Wrap(tag("b"))),
        patch("new", "toy.core:f", Replace(lambda: "new"), phase="worker"),
    )
    assert core.f() == "c(b(f))"
    engine.apply("worker")
    assert core.f() == "c(b(a(new)))"


def test_a_class_is_replaced_before_its_methods_are_patched(toy, core):
    class New:
        def method(self):
            return "new"

    old = core.Thing
    toy.apply(
        patch("method", "toy.core:Thing.method", Wrap(tag("a"))),
        patch("class", "toy.core:Thing", Replace(New)),
    )
    assert (core.Thing().method(), old().method()) == ("a(new)", "method")


def test_a_method_patch_is_displaced_when_its_class_is_swapped_for_a_stranger(toy, core):
    engine = toy.apply(patch("p", "toy.core:Thing.method", Wrap(tag("a"))))
    core.Thing = type("Heir", (core.Thing,), {})
    assert statuses(engine) == {"p": "applied"}
    core.Thing = type("ProtocolMismatchError", (), {"method": lambda self: "other"})
    assert statuses(engine) == {"p": "displaced"}


def test_of_two_replacements_the_first_stands_even_across_sets(toy, core):
    first = toy.apply(
        patch("one", "toy.core:f", Replace(lambda: "one")),
        patch("two", "toy.core:f", Replace(lambda: "two")),
    )
    second = toy.apply(patch("three", "toy.core:f", Replace(lambda: "three")), name="other")
    assert core.f() == "one"
    for outcome in (first.report()["two"], second.report()["three"]):
        assert outcome.status == "failed" and "one (set demo)" in outcome.reason


def test_two_sets_can_be_reverted_in_the_order_they_were_applied(toy, core):
    original = core.f
    first = toy.apply(patch("a", "toy.core:f", Wrap(tag("a"))))
    second = toy.apply(patch("b", "toy.core:f", Wrap(tag("b"))), name="other")
    first.revert()
    assert core.f() == "b(f)" and statuses(second) == {"b": "applied"}
    second.revert()
    assert core.f is original


class TestGroup:
    def test_a_failure_rolls_the_others_back(self, toy, core):
        user = toy.load("toy.user", "from toy.core import f")
        before = dict(vars(core))
        engine = toy.apply(
            patch("a", "toy.core:f", Wrap(tag("a")), group="pair"),
            patch("new", "toy.core:EXTRA", Add(1), group="pair"),
            patch("bad", "toy.core:Thing", Wrap(tag("a")), group="pair"),
        )
        assert vars(core) == before and user.f is core.f
        assert set(statuses(engine).values()) == {"failed"}
        assert engine.report()["a"].reason == "is in the group pair with bad, which failed"

    def test_it_stays_lazy_and_then_imports_its_other_modules(self, toy):
        toy.write("toy.core", CORE)
        toy.write("toy.other", "from toy.core import g\ndef h(): return 'h'")
        engine = toy.apply(
            patch("h", "toy.other:h", Wrap(tag("a")), group="pair"),
            patch("f", "toy.core:f", Wrap(tag("a")), group="pair"),
        )
        assert set(statuses(engine).values()) == {"pending"} and "toy" not in sys.modules
        assert toy.load("toy.core").f() == "a(f)"
        assert sys.modules["toy.other"].h() == "a(h)"

    def test_it_waits_for_a_member_whose_module_imports_another(self, toy):
        toy.write("toy.core", CORE)
        engine = toy.engine(
            patch("f", "toy.core:f", Wrap(tag("a")), group="pair"),
            patch("h", "toy.other:h", Wrap(tag("a")), group="pair"),
        )
        toy.write("toy.other", "from toy.core import f\nearly = f()\ndef h(): return 'h'")
        engine.apply()
        other = toy.load("toy.other")
        assert (other.early, other.f(), other.h()) == ("f", "a(f)", "a(h)")

    def test_disabling_one_member_keeps_the_rest_out(self, toy, core, monkeypatch):
        monkeypatch.setenv("PATCHKIT_DISABLE", "b")
        engine = toy.apply(
            patch("a", "toy.core:f", Wrap(tag("a")), group="pair"),
            patch("b", "toy.core:g", Wrap(tag("b")), group="pair"),
        )
        assert statuses(engine) == {"a": "skipped", "b": "disabled"} and core.f() == "f"

    def test_members_may_build_on_each_other(self, toy, core):
        toy.apply(
            patch("add", "toy.core:h", Add(lambda: "h"), group="pair"),
            patch("wrap", "toy.core:h", Wrap(tag("a")), group="pair", requires="add"),
            patch("obsolete", "toy.core:f", Add(lambda: "ours"), group="pair"),
        )
        assert (core.h(), core.f()) == ("a(h)", "f")

    def test_an_interrupt_leaves_no_half(self, toy, core):
        toy.write("plug.code", "raise KeyboardInterrupt")
        with pytest.raises(KeyboardInterrupt):
            toy.apply(
                patch("a", "toy.core:f", Wrap(tag("a")), group="pair"),
                patch("b", "toy.core:g", Replace(Ref("plug.code:g")), group="pair"),
            )
        assert core.f() == "f"


def foreign_wrapper(original):
    @functools.wraps(original)
    def wrapper():
        return f"foreign({original()})"

    return wrapper


class TestOtherPeoplesPatches:
    def test_overwriting_displaces_and_revert_leaves_their_value(self, toy, core, capsys):
        engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
        core.f = theirs = lambda: "theirs"
        assert engine.report()["p"].status == engine.apply()["p"].status == "displaced"
        assert capsys.readouterr().err.count("has since been overwritten") == 1
        engine.revert()
        assert core.f is theirs

    def test_a_wrapper_on_top_keeps_ours_in_effect_until_revert(self, toy, core):
        engine = toy.apply(patch("p", "toy.core:f", Wrap(tag("a"))))
        core.f = foreign_wrapper(core.f)
        assert statuses(engine) == {"p": "applied"} and core.f() == "foreign(a(f))"
        engine.revert()
        assert core.f() == "foreign(f)"

    def test_a_replacement_under_their_wrapper_still_stands(self, toy, core):
        toy.apply(patch("one", "toy.core:f", Replace(lambda: "one")))
        core.f = foreign_wrapper(core.f)
        second = toy.apply(patch("two", "toy.core:f", Replace(lambda: "two")))
        assert statuses(second) == {"two": "failed"} and core.f() == "foreign(one)"

    @pytest.mark.parametrize("name", ["method", "bound"])
    def test_a_wrap_goes_over_their_proxy_and_keeps_its_binding(self, toy, core, name):
        def theirs(wrapped, instance, args, kwargs):
            return f"{instance is not None}({wrapped(*args, **kwargs)})"

        wrapt.wrap_function_wrapper(core, f"Thing.{name}", theirs)
        proxy = vars(core.Thing)[name]
        engine = toy.apply(patch("p", f"toy.core:Thing.{name}", Wrap(tag("a"))))
        assert getattr(core.Thing(), name)() == f"a(True({name}))"
        engine.revert()
        assert vars(core.Thing)[name] is proxy

    def test_a_replacement_that_discards_their_wrapper_says_so(self, toy, core):
        core.f = foreign_wrapper(core.f)
        outcome = toy.apply(patch("p", "toy.core:f", Replace(lambda: "new"))).report()["p"]
        assert __name__ in outcome.warnings[0] and "no longer runs" in outcome.warnings[0]

    def test_the_hosts_own_decorator_is_no_stranger(self, toy):
        toy.write(
            "lib.tools", "import functools\ndef deco(f): return functools.wraps(f)(lambda: 1)"
        )
        toy.load("toy.core", "from lib.tools import deco\n@deco\ndef f(): ...")
        assert not toy.apply(patch("p", "toy.core:f", Replace(lambda: 2))).report()["p"].warnings
