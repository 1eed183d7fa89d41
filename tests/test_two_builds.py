"""vllm-fl and vllm-patchkit hold the same package, so they must say the same of it."""

import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from patchkit._version import VERSION
from vllm_fl.support import releases

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PLUGIN, ALONE = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "patchkit")
)


def test_version_python_and_command_agree():
    assert PLUGIN["version"] == VERSION
    assert PLUGIN["requires-python"] == ALONE["requires-python"]
    assert PLUGIN["scripts"]["patchkit"] == ALONE["scripts"]["patchkit"]


def test_the_vllm_extra_is_the_supported_range():
    oldest = ".".join(map(str, releases.OLDEST))
    assert PLUGIN["optional-dependencies"]["vllm"] == [f"vllm>={oldest},<{releases.FIRST_UNKNOWN}"]


def test_the_plugin_requires_all_that_patchkit_does():
    assert set(ALONE["dependencies"]) <= set(PLUGIN["dependencies"])
    assert ALONE.get("optional-dependencies", {}).items() <= PLUGIN["optional-dependencies"].items()


def test_patchkit_imports_nothing_that_only_the_plugin_requires():
    source = "\n".join(path.read_text() for path in (ROOT / "patchkit").rglob("*.py"))
    modules = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    owners = packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    assert "wrapt" in imported
    only_plugin = set(PLUGIN["dependencies"]) - set(ALONE["dependencies"])
    missing = {r for r in only_plugin if canonicalize_name(Requirement(r).name) in imported}
    assert not missing, "add these to patchkit/pyproject.toml"
