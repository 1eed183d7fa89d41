"""Keeps vLLM on loopback, and picks the tests that fit the release and the target."""

import os
import re
import runpy
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.specifiers import SpecifierSet

from vllm_fl.devices import cuda
from vllm_fl.settings import LOOPBACK

TESTS = Path(__file__).parent
INHERITED_PATH = filter(None, [os.getenv("PYTHONPATH")])

os.environ.update(
    LOOPBACK,
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    # Ray reads this as it is imported, takes it to mean one machine, and then stays on loopback.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    # Threads that spin while they wait make two test runs on one small machine many times slower.
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    # Spawned processes import `support`. The root goes first, or tests/patchkit would shadow it.
    PYTHONPATH=os.pathsep.join([str(TESTS.parent), str(TESTS), *INHERITED_PATH]),
)

runpy.run_path(str(TESTS / "sitecustomize.py"))

NEEDS_VLLM = re.compile(r"^pytestmark = (\[\s*)?pytest\.mark\.(vllm|engine)\b", re.MULTILINE)
NOT_QUICK = ("vllm", "engine", "slow")

try:
    RELEASE = version("vllm")
except PackageNotFoundError:
    RELEASE = None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the fast tests that need no vLLM")
    parser.addoption("--full", action="store_true", help="the nightly tests too")
    parser.addoption("--gpu", action="store_true", help="only the gpu tests, with or without a GPU")


def pytest_configure(config):
    # Each run has its own vLLM caches and status reports, so that releases can run side by side.
    private = tempfile.TemporaryDirectory(prefix="fl-")
    config.add_cleanup(private.cleanup)
    os.environ.update(VLLM_CACHE_ROOT=private.name, PATCHKIT_STATUS_DIR=private.name)
    if cuda.has_gpu():  # beside the full wheel, vllm-fl would stay inactive
        os.environ.setdefault("VLLM_FL_PLATFORM", "cuda")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.suffix == ".py":
        return bool(NEEDS_VLLM.search(collection_path.read_text())) or None
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item, config)])
    items[:] = [item for item in items if wanted(item, config)]


def pytest_terminal_summary(terminalreporter, config):
    left_out = terminalreporter.stats.get("deselected", [])
    count = sum(bool(item.get_closest_marker("gpu")) for item in left_out)
    if config.getoption("--quick"):  # their files cannot be imported to count them
        count = "all"
    lack = "" if cuda.has_gpu() else " on a machine with a GPU"
    hint = f"; scripts/gpu-check runs them{lack}" if count else ""
    terminalreporter.write_line(f"gpu tests left out: {count}{hint}")


def wanted(item, config):
    if config.getoption("--quick") and any(map(item.get_closest_marker, NOT_QUICK)):
        return False
    needs_gpu = bool(item.get_closest_marker("gpu"))
    if config.getoption("--gpu"):
        if not needs_gpu:
            return False
    elif needs_gpu and not cuda.has_gpu():
        return False
    if any(
        not RELEASE or RELEASE not in SpecifierSet(*m.args) for m in item.iter_markers("releases")
    ):
        return False
    exceptions = [marker.kwargs.get("also_in_ci", ()) for marker in item.iter_markers("nightly")]
    return config.getoption("--full") or all(RELEASE in releases for releases in exceptions)
