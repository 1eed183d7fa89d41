"""The device protocol: what a chip vendor's package implements. It loads neither torch nor vLLM.

A ``Vendor`` is what the entry point ``vllm_fl.devices`` names, and says whether the chip is here.
Its platform holds a ``Device``, which computes.
"""

from vllm_fl._errors import SetupError
from vllm_fl.device._checkup import Facts, Finding
from vllm_fl.device._runtime import Device
from vllm_fl.device._vendor import Transport, Vendor

__all__ = ["Device", "Facts", "Finding", "SetupError", "Transport", "Vendor"]
