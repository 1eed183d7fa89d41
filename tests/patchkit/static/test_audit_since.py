"""``audit`` as a plugin's gate: ``--since``, ignores, git refs, and reports for people."""

import subprocess
import textwrap
from html.parser import HTMLParser

import pytest

from support.toy_releases import write_files

OLD = """
    class Layer:
        def forward(self, x, out): return x
        def load(self): return 1
        def same(self): return 1
    class Experts: ...
    class ExpertsRouter: ...
    def helper(a): return a
"""
NEW = """
    class Layer:
        def forward(self, x, out): return x
        def load(self): return 2
        def same(self):
            '''Only a docstring.'''
            return 1  # and a comment
    class ExpertsFactory: ...
    class ExpertsRouter: ...
    def helper(a): return -a
"""


@pytest.fixture
def audit(gate):
    old = gate.release("1.0", mod=OLD, api="from toy.mod import Experts")
    new = gate.release("2.0", mod=NEW, api="")

    def audit(source, *options, since=True):
        plugin = write_files(gate.folder, {"plug.py": source}) / "plug.py"
        releases = ["--since" if since else "--against", old, "--against", new]
        return gate.run("audit", plugin, "--host", "toy", *releases, *(options or ["--json"]))

    return audit


def sites(run):
    return [(site["line"], site["kind"], site["verdict"]) for site in run.json["sites"]]


def test_what_was_broken_already_does_not_fail_the_gate(audit):
    source = "from toy.mod import never, helper\nhelper()"
    assert (audit(source).status, sites(audit(source))) == (0, [])
    assert audit(source, since=False).status == 1
    assert "nothing worse since 1.0; 2 more broken there already" in audit(source, "--all").out


def test_a_site_that_gains_a_problem_is_worse(gate):
    old, new = (gate.release(f"{n}.0", mod=f"def f({p}): ...") for n, p in enumerate(["a", "a, b"]))
    plugin = write_files(gate.folder, {"plug.py": "from toy.mod import f\nf()"}) / "plug.py"
    run = gate.run("audit", plugin, "--host", "toy", "--json", "--since", old, "--against", new)
    assert sites(run) == [(2, "call", "broken")]


def test_changed_code_that_is_overridden_or_replaced_has_drifted(audit):
    run = audit("""\
        from toy import mod
        class Mine(mod.Layer):
            def load(self): ...
            def same(self): ...
        mod.helper = lambda a: a
        mod.Layer = Mine
    """)
    assert (run.status, sites(run)) == (1, [(3, "override", "drifted"), (5, "patch", "drifted")])
    assert run.json["sites"][0]["message"].endswith(
        "-def load(self): return 1\n+def load(self): return 2"
    )


def test_a_class_that_is_replaced_outright_drifts_by_method(audit):
    (site,) = audit("from toy import mod\nclass Other: ...\nmod.Layer = Other").json["sites"]
    assert ", in load\n" in site["message"] and "same" not in site["message"]


def test_values_that_are_defined_beside_the_patch(gate):
    source = """\
        from toy.mod import Layer
        import toy.mod
        class Mine(Layer):
            def __init__(self): ...
            def forward(self, x): ...
        Layer.forward = Mine.forward
        toy.mod.Layer = Mine
    """
    host = gate.release(
        "1.0",
        mod=OLD.replace("def load(self)", "def __init__(self, size)")
        + "    Layer(1).forward(1, 2)",
    )
    plugin = write_files(gate.folder, {"plug.py": source}) / "plug.py"
    found = sites(gate.run("audit", plugin, "--host", "toy", "--json", "--against", host))
    assert {(6, "patch", "broken"), (7, "patch", "broken")} <= set(found)


