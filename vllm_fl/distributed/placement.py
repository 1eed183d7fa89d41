"""Maps a worker's local rank to its device, the same on every platform.

vLLM numbers devices in three ways: logically, by local rank; visibly, as torch does in this
process; and physically, as the driver does. From 0.24, ``--device-ids`` and Ray assign physical
devices and hide none, so the first two differ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from vllm_fl._errors import SetupError
from vllm_fl.compat import worker as compat

if TYPE_CHECKING:
    from vllm.config import ParallelConfig


def claim(local_rank: int, parallel_config: ParallelConfig) -> int:
    """Register the assigned devices with vLLM, and return torch's index for this worker's."""
    assigned = getattr(parallel_config, "assigned_physical_gpu_ids", None)
    if assigned is not None and current_platform.fl_device.one_per_worker:
        if local_rank >= len(assigned):
            raise SetupError(
                f"worker {local_rank} needs a device of its own, and --device-ids lists "
                f"{len(assigned)}: list more, or lower --tensor-parallel-size."
            )
        compat.assign_devices(assigned)
    return _index(local_rank)


def build_group(
    original: Callable[..., None],
    group: Any,
    group_ranks: list[list[int]],
    local_rank: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Hook for ``GroupCoordinator.__init__``: puts the group on the worker's assigned device."""
    original(group, group_ranks, _index(local_rank), *args, **kwargs)
    group.local_rank = local_rank  # later groups are built from it, and rank 0 does the logging


def check_groups(device: Any) -> None:
    """Raise if vLLM's process groups are on another device than the worker."""
    theirs = get_tp_group().device
    if device.index is not None and theirs != device:
        raise SetupError(
            f"this worker is on {device} and vLLM's process groups are on {theirs}; "
            "`patchkit explain placement.process-groups` may say why."
        )


def _index(local_rank: int) -> int:
    if not (current_platform.fl_device.one_per_worker and compat.devices_are_assigned()):
        return local_rank
    return int(current_platform.logical_device_id_to_visible_device_id(local_rank))
