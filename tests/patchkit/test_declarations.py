import dataclasses

import pytest

from patchkit import (
    Add,
    AliasModule,
    DeclarationError,
    Patch,
    PatchSet,
    Phase,
    Ref,
    Replace,
    Skip,
    Wrap,
)
from patchkit._declare import Target, in_range
from support.toy_host import patch

VALID = {"id": "a.b-c", "target": "m:f", "change": Replace(1), "why": "Because."}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("id", ""),
        ("id", "two words"),
        ("id", "ALL"),
        ("target", "m"),
        ("target", "m:"),
        ("target", "m:f()"),
        ("target", "m:table[key]"),
        ("target", 'm:table["a"]["b"]'),
        ("target", ()),
        ("target", ["m:f"]),
        ("change", len),
        ("why", " "),
        ("versions", "0.13"),
        ("versions", 13),
        ("phase", "driver"),
        ("guard", True),
        ("after", [1]),
        ("requires", "a.b-c"),
        ("group", ""),
        ("uses", ["m:"]),
        ("aliases", "no"),
        ("required", 1),
        ("upstream", 7),
    ],
)
def test_a_malformed_patch_names_the_field(field, value):
    with pytest.raises(DeclarationError, match=f": {field} "):
        Patch(**{**VALID, field: value})


@pytest.mark.parametrize(
    "build",
    [
        lambda: Ref("module.name"),
        lambda: Wrap("m:hook"),
        lambda: AliasModule("m:f"),
        lambda: Skip(""),
        lambda: patch("p", "m:f", AliasModule("n")),
        lambda: patch("p", "m", AliasModule("m")),
    ],
)
def test_malformed_parts_are_rejected(build):
    with pytest.raises(DeclarationError, match="must be"):
        build()


def test_a_patch_is_immutable_and_normalised():
    built = Patch(**VALID, phase="worker", after="x", uses=["m:g"])
    assert (built.phase, built.after, built.uses) == (Phase.WORKER, ("x",), ("m:g",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        built.why = "changed"


@pytest.mark.parametrize("text", ["a.b", "a.b:C.d", 'a:C._registry["x.y:z[0]"]', "a:table[3]"])
def test_a_target_is_spelt_as_it_was_parsed(text):
    assert str(Target.parse(text)) == text


def make(id, **fields):
    return patch(id, f"m:{id}", Add(1), **fields)


@pytest.mark.parametrize(
    ("patches", "problem"),
    [
        ([make("a"), make("A")], "twice"),
        ([make("first"), make("b", after="frist")], "did you mean 'first'"),
        ([make("a", after="b"), make("b", requires="a")], "cycle"),
        ([make("a", group="g"), make("b", group="g", phase="worker")], "two phases"),
        (
            [make("a", group="g"), make("b", requires="a"), make("c", group="g", requires="b")],
            "requires and group form a cycle",
        ),
        (["a"], "Patch objects"),
    ],
)
def test_a_malformed_set_says_what_is_wrong(patches, problem):
    with pytest.raises(DeclarationError, match=problem):
        PatchSet(name="s", host="m", patches=patches)


@pytest.mark.parametrize(
    ("version", "is_new"),
    [
        ("0.28.1rc1.dev491+g1a2b", True),
        ("0.28.1.post1", True),
        ("0.28.0.post1", False),
        ("0.13.0.post1", False),
        ("0.20.2+cpu", False),
    ],
)
def test_versions_compare_by_release_so_exactly_one_side_holds(version, is_new):
    assert (in_range(">=0.28.1", version), in_range("<0.28.1", version)) == (is_new, not is_new)


@pytest.mark.parametrize("version", ["0.1.dev7+gabc", "dev", "0.0.0"])
def test_an_unknown_version_warns_once_and_leaves_it_to_the_checks(toy, version, capsys):
    core = toy.load("toy.core", "NEW = 1")
    engine = toy.apply(
        patch("old", "toy.core:OLD", Replace(2), versions="<2"),
        patch("new", "toy.core:NEW", Replace(2), versions=">=2"),
        version=version,
    )
    assert [outcome.status for outcome in engine.apply()] == ["failed", "applied"]
    assert core.NEW == 2
    assert capsys.readouterr().err.count("PATCHKIT_HOST_VERSION=toy=") == 1
