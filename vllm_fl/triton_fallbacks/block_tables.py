"""Fallbacks for the kernels that keep block tables and slot mappings.

Where a kernel takes a table of raw pointers, its fallback takes the list of tensors that the
``runner.pointer-tables`` patch puts there.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.triton_fallbacks.launch import kernel_arguments
from vllm_fl.triton_fallbacks.tensors import (
    assign_where,
    first,
    gather,
    require,
    scatter_where,
    segments,
)

PAD_SLOT = -1


def hold_tensors(self: Any, x: Iterable[Tensor]) -> list[Tensor]:
    """Replaces ``BlockTables._make_ptr_tensor``: keeps the tensors in place of their addresses."""
    return list(x)


@kernel_arguments(ignored="output_stride block_size multi_group")
def apply_write(
    output: Tensor | list[Tensor],
    write_indices: Tensor,
    write_starts: Tensor,
    write_contents: Tensor,
    write_cu_lens: Tensor,
    write_group_ids: Tensor | None = None,
) -> None:
    """Write staged rows into one table, or into one for each KV cache group."""
    bounds = torch.nn.functional.pad(write_cu_lens, (1, 0))
    write, offset, _ = segments(bounds, write_contents.shape[0])
    rows, columns = write_indices[write].long(), write_starts[write] + offset
    if isinstance(output, Tensor):
        output.view(-1)[rows * output.stride(0) + columns] = write_contents
        return
    assert write_group_ids is not None
    for group, table in enumerate(output):
        ours = write_group_ids[write] == group
        places = torch.where(ours, rows * table.stride(0) + columns, 0)
        scatter_where(table.view(-1), (places,), ours, write_contents)


@kernel_arguments(ignored="block_table_strides num_blocks_stride block_size")
def gather_block_tables(
    grid: tuple[int, int],
    batch_idx_to_req_idx: Tensor,
    src_block_table_ptrs: list[Tensor],
    dst_block_table_ptrs: list[Tensor],
    num_blocks: Tensor,
    num_reqs: int,
    mask_sliding_window: bool = False,
    num_computed_tokens: Any = None,
    sliding_window_reach: Any = None,
    block_sizes: Any = None,
) -> None:
    """Collect the block tables of the batch's requests."""
    requests = batch_idx_to_req_idx[:num_reqs]
    tables = zip(src_block_table_ptrs, dst_block_table_ptrs, strict=True)
    for group, (source, target) in enumerate(tables):
        blocks, width = source[requests], source.shape[1]
        if mask_sliding_window:
            reach = sliding_window_reach[group]
            expired = (num_computed_tokens[requests] - reach).clamp(min=0) // block_sizes[group]
            blocks = blocks.masked_fill(first(expired, width) & (reach > 0), 0)
        assign_where(target[:num_reqs], first(num_blocks[group, requests], width), blocks)
        target[num_reqs : grid[1]] = 0


@kernel_arguments(
    ignored="max_num_tokens block_table_strides dcp_sharded slot_mappings_stride cp_rank "
    "cp_interleave pad_id triton_block_size"
)
def compute_slot_mappings(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    pos: Tensor,
    block_table_ptrs: list[Tensor],
    block_sizes: Tensor,
    slot_mappings: Tensor,
    cp_size: int,
    slot_mapping_enabled: Tensor | None = None,
) -> None:
    """Map each token to its KV cache slot, for each KV cache group."""
    require(cp_size == 1, "context parallelism")
    count = min(pos.shape[0], slot_mappings.shape[1])
    batch, _, real = segments(query_start_loc[: idx_mapping.shape[0] + 1], count)
    requests = idx_mapping[batch]
    real &= requests >= 0
    slot_mappings[:, count:] = PAD_SLOT
    for group, table in enumerate(block_table_ptrs):
        mapped = real if slot_mapping_enabled is None else real & slot_mapping_enabled[group]
        slots = slots_of(table, requests, pos[:count], block_sizes[group])
        slot_mappings[group, :count] = torch.where(mapped, slots, PAD_SLOT)


def compute_slot_mapping(
    self: Any, num_reqs: int, query_start_loc: Tensor, positions: Tensor
) -> None:
    """Replaces Model Runner V1's ``BlockTable.compute_slot_mapping``."""
    count = positions.shape[0]
    requests, _, real = segments(query_start_loc[: num_reqs + 1], count)
    slots = slots_of(self.block_table.gpu, requests, positions, self.block_size)
    assign_where(self.slot_mapping.gpu[:count], real, slots)
    self.slot_mapping.gpu[count:] = PAD_SLOT


def slots_of(
    table: Tensor, requests: Tensor, positions: Tensor, block_size: Tensor | int
) -> Tensor:
    """Return the KV cache slot of each pair of request and position."""
    blocks = gather(table, requests, positions // block_size).long()
    return blocks * block_size + positions % block_size
