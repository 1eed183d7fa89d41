"""An assignment that would change nothing is refused, never reported as applied."""

import pytest

from patchkit import Add, Replace
from support.toy_host import patch

SOURCE = """
import dataclasses, enum, types, typing

@dataclasses.dataclass
class Config:
    size: int = 1
    items: list = dataclasses.field(default_factory=list)
    LIMIT: typing.ClassVar[int] = 2

class Child(Config): ...

class Point(typing.NamedTuple):
    x: int = 0

class Backend(enum.Enum):
    A = 1

class Deaf(type):
    def __setattr__(cls, name, value): ...

class Sealed(metaclass=Deaf):
    size = 1

FROZEN = types.MappingProxyType({"a": 1})
"""


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("Config.size", Replace(5), "dataclass field"),
        ("Config.items", Replace([1]), "dataclass field"),
        ("Config.items", Add([1]), "dataclass field"),
        ("Child.size", Replace(5), "dataclass field"),
        ("Config.__post_init__", Add(lambda self: None), "calls no __post_init__"),
        ("Point.x", Replace(5), "named tuple field"),
        ("Backend.B", Add(2), "members of the enum"),
        ("Sealed.size", Replace(5), "does not keep"),
        ('FROZEN["a"]', Replace(5), "not a mapping that can be changed"),
        ('Config.LIMIT["a"]', Add(5), "not of a mapping"),
    ],
)
def test_an_assignment_without_effect_is_refused_with_the_cause(toy, name, change, cause):
    core = toy.load("toy.core", SOURCE)
    before = dict(vars(core.Config))
    outcome = toy.apply(patch("p", f"toy.core:{name}", change)).report()["p"]
    assert outcome.status == "failed" and cause in outcome.reason
    assert vars(core.Config) == before


def test_a_class_variable_of_a_dataclass_is_no_field(toy):
    core = toy.load("toy.core", SOURCE)
    toy.apply(patch("p", "toy.core:Config.LIMIT", Replace(5)))
    assert core.Config().LIMIT == 5
