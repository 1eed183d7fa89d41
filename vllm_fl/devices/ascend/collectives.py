"""Broadcast and int64 all-reduce by all-gather, for the chips whose HCCL lacks them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from vllm_fl.devices.ascend import chips

_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def broadcast(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    if not _is_emulated(tensor, group) or (src is None and group_src is None):
        return original(tensor, src, group, async_op, group_src)
    if group_src is None:
        among = cast(dist.ProcessGroup, group or dist.group.WORLD)
        group_src = dist.get_group_rank(among, cast(int, src))
    parts, work = _gather(tensor, group)
    tensor.detach().copy_(parts[group_src])
    return work if async_op else None


def all_reduce(
    original: Callable[..., Any],
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if tensor.dtype != torch.int64 or not _is_emulated(tensor, group):
        return original(tensor, op, group, async_op)
    combine = next(
        (f for name, f in _REDUCTIONS.items() if op == getattr(dist.ReduceOp, name)), None
    )
    if combine is None:
        raise ValueError(f"all-reduce on int64 takes {', '.join(_REDUCTIONS)} here, not {op}.")
    (total, *others), work = _gather(tensor, group)
    for part in others:
        total = combine(total, part)
    tensor.copy_(total)
    return work if async_op else None


def _is_emulated(tensor: torch.Tensor, group: Any) -> bool:
    if tensor.device.type != "npu" or group is dist.GroupMember.NON_GROUP_MEMBER:
        return False
    return not chips.current().every_collective


def _gather(tensor: torch.Tensor, group: Any) -> tuple[list[torch.Tensor], Any]:
    parts = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size(group))]
    work = dist.all_gather(parts, tensor.detach().contiguous(), group, async_op=True)
    work.wait()  # on a device this only orders the streams
    return parts, work
