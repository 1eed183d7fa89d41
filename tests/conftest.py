"""Keeps vLLM on loopback, and picks the tests that fit the release and the target."""

import os
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.specifiers import SpecifierSet

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
    # Spawned vLLM processes import the probes and models of `support`.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)

NEEDS_VLLM = re.compile(r"^pytestmark = .*mark\.(vllm|engine)\b", re.MULTILINE)
NOT_QUICK = ("vllm", "engine", "slow")

try:
    RELEASE = version("vllm")
except PackageNotFoundError:
    RELEASE = None


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the fast tests that need no vLLM")
    parser.addoption("--full", action="store_true", help="the whole matrix, not CI's subset")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.suffix == ".py":
        return bool(NEEDS_VLLM.search(collection_path.read_text())) or None
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item, config)])
    items[:] = [item for item in items if wanted(item, config)]


def wanted(item, config):
    if config.getoption("--quick") and any(map(item.get_closest_marker, NOT_QUICK)):
        return False
    if any(
        not RELEASE or RELEASE not in SpecifierSet(*m.args) for m in item.iter_markers("releases")
    ):
        return False
    return config.getoption("--full") or all(RELEASE in m.args for m in item.iter_markers("full"))
