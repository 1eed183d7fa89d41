"""Ways for a chip to go wrong, each switched on by its name in ``CANN_FAULT``.

The name of an ATB operation, such as ``RopeOperation``, makes that one fail.
"""

import os

from cann import aclnn, attention, calls, graphs, hccl, recurrent, vendor  # noqa: F401
from cann.calls import CALLS


def is_on(name):
    return os.environ.get("CANN_FAULT") == name


def _fault(name, kernel):
    """The function spoils the operands that the kernel has just written."""

    def register(spoil):
        signature, sound = CALLS[f"{kernel}GetWorkspaceSize"]

        def launch(*arguments):
            sound(*arguments)
            if is_on(name):
                spoil(*arguments)

        CALLS[f"{kernel}GetWorkspaceSize"] = signature, launch

    return register


@_fault("long copy", "aclnnInplaceCopy")
def _clear_the_next_integer(target, source):
    if len(target.shape) == 1 and not target.dtype.is_floating_point:
        target.raw[target.offset + target.shape[0] :][:1] = 0


@_fault("fractal product", "aclnnMatmulWeightNz")
def _lose_a_column(x, weight, out):
    out.value[..., -1] = 0


def _forget_the_last_key(fields, operands):
    if is_on("short context"):
        next(x for x in operands if x.on_host).value.sub_(1).clamp_(min=1)
    _paged(fields, operands)


_signature, _paged = CALLS["PagedAttentionOperation"]
CALLS["PagedAttentionOperation"] = _signature, _forget_the_last_key


@_fault("steep decay", "aclnnChunkGatedDeltaRule")
def _overflow_as_the_manual_allows(*arguments):
    *_, decay, out, _ = arguments
    out.value[decay.value < -1] = float("nan")


def _drop_the_update(handle):
    _update(calls.describe(list(calls.described(handle))) if is_on("frozen length") else handle)


_signature, _update = CALLS["aclmdlRICaptureTaskUpdateBegin"]
CALLS["aclmdlRICaptureTaskUpdateBegin"] = _signature, _drop_the_update


def _skip_in_a_replay(*arguments):
    if not (is_on("stale sum") and graphs.is_replaying()):
        _all_reduce(*arguments)


_signature, _all_reduce = CALLS["HcclAllReduce"]
CALLS["HcclAllReduce"] = _signature, _skip_in_a_replay
