"""Splits a step into the batches that Ascend's attention operators take, without a device sync."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.tensors import upload

_MOST_REQUESTS = 2000  # the 310P's limit
_FREE_PADDING = 32


class Run(NamedTuple):
    """One request's queries in a step.

    Its context starts at the first block that any of them sees.
    """

    request: int
    first_token: int
    queries: int
    first_block: int
    blocks: int
    keys: int


class Batch:
    """The requests of one attention call, with their block table and lengths."""

    def __init__(self, runs: list[Run], step: AttentionMetadata, spacing: int = 1) -> None:
        self.runs = runs
        self.queries = [run.queries for run in runs]
        self.keys = [run.keys for run in runs]
        self.device = step.block_table.device
        columns: tuple[Tensor, ...] = torch.tensor(runs, device="cpu").split(1, dim=1)
        request, self._first_token, self._queries, first_block, blocks, self._keys = columns
        entries = first_block + torch.minimum(_count(int(blocks.max())), blocks - 1)
        table = step.block_table[
            tuple(upload(x, self.device) for x in (request.expand_as(entries), entries))
        ]
        self.table = (table * spacing).int()

    @cached_property
    def tokens(self) -> slice | Tensor:
        """The step's rows that hold the queries."""
        rows = (self._first_token + _count(max(self.queries)))[self._is_query(max(self.queries))]
        first = int(rows[0])
        if rows.equal(first + _count(len(rows))):
            return slice(first, first + len(rows))
        return upload(rows, self.device)

    def positions(self) -> Tensor:
        """Each query's position within its context, as a CPU tensor."""
        width = max(self.queries)
        return (self._keys - self._queries + _count(width))[self._is_query(width)]

    def padding(self, width: int) -> tuple[Tensor, Tensor]:
        """Return row indices that pad the queries to ``[requests, width]``, and ones to unpad."""
        rows = self._first_token + torch.minimum(_count(width), self._queries - 1)
        real = self._is_query(width).flatten().nonzero().flatten()
        return upload(rows, self.device), upload(real, self.device)

    def _is_query(self, width: int) -> Tensor:
        return _count(width) < self._queries


def lengths(values: list[int]) -> Tensor:
    """Return sequence lengths as the int32 CPU tensor that ATB's operators take."""
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def _count(end: int) -> Tensor:
    return torch.arange(end, device="cpu")


def in_pages(step: AttentionMetadata, size: int) -> AttentionMetadata:
    """Return the step's metadata with each KV cache block split into pages of ``size`` tokens."""
    if size == step.block_size:
        return step
    if (key := ("pages", size)) not in step.prepared:
        count, blocks = step.block_size // size, step.block_table[: len(step.lengths), :, None]
        table = blocks * count + torch.arange(count, dtype=blocks.dtype, device=blocks.device)
        paged = AttentionMetadata(
            step.query_starts, step.lengths, table.flatten(1), size, step.slots
        )
        paged.has_stale_states, paged.graph_inputs = step.has_stale_states, step.graph_inputs
        step.prepared[key] = paged
    found: AttentionMetadata = step.prepared[key]
    return found


def clear_new_blocks(step: AttentionMetadata, cache: Tensor) -> None:
    """Zero the cache blocks that this step starts and does not fill.

    They may hold an old Mamba state. The operators load whole blocks, and an attention weight of
    zero does not hide a NaN.
    """
    if not step.has_stale_states:
        return
    if "entered" not in step.prepared:
        ends = [
            (run.request, run.blocks - 1)
            for runs in split(step, None)
            for run in runs
            if 0 < run.keys % step.block_size <= run.queries
        ]
        step.prepared["entered"] = None
        if ends:
            places = upload(torch.tensor(ends, device="cpu").T, cache.device)
            step.prepared["entered"] = step.block_table[places.unbind()].long()
    if (blocks := step.prepared["entered"]) is not None:
        cache.index_copy_(0, blocks, cache.new_zeros(len(blocks), *cache.shape[1:]))


def image_rows(step: AttentionMetadata) -> list[range]:
    """Return the step's token rows for each image that has bidirectional attention."""
    found = []
    for request, images in (step.mm_prefix_range or {}).items():
        for first, last in images if request < len(step.lengths) else ():
            start, stop = step.query_starts[request : request + 2]
            shift = stop - step.lengths[request]
            found.append(range(max(start, first + shift), min(stop, last + shift + 1)))
    return [rows for rows in found if rows]


def split(step: AttentionMetadata, window: int | None) -> tuple[list[Run], list[Run]]:
    """Split a step into plain decodes, which see their whole context, and runs that need a mask."""
    plain: list[Run] = []
    masked: list[Run] = []
    for request, length in enumerate(step.lengths):
        start, stop = step.query_starts[request : request + 2]
        queries = min(stop - start, length)  # a warm-up batch may claim more
        if queries <= 0:
            continue
        first_key = 0 if window is None else max(0, length - queries - window + 1)
        first_block = first_key // step.block_size
        keys = length - first_block * step.block_size
        run = Run(request, start, queries, first_block, -(-keys // step.block_size), keys)
        (plain if queries == 1 and keys <= (window or keys) else masked).append(run)
    return plain, masked


def packed(runs: list[Run], most_blocks: float = math.inf) -> Iterator[list[Run]]:
    """Yield the runs in groups of at most as many requests as one call takes.

    The fused operator also wants no more blocks in a batch than the cache has, which requests
    that share a prefix could exceed.
    """
    batch: list[Run] = []
    blocks = 0
    for run in runs:
        if batch and (len(batch) == _MOST_REQUESTS or blocks + run.blocks > most_blocks):
            yield batch
            batch, blocks = [], 0
        batch.append(run)
        blocks += run.blocks
    if batch:
        yield batch


def alike(runs: list[Run], most_blocks: int) -> Iterator[list[Run]]:
    """Like ``packed``, in groups that are cheap to pad to one query length."""
    batch: list[Run] = []
    for run in sorted(runs, key=lambda run: -run.queries):
        longest = batch[0].queries if batch else run.queries
        wasteful = longest - run.queries > max(_FREE_PADDING, longest // 4)
        # Decodes never join a prefill's batch: with many of them, even short padding is costly.
        if wasteful or run.queries == 1 < longest:
            yield from packed(batch, most_blocks)
            batch = []
        batch.append(run)
    yield from packed(batch, most_blocks)
