"""Replacements for torch operators and collectives that Ascend lacks, approximates or syncs on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.ops.tensors import upload
from vllm_fl.triton_fallbacks.tensors import membership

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
    """Hook for ``torch.distributed.broadcast``: uses all-gather on chips whose HCCL lacks it."""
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
    """Hook for ``torch.distributed.all_reduce``: uses all-gather for int64 on those chips."""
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


def index_fill_(
    original: Callable[..., Any], self: Tensor, dim: int, index: Tensor, value: Any
) -> Any:
    """Hook for ``Tensor.index_fill_``: uses ``masked_fill_`` on the chips that lack it."""
    if self.device.type != "npu" or chips.current().index_fill:
        return original(self, dim, index, value)
    size, index = self.shape[dim], index.view(1, -1)
    hit = membership(index % size, torch.ones_like(index, dtype=torch.bool), size)
    shape = [1] * self.dim()
    shape[dim] = size
    return self.masked_fill_(hit.view(shape), value)


def gelu(original: Callable[..., Any], input: Tensor, **options: Any) -> Any:
    """Hook for ``F.gelu``: the exact GELU in float32. Before the A5, torch_npu always approximates.

    The two differ by 0.0005 at most, so half precision keeps torch_npu's single kernel.
    """
    is_exact = options in ({}, {"approximate": "none"}) and input.dtype == torch.float32
    if is_exact and input.device.type == "npu" and chips.current() is not chips.A5:
        return input * 0.5 * (1 + torch.erf(input * 0.5**0.5))
    return original(input, **options)


def put_masked(target: Tensor, mask: Tensor, rows: Tensor) -> None:
    """``target[mask] = rows`` without a sync.

    torch_npu would upload the mask, and then read its count back from the device.
    """
    if mask.device.type == "cpu" and mask.shape == target.shape[:1] and mask.sum() == len(rows):
        target.index_copy_(0, upload(mask.nonzero()[:, 0], target.device), rows)
    else:
        target[mask] = rows
