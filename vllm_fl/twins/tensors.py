"""Masked and ragged operations that read nothing back from the device."""

from __future__ import annotations

import torch
from torch import Tensor


def segments(starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of ``size`` items: its segment, its offset there, and whether it lies in one.

    ``starts`` holds where each segment begins, and then where the last one ends.
    """
    items = torch.arange(size, dtype=starts.dtype, device=starts.device)
    segment = torch.searchsorted(starts[1:-1].contiguous(), items, right=True)
    return segment, items - starts[segment], items < starts[-1]


def gather(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """``table[rows, columns]``, with columns out of range clamped for the caller to mask."""
    return table[rows, columns.clamp(0, table.shape[1] - 1)]


def assign_where(target: Tensor, mask: Tensor, values: Tensor) -> None:
    target.copy_(torch.where(mask, values, target))


def scatter_where(target: Tensor, index: tuple[Tensor, ...], mask: Tensor, values: Tensor) -> None:
    """Integer ``target[index] = values`` where the mask holds.

    It adds differences, so that masked entries may share a place with a written one.
    """
    difference = torch.where(mask, values - target[index], 0)
    target.index_put_(index, difference.to(target.dtype), accumulate=True)


def first(count: Tensor, width: int) -> Tensor:
    """A ``[rows, width]`` mask of each row's first ``count`` columns."""
    return torch.arange(width, device=count.device) < count[:, None]


def membership(ids: Tensor, listed: Tensor, vocab_size: int) -> Tensor:
    """A ``[rows, vocab_size]`` mask of each row's listed ids."""
    mask = torch.zeros(ids.shape[0], vocab_size + 1, dtype=torch.bool, device=ids.device)
    return mask.scatter_(1, torch.where(listed, ids, vocab_size).long(), True)[:, :vocab_size]


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """The first ``count`` bits of each row of int32 words, lowest first."""
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    bits = ((words[:, :, None] >> shifts) & 1).flatten(1).bool()
    return torch.nn.functional.pad(bits, (0, count - bits.shape[1]))


def known_all_false(mask: Tensor) -> bool:
    """Lets work be skipped on the CPU, where looking costs nothing."""
    return mask.is_cpu and not mask.any()


def require(condition: bool, feature: str) -> None:
    if not condition:
        raise NotImplementedError(f"vllm-fl's torch kernels do not cover {feature}")
