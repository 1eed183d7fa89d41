"""Child processes, for work that may abort or hang on a broken installation."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile


def python(*arguments: str, timeout: float, **variables: str) -> subprocess.CompletedProcess[str]:
    """Run a module, in an empty folder: with ``-m``, the working folder could shadow packages."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": paths, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
