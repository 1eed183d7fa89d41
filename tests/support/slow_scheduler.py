"""Lets a request ask the scheduler, through ``extra_args``, to be slow or to be preempted once."""

import time
from unittest.mock import patch

from vllm.v1.core.kv_cache_manager import KVCacheManager


def installed():
    """A context for starting an engine. One that is forked within it keeps the change."""
    original = KVCacheManager.allocate_slots

    def allocate_slots(self, request, *args, **kwargs):
        marks = getattr(request.sampling_params, "extra_args", None) or ()
        if "slow" in marks and not request.num_preemptions:
            time.sleep(0.2)
        if "preempt" in marks and request.num_output_tokens >= 2 and not request.num_preemptions:
            return None
        return original(self, request, *args, **kwargs)

    return patch.object(KVCacheManager, "allocate_slots", allocate_slots)
