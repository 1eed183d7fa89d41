"""The package installs from a wheel and from a git URL, and runs away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv") or ROOT / ".venvs" / "uv" / "bin" / "uv"
SHIPPED = ("patchkit", "patches", "vllm_fl", "pyproject.toml", "README.md", "LICENSE")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def from_wheel(source):
    run(UV, "build", "--wheel", "--out-dir", "dist", cwd=source)
    return next((source / "dist").glob("*.whl"))


def from_git(source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "all")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_it_installs_alone_and_runs_beside_a_patches_py(tmp_path, requirement):
    source, elsewhere = tmp_path / "source", tmp_path / "elsewhere"
    for folder in (source, elsewhere):
        folder.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    (elsewhere / "patches.py").write_text("raise SystemExit('the wrong patches were imported')")
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(UV, "pip", "install", "--python", "env", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)

    programs = tmp_path / "env" / "bin"
    listed = json.loads(run(programs / "python", "-m", "patchkit", "list", "--json", cwd=elsewhere))
    assert {patch["id"] for patch in listed["patches"]} == {patch.id for patch in PATCHES}
    assert "envs.use-v1" in run(programs / "patchkit", "list", cwd=elsewhere)
    assert "selftest" in run(programs / "vllm-fl", "--help", cwd=elsewhere)
    (packages,) = (tmp_path / "env" / "lib").glob("*/site-packages")
    assert (packages / "vllm_fl_patches" / "fl.lock").is_file()
    assert (packages / "vllm_fl" / "ops" / "backends" / "reference.py").is_file()
    assert not {"vllm", "torch", "patches"} & {path.name for path in packages.iterdir()}
