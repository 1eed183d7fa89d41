import random

import pytest

from patchkit._declare import Target
from patchkit._static.files.trees import Folder, ImportPath
from patchkit._static.symbols.facts import SourceFacts
from support.toy_releases import write_files

FILES = {
    "toy/__init__.py": "from . import core\nfrom .core import Engine as Renamed",
    "toy/_C.abi3.so": b"",
    "toy/namespace/leaf.py": "from ..core import *\nfrom ..listed import *",
    "toy/listed.py": "__all__ = ['shown']\nshown = hidden = 1",
    "toy/outside_star.py": "from numpy import *",
    "toy/cycle_a.py": "from toy.cycle_b import x",
    "toy/cycle_b.py": "from toy.cycle_a import x",
    "toy/base.py": """
        from typing import Generic, TypeVar
        T = TypeVar("T")
        class Base(Generic[T]):
            def inherited(self): ...
            def __hidden(self): ...
    """,
    "toy/core.py": """
        import ctypes, typing, torch
        from dataclasses import dataclass
        from typing import TYPE_CHECKING
        from toy import base
        if TYPE_CHECKING:
            from toy.base import Base as OnlyForTypes
        if torch.ready:
            def both(): ...
            def one(): ...
        else:
            def both(): ...
        try:
            from numpy import fallback
        except ImportError:
            fallback = None
        if __name__ == "__main__":
            script = 1
        first, (second, *rest) = 1, (2, 3)
        deleted = _private = 1
        del deleted
        def setter():
            global by_function
            by_function = 1
        class Engine(base.Base[int]):
            class Nested:
                value = 1
            declared: int
        Engine.late = 1
        Alias = Engine
        instance = Engine()
        class Layer(torch.nn.Module):
            def forward(self): ...
        class Table(dict):
            __slots__ = ("slot",)
        class Pair(typing.NamedTuple):
            left: int
        class Record(ctypes.Structure):
            _fields_ = [("size", ctypes.c_int)]
        @dataclass
        class Config:
            field: int
        def register(cls):
            cls.name = "x"
            return cls
        @register
        class Registered: ...
        @torch.magic
        class Decorated: ...
    """,
    "toy/envs.py": """
        variables = {"HOST": lambda: 1}
        def __getattr__(name):
            if name in variables:
                return variables[name]()
            raise AttributeError(name)
    """,
    "toy/lazy.py": "def __getattr__(name):\n  return name",
    "toy/dynamic.py": "globals().update(x=1)",
    "toy/factory.py": """
        class Factory:
            _registry = {}
            @classmethod
            def register(cls, name, value):
                cls._registry[name] = value
        Factory.register("nccl", 1)
        TABLE = {1: "one"}
        TABLE["late"] = 2
    """,
}

PRESENT = """
    toy.core toy._C toy.namespace toy:core toy:Renamed.inherited toy.namespace.leaf:Engine
    toy.namespace.leaf:shown toy.core:both toy.core:fallback toy.core:second toy.core:rest
    toy.core:Engine.Nested.value toy.core:Engine.late toy.core:Alias.inherited
    toy.core:Engine._Base__hidden toy.core:Engine.__init__ toy.core:Layer.forward
    toy.core:Table.get toy.core:Table.slot
    toy.core:Pair.left toy.core:Pair._replace toy.core:Record.size
    toy.core:Config.field toy.envs:HOST toy.envs:variables["HOST"]
    toy.factory:Factory._registry["nccl"] toy.factory:TABLE[1] toy.factory:TABLE["late"]
"""
MISSING = """
    toy.gone toy.gone:x toy:gone toy.core:OnlyForTypes toy.core:script toy.core:deleted
    toy.core:Engine.gone toy.core:Engine.declared toy.core:Table.gone toy.core:Config.gone
    toy.core:Record.gone toy.core:Registered.gone toy.namespace.leaf:hidden
    toy.namespace.leaf:_private toy.cycle_a:x toy.envs:GONE toy.envs:variables["GONE"]
"""
UNKNOWN = """
    torch:Event toy._C:op toy.core:one toy.core:by_function toy.core:Layer.to
    toy.core:Decorated.x toy.core:Registered.name toy.core:instance.x toy.outside_star:x
    toy.lazy:x toy.dynamic:x toy.factory:Factory._registry["other"]
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    root = write_files(tmp_path_factory.mktemp("host"), FILES)
    return SourceFacts(Folder(root, frozenset({"toy"})))


@pytest.mark.parametrize(
    ("symbols", "answer"), [(PRESENT, True), (MISSING, False), (UNKNOWN, None)]
)
def test_a_symbol_is_present_missing_or_unknown(facts, symbols, answer):
    answers = {symbol: facts.find(Target.parse(symbol)).exists for symbol in symbols.split()}
    assert answers == dict.fromkeys(symbols.split(), answer)


def test_unknown_comes_with_its_cause(facts):
    assert "torch.nn.Module" in facts.find(Target.parse("toy.core:Layer.to")).doubt


@pytest.mark.parametrize(
    ("symbol", "hint"),
    [
        ("toy.old:Base.inherited", "there is a toy.base:Base.inherited"),
        ("toy.old:Base.gone", "there is a toy.base:Base"),
        ("toy.old.leaf", "there is a toy.namespace.leaf"),
        ("toy.core:Engine.setter", "there is a toy.core:setter now"),
        ("toy.factry:nothing", "the nearest name is 'factory'"),
        ("toy.core:zzzzz", ""),
    ],
)
def test_hints(facts, symbol, hint):
    assert facts.hint(Target.parse(symbol)) == hint


@pytest.mark.parametrize(
    "ending",
    [
        "__all__ = ['a']",
        "__all__ = (\n    'a',  # not 'b'\n)",
        "__all__ = ['a']\n__all__ += ['b']",
        "__all__ = ['a'] + ['b']",
        "__all__ = ['b']\n__all__ = ['a', *__all__]",
        "'''\n__all__ = ['a']\n'''",
    ],
)
def test_import_star_takes_what_python_takes(tmp_path, ending):
    inner = f"a = b = 1\n{ending}\n"
    write_files(tmp_path, {"toy/__init__.py": "from .inner import *", "toy/inner.py": inner})
    facts, names = SourceFacts(Folder(tmp_path, frozenset({"toy"}))), {}
    exec(inner, names)
    for name in "ab":
        is_taken = name in names.get("__all__", names)
        assert (facts.exists(Target("toy", (name,))) is not False) == is_taken


def test_a_file_whose_closing_all_lacks_the_name_is_not_parsed(tmp_path):
    files = {"toy/__init__.py": "from .inner import *", "toy/inner.py": "def (\n__all__ = ['a']"}
    write_files(tmp_path, files)
    facts = SourceFacts(Folder(tmp_path, frozenset({"toy"})))
    assert [facts.exists(Target("toy", (name,))) for name in "ba"] == [False, None]


@pytest.mark.vllm
@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_the_names_that_transformers_lists_lazily():
    import transformers

    facts, rng = SourceFacts(ImportPath(only="transformers")), random.Random(0)
    listed = rng.sample([name for name in dir(transformers) if name[0].isupper()], 60)
    answers = {
        name: facts.exists(Target("transformers", (name,)))
        for name in (*listed, "BertTokenizerFast", *(f"No{name}" for name in listed))
    }
    assert sum(answers[name] is True for name in listed) >= 54
    assert all(answers[name] is not False for name in (*listed, "BertTokenizerFast"))
    assert not any(answers[f"No{name}"] or hasattr(transformers, f"No{name}") for name in listed)