def test_patches_on_other_packages(audit, gate):
    gate.toy.write("elsewhere", "def leaf(a): ...")
    source = """\
        import os, elsewhere, uninstalled
        elsewhere.leaf = lambda a: a
        elsewhere.leaf = lambda: 0
        uninstalled.leaf = None
        os.environ["A"] = "1"
    """
    found = sites(audit(source, since=False))[::2]
    assert found == [(2, "patch", "ok"), (3, "patch", "broken"), (4, "patch", "unknown")]


@pytest.mark.parametrize(
    ("comment", "status", "idle"),
    [
        ("# patchkit: ignore[import]", 0, []),
        ("# noqa  # patchkit: ignore[call, import] It is optional.", 0, ["hides nothing"]),
        ("# patchkit: ignore[imports]", 1, ["names no kind"]),
        ("# patchkit: ignore", 1, ["names no kind"]),
        ("; text = '# patchkit: ignore[import]'", 1, []),
    ],
)
def test_ignores(audit, comment, status, idle):
    source = f"from toy.mod import Experts  {comment}"
    run = audit(source, since=False)
    assert (run.status, sites(run)[1][2]) == (status, "broken" if status else "ignored")
    assert len(run.json["unused_ignores"]) == len(idle)
    assert all(words in audit(source, "--format", "text").out for words in idle)


RENAMED = "from toy.mod import Experts\nfrom toy.api import Experts\nimport toy.gone.a, toy.gone.b"


def test_one_cause_is_one_entry_and_the_hint_is_a_new_name(audit):
    text = audit(RENAMED, "--format", "text", since=False).out
    headings = [line for line in text.splitlines() if ": broken on" in line]
    assert headings == ["toy.gone: broken on 1.0, 2.0", "toy.mod:Experts: broken on 2.0"]
    assert "'ExpertsFactory'" in text and "ExpertsRouter" not in text
    assert "plug.py:1: import" in text and "plug.py:2: import" in text


def test_markdown_and_html(audit):
    source = "from toy import mod\nfrom toy.mod import Experts\nmod.helper = lambda a: a"
    markdown = audit(source, "--format", "markdown").out
    assert "### toy.mod:Experts: broken on 2.0" in markdown and "  ```diff" in markdown
    parser, texts = HTMLParser(), []
    parser.handle_data = texts.append
    parser.feed(audit(source, "--format", "html").out)
    assert {"toy.mod:Experts", "drifted", "+def helper(a): return -a"} <= set(texts)


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "a@clone"

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", "-C", root, *identity, *arguments], check=True, capture_output=True)

    for source, then in ((OLD, ["tag", "v1.0"]), (NEW, ["branch", "feature/x"])):
        write_files(root, {"toy/__init__.py": "", "toy/mod.py": source})
        for command in (["init"], ["add", "."], ["commit", "-m", "A release"], then):
            git(*command)
    (root / "toy/mod.py").write_text("uncommitted (")
    return root


def test_a_git_ref_is_just_after_the_last_tag(gate, clone):
    source = """\
        import toy
        from toy.mod import Experts
        if toy.__version__ == "1.0": from toy.mod import Experts
        if toy.__version__ >= "1.0.1": from toy.mod import later
    """
    plugin = write_files(gate.folder, {"plug.py": textwrap.dedent(source)}) / "plug.py"
    refs = ["--since", f"git+{clone}@v1.0", "--against", f"git+{clone}@feature/x"]
    run = gate.run("audit", plugin, "--host", "toy", "--json", *refs)
    assert sites(run) == [(2, "import", "broken")]
    assert run.json["sites"][0]["version"].startswith("1.0.0.1+g")
    assert (clone / "toy/mod.py").read_text() == "uncommitted ("


@pytest.mark.parametrize(
    ("source", "cause"),
    [("git+{}@nowhere", "no branch, tag or commit"), ("git+{}-not@main", "names no folder")],
)
def test_a_git_source_that_is_none(gate, clone, source, cause):
    run = gate.run("audit", clone, "--host", "toy", "--against", source.format(clone))
    assert run.status == 2 and cause in run.err


