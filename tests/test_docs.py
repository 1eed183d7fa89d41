"""The examples in the manual run. ``e2e/test_serve.py`` follows the tutorial on serving."""

import re

import pytest

from patchkit import ENVIRONMENT_VARIABLES
from patchkit.testing import no_leaks
from support import docs


def run(example):
    namespace = {"__name__": "example"}
    with no_leaks():
        exec(example, namespace)
        for name in [name for name in namespace if name.startswith("test_")]:
            namespace[name]()
    return namespace


@pytest.mark.parametrize("page", ["writing-a-patch", "editing-a-body", "testing", "probes"])
def test_the_examples_run(page):
    examples = docs.blocks(f"docs/{page}.md", "python")
    assert "assert" in examples[0]
    for example in examples:
        run(example)


def test_the_readme_can_be_followed(tmp_path):
    assert docs.follow("README.md", tmp_path) == 1


@pytest.mark.vllm
@pytest.mark.nightly(also_in_ci=["0.20.2"])
@pytest.mark.releases("==0.20.2")
def test_the_tutorial_on_patches_can_be_followed(tmp_path):
    assert docs.follow("docs/patching.md", tmp_path) == 5


@pytest.mark.vllm
def test_the_example_kernel_agrees_with_torch():
    import torch

    (example,) = docs.blocks("docs/adding-an-operator.md", "python")
    (kernel,) = run(example)["load"]()
    x = torch.linspace(-4, 4, 32).view(2, 16)
    torch.testing.assert_close(kernel.function(x), torch.nn.functional.silu(x[:, :8]) * x[:, 8:])


def test_every_variable_is_documented():
    page = (docs.ROOT / "docs" / "environment.md").read_text()
    rows = re.findall(r"^\| `(PATCHKIT_\w+)`", page, re.MULTILINE)
    assert sorted(rows) == sorted(ENVIRONMENT_VARIABLES)


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_of_the_pages_outside_the_site(page):
    """``mkdocs build`` checks those inside it."""
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (docs.ROOT / page).read_text())
    assert links
    for file, anchor in links:
        headings = re.findall(r"^#+ (.*)", (docs.ROOT / file).read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_no_blank_line_cuts_a_table():
    """mkdocs would show the rows behind it as plain text, without a warning."""
    cut = re.compile(r"^\|.*\n\n(\|.*)\n(?!\|-)", re.MULTILINE)
    pages = [*docs.ROOT.glob("*.md"), *docs.ROOT.glob("docs/*.md")]
    assert not [(page.name, row) for page in pages for row in cut.findall(page.read_text())]
