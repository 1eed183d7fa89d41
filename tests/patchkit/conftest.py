import os
import sys

import pytest

from patchkit import _log
from support.toy_host import ToyHost


@pytest.fixture(autouse=True)
def _clean_patchkit_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PATCHKIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATCHKIT_STATUS_DIR", str(tmp_path / "status"))
    monkeypatch.setattr(_log, "_already_said", set())


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    host = ToyHost(tmp_path / "site")
    yield host
    host.close()
