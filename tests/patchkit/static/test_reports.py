import re

import pytest

DECLARATIONS = """
    from patchkit import Add, Patch, PatchSet, Replace

    PATCHES = PatchSet(name="demo", host="toy", patches=[
        Patch(id="drifts", target="toy.mod:f", change=Replace(1), why="<script>"),
        Patch(id="breaks", target="toy.mod:X", change=Replace(1), why="x", versions=">=2"),
        Patch(id="adds", target="toy.mod:Y", change=Add(1), why="x"),
    ])
"""


@pytest.fixture
def render(gate):
    gate.toy.write("decl", DECLARATIONS)
    old = gate.release("1.0", mod="def f():\n  return '<b>'")
    new = gate.release("2.0", mod="Y = 1\ndef f():\n  return '100%'")
    gate.command("lock", old, "--lock", gate.lock_file)

    def render(name):
        run = gate.command("check", old, new, "--lock", gate.lock_file, "--format", name)
        assert run.status == 1
        return run.out

    return render


def test_terminal(render):
    text = render("text")
    assert [line.split() for line in text.splitlines()[-4:]] == [
        ["PATCH", "RANGE", "1.0", "2.0"],
        ["drifts", "any", "ok", "drifted"],
        ["breaks", ">=2", "-", "broken"],
        ["adds", "any", "ok", "obsolete"],
    ]
    assert "+  return '100%'" in text
    assert "breaks: its range (>=2) is too wide" in text
    assert text.splitlines()[1] == "1 broken, 1 drifted, 1 obsolete, 2 ok, 1 out-of-range"


def test_markdown(render):
    text = render("markdown")
    assert "| `breaks` | `>=2` | - | **broken** |" in text
    assert "  ```diff\n  --- toy 1.0\n  +++ toy 2.0" in text


def test_html_is_self_contained_escaped_and_linked(render):
    page = render("html")
    assert not re.search(r"<script|<link|src=|url\(|http", page)
    assert "return &#x27;&lt;b&gt;&#x27;" in page
    links = re.findall(r'href="#([^"]+)"', page)
    assert len(links) == 3
    assert set(links) == set(re.findall(r'<article id="([^"]+)"', page))


def test_github_annotations_point_at_the_declaration(render, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    error, warning, *notices = render("github").splitlines()
    assert error == (
        "::error file=site/decl.py,line=6,title=breaks%3A broken on 2.0::toy has no toy.mod:X"
    )
    assert warning.startswith("::warning file=site/decl.py,line=5,")
    assert warning.endswith("%0A+  return '100%25'")
    assert {line.split()[0] for line in notices} == {"::notice"}
