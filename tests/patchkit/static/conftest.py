import os

import pytest

from support.toy_releases import Gate, ToyIndex


@pytest.fixture(autouse=True)
def cache(_clean_patchkit_environment, monkeypatch, tmp_path):
    """An empty cache, and no index but the ones that a test sets up."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PATCHKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def gate(toy, tmp_path, capsys):
    return Gate(toy, tmp_path, capsys)


@pytest.fixture
def index(cache, monkeypatch):
    server = ToyIndex()
    monkeypatch.setenv("PIP_INDEX_URL", server.url)
    monkeypatch.delenv("PIP_NO_INDEX")
    yield server
    server.close()
