"""Lets a forked engine use several threads after its parent has."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from vllm_fl import settings

_PAUSE_HARD = 2


@cache
def make_fork_safe() -> None:
    """GNU OpenMP's threads do not survive a fork, and the child then waits for them forever.

    Releasing them first makes both processes start new ones when they next need them.
    """
    try:
        release = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):
        settings.SPAWN.apply()
    else:
        os.register_at_fork(before=lambda: release(_PAUSE_HARD))
