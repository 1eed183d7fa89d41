import pytest

from patchkit import Add, Replace, Wrap
from support.toy_host import patch

ROUTER = """
    import abc, dataclasses

    class Base(abc.ABC):
        inherited = 1
        annotated: int
        def prepare(self):
            def inner():
                self.from_closure = 1
            self.late, self._valid_groups = 1, 2
            self.__private = 3
            setattr(self, "by_setattr", 4)

    @dataclasses.dataclass
    class Router(Base):
        field: int
        def route(self, x):
            return self.set_elsewhere if hasattr(self, "probed") and self.probed else x
        @classmethod
        def build(cls):
            made = cls(1)
            made.by_factory = 1
        def configure(self, layer):
            layer.someone_elses = 1

    class Heir(Router):
        from_heir = 1
"""


def reading(expression):
    return f"def new(self, x):\n    return {expression}"


def test_a_missing_attribute_is_named_with_the_nearest(refusal):
    reason = refusal(ROUTER, reading("self._valid_grouping(x)"), "Router.route")
    assert "reads self._valid_grouping, which Router lacks in toy 1.0" in reason
    assert "the nearest name is '_valid_groups'" in reason


@pytest.mark.parametrize(
    "expression",
    ["self.probed", "self.someone_elses", "[self.gone for _ in x]", "lambda: self.gone"],
)
def test_what_nothing_sets_is_refused(refusal, expression):
    assert "which Router lacks" in refusal(ROUTER, reading(expression), "Router.route")


@pytest.mark.parametrize(
    "attribute",
    [
        *("inherited", "annotated", "field", "late", "from_closure", "by_setattr", "by_factory"),
        *("_Base__private", "set_elsewhere", "from_heir", "prepare", "__class__"),
    ],
)
def test_every_way_of_having_an_attribute_counts(refusal, attribute):
    assert not refusal(ROUTER, reading(f"self.{attribute}"), "Router.route")


@pytest.mark.parametrize(
    "plugin",
    [
        reading("hasattr(self, 'gone') and self.gone"),
        reading("self.gone if getattr(self, 'gone', None) else 0"),
        reading("x.gone"),
        reading("lambda self: self.gone"),
        "def new(self, x):\n  self.gone = 1\n  return self.gone",
        "def new(self, x):\n  try:\n    return self.gone\n  except AttributeError:\n    pass",
        f"def after_init(router):\n  router.gone = 1\n{reading('self.gone')}",
    ],
)
def test_a_replacement_may_guard_or_set_what_it_reads(refusal, plugin):
    assert not refusal(ROUTER, plugin, "Router.route")


def test_another_patch_may_add_the_attribute(refusal):
    adds = patch("adds", "toy.mod:Base.gone", Add(1))
    assert not refusal(ROUTER, reading("self.gone"), "Router.route", others=[adds])


@pytest.mark.parametrize(
    "method",
    [
        "def __getattr__(self, name): ...",
        "def __init__(self, **all): self.__dict__.update(all)",
        "def set(self, name): setattr(self, name, 1)",
    ],
)
def test_a_class_with_open_attributes_is_given_the_benefit(refusal, method):
    host = f"class C:\n  def route(self, x): ...\n  {method}"
    assert not refusal(host, reading("self.gone"), "C.route")


def test_a_hook_reads_from_its_second_parameter(refusal):
    hook = "def new(original, me, *args, **kwargs):\n  return original.x, me.gone"
    assert "the hook reads me.gone" in refusal(ROUTER, hook, "Router.route", Wrap)


def test_an_added_method_is_checked_too(refusal):
    assert "self.gone" in refusal(ROUTER, reading("self.gone"), "Router.extra", Add)


KEEPER = """
    class Keeper:
        def keep(self, name, value):
            self.__dict__.setdefault("kept", {})[name] = value
        def __getattr__(self, name):
            if "kept" in self.__dict__ and name in self.__dict__["kept"]:
                return self.__dict__["kept"][name]
            raise AttributeError(f"{type(self).__name__} has no {name}")

    class Layer(Keeper):
        def __init__(self):
            self.keep("_registered", print)
        def route(self, x): ...

    class Proxy(Layer):
        def __getattr__(self, name):
            return getattr(self.inner, name)
        def route(self, x): ...
"""


@pytest.mark.parametrize(
    ("owner", "expression", "status"),
    [
        ("Layer", "self._valid_grouping(x)", "failed"),
        ("Layer", "self._registered(x)", "applied"),
        ("Layer", "self._stored_by_others", "applied"),
        ("Layer", "self.child_added_by_others(x)", "applied"),
        ("Proxy", "self._valid_grouping(x)", "applied"),
    ],
)
def test_a_getattr_that_only_looks_up_hides_no_private_method(toy, owner, expression, status):
    toy.load("toy.mod", KEEPER)
    plug = toy.load("plug.new", f"def route(self, x): return {expression}")
    engine = toy.engine(patch("p", f"toy.mod:{owner}.route", Replace(plug.route)))
    assert engine.apply()["p"].status == status
