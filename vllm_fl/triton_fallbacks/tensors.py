"""Masked and ragged tensor operations that never sync.

Over the vocabulary they use only operators that an NPU has on its AI core, which rules out
scatters, indexed assignments, shifts and sums of int32. Each operator is a launch in every step,
so integers are masked by a product: ``where`` takes a second launch for a scalar.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from vllm_fl.ops.tensors import upload

has_index_add = True
"""Whether to use ``index_add_``. A device on which it fails its trial turns this off."""


def segments(starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each of ``size`` items, its segment, its offset there, and whether it is in one.

    ``starts`` holds where each segment begins, and then where the last one ends.
    """
    items = torch.arange(size, dtype=starts.dtype, device=starts.device)
    segment = passed(starts[None, 1:-1], size)[0]
    return segment, items - starts[segment], items < starts[-1]


def passed(bounds: Tensor, size: int) -> Tensor:
    """Return ``[rows, size]``: how many of a row's bounds are at or below each index.

    ``searchsorted`` would give the same, but an NPU runs that on its slow AI CPU.
    """
    counts = torch.zeros(len(bounds), size + 1, dtype=torch.float32, device=bounds.device)
    places = bounds.clamp(0, size)
    if len(bounds) > 1:
        places = row_numbers(bounds) * (size + 1) + places
    _add(counts.view(-1), places.flatten(), counts.new_ones(places.numel()))
    return counts[:, :size].cumsum(1).int()


def gather(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """``table[rows, columns]``, with columns out of range clamped for the caller to mask."""
    # An NPU takes indices of different shapes to its AI CPU.
    return table[torch.broadcast_tensors(rows, _clamped(table, columns))]


def take(table: Tensor, columns: Tensor) -> Tensor:
    """``table.gather(1, columns)``, for a table as wide as the vocabulary. It clamps likewise."""
    flat, places = _flat(table, row_numbers(columns), _clamped(table, columns))
    return flat.index_select(0, places.flatten()).view(places.shape)


def add_at(table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    """``table[rows, columns] += values``, also where a place comes up several times.

    Columns out of range are passed over: not every vLLM checks the token ids of a request.
    """
    inside = _clamped(table, columns)  # or it would reach another request's row
    flat, places = _flat(table, rows, inside)
    values = values.to(table.dtype).expand(places.shape)
    _add(flat, places.flatten(), values.masked_fill(inside != columns, 0).flatten())


def _add(flat: Tensor, places: Tensor, values: Tensor) -> None:
    if has_index_add:
        flat.index_add_(0, places, values)
    else:
        flat.index_put_((places,), values, accumulate=True)


def outside(table: Tensor, columns: Tensor) -> Tensor:
    """Return a mask of the columns that are out of the table's range."""
    return _clamped(table, columns) != columns


def _clamped(table: Tensor, columns: Tensor) -> Tensor:
    return columns.clamp(0, table.shape[1] - 1)


def row_numbers(table: Tensor) -> Tensor:
    """Return the table's row indices, as a column."""
    return torch.arange(len(table), device=table.device)[:, None]


def _flat(table: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    step, across = table.stride()
    span = (len(table) - 1) * step + (table.shape[1] - 1) * across + 1
    offsets = columns if across == 1 else columns * across
    return table.as_strided((span,), (1,)), rows.long() * step + offsets


def assign_where(target: Tensor, mask: Tensor, values: Tensor) -> None:
    """``target[mask] = values[mask]``, without a sync."""
    target.copy_(torch.where(mask, values, target))


def scatter_where(target: Tensor, index: tuple[Tensor, ...], mask: Tensor, values: Tensor) -> None:
    """Integer ``target[index] = values`` where the mask holds.

    It adds differences, so that masked entries may share a place with a written one.
    """
    difference = (values - target[index]) * mask
    target.index_put_(index, difference.to(target.dtype), accumulate=True)


def first(count: Tensor, width: int) -> Tensor:
    """A ``[rows, width]`` mask of each row's first ``count`` columns."""
    return torch.arange(width, device=count.device) < count[:, None]


def membership(ids: Tensor, listed: Tensor, vocab_size: int) -> Tensor:
    """A ``[rows, vocab_size]`` mask of each row's listed ids."""
    hits = torch.zeros(len(ids), vocab_size, dtype=torch.float32, device=ids.device)
    add_at(hits, row_numbers(ids), ids, listed)
    return hits > 0


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """The first ``count`` bits of each row of int32 words, lowest first."""
    if (missing := -(-count // 32) - words.shape[1]) > 0:
        words = torch.nn.functional.pad(words, (0, missing))
    return ((words[:, :, None] & bit_values(words.device)) != 0).flatten(1)[:, :count]


@cache
def bit_values(device: torch.device) -> Tensor:
    """Return the 32 words with one bit set. An NPU would run shifts on its slow AI CPU."""
    return upload(1 << torch.arange(32, dtype=torch.int32, device="cpu"), device)


def known_all_false(mask: Tensor) -> bool:
    """Whether a mask is on the CPU and all false. Elsewhere, looking would sync."""
    return mask.is_cpu and not mask.any()


def highest(values: Tensor) -> tuple[Tensor, Tensor]:
    """``values.max(dim=-1)``, through numpy on the CPU, where torch does not vectorize it."""
    if not values.is_cpu:
        return values.max(dim=-1)
    places = torch.from_numpy(values.numpy().argmax(axis=-1))
    return values.gather(-1, places[..., None])[..., 0], places


def known_max(values: Tensor, bound: int) -> int:
    """Return the maximum of a CPU tensor. For any other, return ``bound`` to avoid a sync."""
    return int(values.max()) if values.is_cpu else bound


def require(condition: bool, feature: str) -> None:
    """Raise ``NotImplementedError`` that names ``feature``, unless ``condition`` holds."""
    if not condition:
        raise NotImplementedError(f"vllm-fl's torch kernels do not cover {feature}")
