"""The one lock of the runtime.

It guards short changes to namespaces and to our own tables. Nothing that can import runs under
it, and that includes logging: an import hook waits for this lock while holding a module's.
"""

import os
import sys
import threading
from contextlib import suppress

LOCK = threading.RLock()

_LOADED_ON_FIRST_USE = (
    "structlog",
    "wrapt",
    "importlib.metadata",
    "patchkit._runtime.applying.checks",
    "patchkit._runtime.applying.body_effects",
)
_is_in_use = False


def expect_first_uses() -> None:
    """Note that any thread may now be importing what the runtime loads on first use."""
    global _is_in_use
    _is_in_use = True


def _before_fork() -> None:
    # A child would wait for ever on a module that another thread was importing at the fork. To
    # wait only for imports that have begun would miss those that begin before the fork does.
    try:
        for name in _LOADED_ON_FIRST_USE:
            if name in sys.modules or (_is_in_use and threading.active_count() > 1):
                with suppress(ImportError):
                    __import__(name)
    finally:
        LOCK.acquire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
