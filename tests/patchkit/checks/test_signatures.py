import inspect
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchkit import Wrap
from patchkit._checks.signatures import Parameters, mismatches


@pytest.mark.parametrize(
    ("original", "new", "complaint"),
    [
        ("a, b=1", "a, b=2", ""),
        ("a, b=1", "a, b=1, c=None", ""),
        ("a, b=1", "*args, **kwargs", ""),
        ("a, b=1", "a, *args, **kwargs", ""),
        ("a, /", "renamed", ""),
        ("a, *, b", "a, b", ""),
        ("*args, **kwargs", "a", ""),
        ("a, output_block_scale=None", "a", "does not take 'output_block_scale'"),
        ("a, b", "b, a", "takes 'a', 'b' in another position"),
        ("a, b", "a, c", "has 'c' in place of 'b'"),
        ("a, b", "a, *, b", "takes 'b' by keyword only"),
        ("a", "a, /", "takes 'a' by position only"),
        ("a, b=1", "a, b", "requires 'b', which callers may leave out"),
        ("a", "a, b", "requires 'b', which callers do not pass"),
        ("a, **options", "a", "does not take '**options'"),
        ("a", "*args", "does not take 'a' by keyword"),
    ],
)
def test_a_replacement_takes_every_call(refusal, original, new, complaint):
    reason = refusal(f"def f({original}): ...", f"def new({new}): ...", "f")
    assert complaint in reason
    assert bool(reason) == bool(complaint)


def test_async_must_match(refusal):
    assert "is not async" in refusal("async def f(): ...", "def new(): ...", "f")


def test_a_plain_hook_may_pass_on_a_coroutine(refusal):
    assert not refusal("async def f(a): ...", "def new(original, a): ...", "f", Wrap)


def test_an_async_hook_cannot_wrap_a_plain_function(refusal):
    assert "is async" in refusal("def f(): ...", "async def new(original): ...", "f", Wrap)


FORMS = """
    import functools
    class C:
        def __init__(self, size, name=""): ...
        def method(self, a, b=1): ...
        @classmethod
        def made(cls, a): ...
        @staticmethod
        def static(a): ...
        @property
        def size(self): ...
        @functools.lru_cache
        def cached(self, a): ...
"""


@pytest.mark.parametrize(
    ("target", "new", "fits"),
    [
        ("C.method", "def new(this, a, b=1): ...", True),
        ("C.method", "def new(a, b=1): ...", False),
        ("C.method", "@staticmethod\ndef new(a, b=1): ...", True),
        ("C.made", "def new(cls, a): ...", True),
        ("C.static", "def new(a): ...", True),
        ("C.static", "def new(self, a): ...", False),
        ("C.size", "@property\ndef new(self): ...", True),
        ("C.cached", "def new(self): ...", False),
        ("C", "class new:\n  def __init__(self, size, name='', more=0): ...", True),
        ("C", "class new:\n  def __init__(self, size): ...", False),
        ("C", "def new(size, name=''): ...", True),
    ],
)
def test_each_form_binds_its_own_way(refusal, target, new, fits):
    assert bool(refusal(FORMS, new, target)) != fits


@pytest.mark.parametrize(
    ("hook", "fits"),
    [
        ("original, *args, **kwargs", True),
        ("original, self, *args, **kwargs", True),
        ("original, self, a, *args, **kwargs", True),
        ("original, self, *args, b=None, **kwargs", True),
        ("original, self, other, *args, **kwargs", False),
        ("original", False),
    ],
)
def test_a_hook_may_name_only_some_parameters(refusal, hook, fits):
    assert bool(refusal(FORMS, f"def new({hook}): ...", "C.method", Wrap)) != fits


@pytest.mark.parametrize(
    ("host", "new"),
    [
        ("from collections import deque as f", "class new:\n  def __init__(self): ..."),
        ("from builtins import max as f", "def new(a): ..."),
        ("def f(a): ...", "class K:\n  def __getitem__(self, grid): ...\nnew = K()"),
        ("f = 3", "new = 4"),
    ],
)
def test_what_has_no_signature_is_not_judged_on_it(refusal, host, new):
    assert not refusal(host, new, "f")


@st.composite
def functions(draw):
    names = draw(st.lists(st.sampled_from("abc"), unique=True))
    kinds = sorted(draw(st.sampled_from([0, 1, 1, 3])) for _ in names)
    first_default = draw(st.integers(0, 3))
    parts = [
        (kind, f"{name}=None" if index >= first_default else name)
        for index, (kind, name) in enumerate(zip(kinds, names, strict=True))
    ]
    parts += [(0.5, "/")] * (0 in kinds) + [(4, "**extra")] * draw(st.booleans())
    parts += [(2, "*rest")] if draw(st.booleans()) else [(2, "*")] * (3 in kinds)
    return eval(f"lambda {', '.join(text for _, text in sorted(parts, key=lambda p: p[0]))}: 0")


def takes(function, count, keywords):
    try:
        function(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(functions(), functions())
def test_an_accepted_replacement_really_takes_every_call(original, new):
    wanted, offered = (Parameters(inspect.signature(f)) for f in (original, new))
    assert not mismatches(wanted, wanted)
    if not mismatches(wanted, offered):
        names = [*wanted.named, "z"]
        subsets = [c for size in range(5) for c in itertools.combinations(names, size)]
        for count, keywords in itertools.product(range(5), subsets):
            assert takes(new, count, keywords) or not takes(original, count, keywords)
