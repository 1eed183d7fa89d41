"""What a check can find."""

from __future__ import annotations

from typing import NamedTuple

from patchkit._declare import Patch
from patchkit._declare.kinds import Kind

__all__ = ["Finding", "Kind"]


class Finding(NamedTuple):
    kind: Kind
    message: str
    certain: bool = True
    """False for a doubt: the facts prove neither that the patch fits nor that it does not."""

    diff: str = ""
    waivable: bool = True
    """False where the patch could not land at all, whatever its author knows."""

    def is_waived_by(self, patch: Patch) -> bool:
        return self.waivable and self.kind in patch.waive
