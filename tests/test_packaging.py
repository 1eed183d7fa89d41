"""Both builds install from a wheel and from a git URL, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from patchkit._version import VERSION
from support.toy_releases import wheel_bytes, write_files
from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv") or ROOT / ".venvs" / "uv" / "bin" / "uv"
FOLDERS = {"patchkit": "patchkit", "vllm_fl": "vllm_fl", "vllm_fl_patches": "patches"}
FILES = ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore")
OWN_SET = """
from patchkit import Add, Engine, Patch, PatchSet
patch = Patch(id="answer", target="packaging:ANSWER", change=Add(42), why="It is asked for.")
PATCHES = PatchSet(name="own", host="packaging", patches=[patch])
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_of(package, folder):
    found = [path for path in folder.rglob("*") if path.is_file()]
    names = {f"{package}/{path.relative_to(folder)}" for path in found}
    return {name for name in names if "__pycache__" not in name}


def shipped(*packages):
    names = {name for package in packages for name in files_of(package, ROOT / FOLDERS[package])}
    return names - {"patchkit/pyproject.toml", "patchkit/LICENSE"}


class Environment:
    def __init__(self, folder, *options):
        self.folder = folder
        run(UV, "venv", "--python", sys.executable, *options, "env", cwd=folder)
        (self.site,) = (folder / "env" / "lib").glob("*/site-packages")

    def run(self, program, *arguments):
        return run(self.folder / "env" / "bin" / program, *arguments, cwd=self.folder)

    def uv(self, *requirement):
        run(UV, "pip", "install", "--python", "env", *requirement, cwd=self.folder)

    def pip(self, *requirement):
        self.run("pip", "install", "--no-compile", *requirement)

    def files(self):
        return {name for package in FOLDERS for name in files_of(package, self.site / package)}

    def assert_is_the_plugin(self):
        assert self.files() == shipped(*FOLDERS)
        listed = json.loads(self.run("python", "-m", "patchkit", "list", "--json"))
        assert {patch["id"] for patch in listed["patches"]} >= {patch.id for patch in PATCHES}
        assert "envs.use-v1" in self.run("patchkit", "list", "--set", "fl", "envs.*")
        assert "selftest" in self.run("vllm-fl", "--help")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of what is shipped, in which an earlier build has left a module behind."""
    source = tmp_path_factory.mktemp("source")
    for name in FOLDERS.values():
        shutil.copytree(ROOT / name, source / name)
    for name in FILES:
        shutil.copy(ROOT / name, source)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "all")):
        run("git", *command, cwd=source)
    return write_files(source, {"build/lib/vllm_fl/deleted_long_ago.py": ""})


@pytest.fixture(scope="module")
def requirements(source):
    run(UV, "build", "--wheel", "--out-dir", "dist", cwd=source)
    run(UV, "build", "--out-dir", "dist", "patchkit", cwd=source)  # by way of an sdist
    return {
        ("vllm-fl", "wheel"): source / "dist" / f"vllm_fl-{VERSION}-py3-none-any.whl",
        ("vllm-fl", "git"): f"git+{source.as_uri()}",
        ("vllm-patchkit", "wheel"): source / "dist" / f"vllm_patchkit-{VERSION}-py3-none-any.whl",
        ("vllm-patchkit", "git"): f"git+{source.as_uri()}#subdirectory=patchkit",
    }


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.nightly)])
def test_the_plugin_installs_alone_and_runs_beside_a_patches_py(tmp_path, requirements, origin):
    (tmp_path / "patches.py").write_text("raise SystemExit('the wrong patches were imported')")
    environment = Environment(tmp_path)
    environment.uv(requirements["vllm-fl", origin])

    environment.assert_is_the_plugin()
    assert not {"vllm", "torch", "patches"} & {path.name for path in environment.site.iterdir()}


@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.nightly), "git"])
def test_patchkit_installs_alone_and_adds_nothing_to_vllm(tmp_path, requirements, origin):
    (tmp_path / "own.py").write_text(OWN_SET)
    environment = Environment(tmp_path)
    environment.uv(requirements["vllm-patchkit", origin])

    assert environment.files() == shipped("patchkit")
    (info,) = environment.site.glob("vllm*")
    assert info.name == f"vllm_patchkit-{VERSION}.dist-info"
    assert (info / "licenses" / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    entry_points = (info / "entry_points.txt").read_text().split()
    assert entry_points == ["[console_scripts]", "patchkit", "=", "patchkit._cli:main"]
    assert environment.run("patchkit", "--version") == f"patchkit {VERSION}\n"
    against = ("--against", environment.site)
    checked = environment.run("patchkit", "check", "--set", "own:PATCHES", "--json", *against)
    assert [result["verdict"] for result in json.loads(checked)["results"]] == ["ok"]
    use = "import own, packaging; own.Engine(own.PATCHES).apply(); print(packaging.ANSWER)"
    assert environment.run("python", "-c", use) == "42\n"


def test_doctor_names_a_mixture_of_the_two_builds(tmp_path, requirements):
    environment = Environment(tmp_path)

    def doctor():
        command = [tmp_path / "env" / "bin" / "vllm-fl", "doctor", "--json"]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    def problems():
        findings = json.loads(doctor().stdout)["findings"]
        return [finding["problem"] for finding in findings if finding["kind"] == "two-builds"]

    environment.uv("--link-mode=copy", requirements["vllm-fl", "wheel"])
    environment.uv("--link-mode=copy", requirements["vllm-patchkit", "wheel"])
    assert problems() == []

    with (environment.site / "patchkit" / "testing.py").open("a") as file:
        file.write("# as of a later commit\n")
    assert "has overwritten vllm-fl's patchkit" in problems()[0]

    (metadata,) = environment.site.glob("vllm_patchkit-*/METADATA")
    metadata.write_text(metadata.read_text().replace(f"Version: {VERSION}", "Version: 9.0"))
    assert f"vllm-fl {VERSION} and vllm-patchkit 9.0 are both installed" in problems()[0]

    run(UV, "pip", "uninstall", "--python", "env", "vllm-patchkit", cwd=tmp_path)
    broken = doctor()
    assert broken.returncode == 2
    assert "patchkit are missing" in broken.stderr and "Traceback" not in broken.stderr


def older_wheel(folder):
    """One with a module that still exists, and with a package that has gone since."""
    info = "vllm_fl-0.1.0.dist-info"
    names = ("__init__", "worker", "shims/__init__", "shims/sleep/__init__")
    files = {f"vllm_fl/{name}.py": "raise SystemExit('stale')" for name in names}
    files[f"{info}/entry_points.txt"] = "[patchkit.sets]\nfl = patches:PATCHES\n"
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\nName: vllm-fl\nVersion: 0.1.0\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    wheel = folder / "vllm_fl-0.1.0-py3-none-any.whl"
    wheel.write_bytes(wheel_bytes(files, zipfile.ZIP_DEFLATED))
    return wheel


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=pytest.mark.nightly)])
def test_an_upgrade_in_place_leaves_nothing_stale(tmp_path, requirements, installer):
    environment = Environment(tmp_path, "--seed")
    install = getattr(environment, installer)
    install(older_wheel(tmp_path))
    environment.run("python", "-m", "compileall", "-q", environment.site / "vllm_fl")
    assert environment.files() - shipped(*FOLDERS)

    install(requirements["vllm-fl", "wheel"])

    environment.assert_is_the_plugin()
    assert [path.name for path in environment.site.glob("vllm_fl-*")] == [
        f"vllm_fl-{VERSION}.dist-info"
    ]
    # A folder that is left behind imports as an empty package.
    folders = {path for p in FOLDERS for path in (environment.site / p).rglob("*") if path.is_dir()}
    assert [f for f in folders if f.name != "__pycache__" and not any(f.rglob("*.py"))] == []
