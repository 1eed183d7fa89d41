"""The manual's examples run as they are written."""

import re
from pathlib import Path

import pytest

from patchkit import ENVIRONMENT_VARIABLES
from patchkit.testing import no_leaks

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["writing-a-patch.md", "editing-a-body.md", "testing.md"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert "assert" in examples[0]
    for example in examples:
        namespace = {"__name__": "example"}
        with no_leaks():
            exec(example, namespace)
            for name in [name for name in namespace if name.startswith("test_")]:
                namespace[name]()


def test_every_variable_is_documented():
    rows = re.findall(r"^\| `(PATCHKIT_\w+)`", (DOCS / "environment.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(ENVIRONMENT_VARIABLES)
