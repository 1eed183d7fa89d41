"""Every module, and every public class and function in it, says what it is."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("package", ["patchkit", "patches", "vllm_fl"])
def test_each_has_a_docstring(package):
    trees = {file: ast.parse(file.read_text()) for file in (ROOT / package).rglob("*.py")}
    bare = [
        f"{file.relative_to(ROOT)} {getattr(node, 'name', '')}"
        for file, tree in trees.items()
        for node in (tree, *tree.body)
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if not (getattr(node, "name", "").startswith("_") or ast.get_docstring(node))
    ]
    assert len(trees) > 10 and bare == []
