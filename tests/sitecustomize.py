"""Less garbage collection in the tests, and in each process that they start.

Collecting takes a sixth of importing vLLM, and over half of a forked engine's start and shutdown.
"""

import gc
import os


def _keep_inherited_objects():
    gc.freeze()
    gc.unfreeze = lambda: None  # vLLM calls it, and then collects, several times


gc.set_threshold(50_000)
os.register_at_fork(after_in_child=_keep_inherited_objects)