def test_the_hint_holds_many_releases_after_the_rename(gate):
    releases = [gate.release(f"1.{n}", mod=NEW if n else OLD) for n in range(5)]
    plugin = write_files(gate.folder, {"plug.py": "from toy.mod import Experts"}) / "plug.py"
    run = gate.run("audit", plugin, "--host", "toy", "--json", "--against", *releases)
    assert all("'ExpertsFactory'" in site["message"] for site in run.json["sites"][1:])


def audit_pair(gate, old, new, source, *options):
    releases = "--since", gate.release("1.0", mod=old), "--against", gate.release("2.0", mod=new)
    plugin = write_files(gate.folder, {"plug.py": source}) / "plug.py"
    return gate.run("audit", plugin, "--host", "toy", *releases, *(options or ["--json"]))


@pytest.mark.parametrize(
    ("body", "drifts"),
    [
        ("return super().load() + 1", False),
        ("with lock:\n            return Layer.load(self)", False),
        ("if a: x = super().load()\n        else: raise ValueError", False),
        ("raise NotImplementedError", False),
        ("if a: return 0\n        return super().load()", True),
        ("return a or super().load()", True),
        ("return self.other.load()", True),
    ],
)
def test_an_override_drifts_unless_the_hosts_body_always_runs(audit, body, drifts):
    run = audit(
        f"from toy.mod import Layer\nclass Mine(Layer):\n    def load(self):\n        {body}"
    )
    assert sites(run) == [(3, "override", "drifted")] * drifts


def test_a_wrapper_of_the_original_does_not_drift(audit):
    source = "from toy import mod\nkept = mod.helper\ndef f(a): return kept(a) * 2\nmod.helper = f"
    assert sites(audit(source)) == []


def test_annotations_logging_and_wording_are_no_drift(gate):
    old = "def f(a):\n    if a: raise ValueError('a')\n    x = a\n    return x"
    new = "def f(a: int) -> int:\n    logger.info(a)\n"
    new += "    if a: raise ValueError('b')\n    x: int = a\n    return x"
    assert sites(audit_pair(gate, old, new, "import toy.mod\ntoy.mod.f = lambda a: 0")) == []


def test_drift_has_its_own_ignore_and_fail_on(audit):
    source = "from toy import mod\nmod.helper = lambda a: a{}\nfrom toy.mod import Experts{}"
    assert (
        audit(source.format("", "  # patchkit: ignore[import]"), "--fail-on", "broken").status == 0
    )
    assert audit(source.format("", ""), "--fail-on", "broken").status == 1
    run = audit(source.format(*["  # patchkit: ignore[drifted]"] * 2))
    assert sites(run) == [(3, "import", "broken")] and len(run.json["unused_ignores"]) == 1


PACK = """\
def pack(blocks, size, heads):
    if size % 16:
        raise ValueError('size')
    width = size * heads
    total = blocks * width
    width += total % 8
    return (2, blocks, width)
"""


def test_a_copy_drifts_with_its_original_until_it_has_taken_the_change(gate):
    new, copy = (
        PACK.replace("2, blocks", "blocks, 2"),
        PACK.replace("pack", "lay_out").replace("16", "32"),
    )
    (site,) = audit_pair(gate, PACK, new, copy).json["sites"]
    assert (site["kind"], site["target"], site["verdict"]) == ("copy", "toy.mod:pack", "drifted")
    assert "+    return (blocks, 2, width)" in site["message"]
    assert sites(audit_pair(gate, PACK, new, copy.replace("2, blocks", "blocks, 2"))) == []
    assert sites(audit_pair(gate, PACK, new, "def pack(blocks, size, heads): return 0")) == []


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("f(a=1, b=2)", "unknown"),
        ("f(1, 2, 3)", "broken"),
        ("f(1, c=3)", "broken"),
        ("g(f)", "unknown"),
    ],
)
def test_a_replacement_is_broken_only_if_a_call_of_the_hosts_fails(gate, call, verdict):
    hosts = "def f(a, b=0): ...", f"def f(a, b=0, c=0): ...\ndef run(): {call}"
    run = audit_pair(gate, *hosts, "import toy.mod\ndef f(a, b=0): ...\ntoy.mod.f = f")
    assert sites(run) == [(3, "patch", verdict)]


