"""Importing this makes the tests' ``support`` importable, here and in the engines' processes."""

import os
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[1]
# The root goes first, or tests/vllm_fl would shadow an editable install.
sys.path[:0] = _FOLDERS = [str(_ROOT), str(_ROOT / "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_FOLDERS, os.getenv("PYTHONPATH")]))
