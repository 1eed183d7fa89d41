"""``scripts/gpu-check``. It needs only the standard library, since it sets up the rest."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".gpu-check"


class CheckError(Exception):
    """The check cannot go on."""