def test_a_new_doubt_is_shown_beside_an_old_one_with_its_reason(gate):
    host = "import torch\nclass C(torch.Base):\n    def f(self, a{}): ..."
    source = "from toy.mod import C\ndef f(self, a): return self.x\nC.f = f"
    (site,) = audit_pair(gate, host.format(""), host.format(", b=0"), source).json["sites"]
    assert site["verdict"] == "unknown" and "does not take 'b'" in site["message"]


def test_only_what_has_moved_is_said_to_live_elsewhere(gate):
    old = gate.release("1.0", mod="A = 1\nB = 2", other="A = 3")
    new = gate.release("2.0", mod="", other="A = 3\nB = 2")
    plugin = write_files(gate.folder, {"plug.py": "from toy.mod import A, B"}) / "plug.py"
    run = gate.run("audit", plugin, "--host", "toy", "--json", "--since", old, "--against", new)
    assert [site["message"] for site in run.json["sites"]] == [
        "toy 2.0 has no toy.mod:A",
        "toy 2.0 has no toy.mod:B; it now lives at toy.other:B",
    ]


def test_a_report_gives_both_signatures_and_fits_a_comment(gate):
    def host(more, result):
        body = "".join(f"    x{n} = {result}\n" for n in range(40))
        return "".join(f"def f{n}(a):\n{body}" for n in range(150)) + f"def g(a{more}): ..."

    source = "from toy import mod\nmod.g(1)\n" + "".join(f"mod.f{n} = abs\n" for n in range(150))
    text = audit_pair(gate, host("", 1), host(", b", 2), source, "--format", "markdown").out
    assert 60_000 < len(text) < 65_536 and text.count("<details>") == text.count("</details>")
    assert text.count(": drifted on") == 150 and "Left out to fit a comment: 0 entries" in text
    broken = "- 1.0, toy/mod.py:6151: `def g(a)`\n- 2.0, toy/mod.py:6151: `def g(a, b)`"
    assert text.index("1 broken, 150 drifted") < text.index(broken) < text.index(": drifted on")


def test_a_git_source_reads_as_the_same_files_in_a_folder(gate, tmp_path):
    root = write_files(
        tmp_path / "repo", {"toy/__init__.py": "", "next/toy/real.py": "def f(): ..."}
    )
    (root / "next/toy/mod.py").symlink_to("real.py")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "-m", "One"]):
        subprocess.run(["git", "-C", root, *identity, *command], check=True, capture_output=True)
    plugin = write_files(gate.folder, {"plug.py": "from toy.mod import f"}) / "plug.py"
    for folder, status in ((root, 1), (root / "next", 0)):
        sources = f"{folder}@2.0", f"git+{folder}@HEAD@2.0"
        runs = [
            gate.run("audit", plugin, "--host", "toy", "--json", "--against", s) for s in sources
        ]
        assert runs[0] == runs[1] and runs[0].status == status


@pytest.mark.parametrize(
    ("new", "more", "verdict"),
    [
        ("def advance(self, output): ...", "", "broken"),
        ("def advance(self, output): ...", "\n    advance = step", "drifted"),
        ("def other(self): ...", "", "drifted"),
    ],
)
def test_an_override_that_is_never_called_is_broken_if_it_has_a_successor(gate, new, more, verdict):
    hosts = (f"class C:\n    {method}" for method in ("def step(self, output): ...", new))
    source = "from toy.mod import C\nclass Mine(C):\n    def step(self, output): return 1"
    assert sites(audit_pair(gate, *hosts, source + more)) == [(3, "override", verdict)]
