"""Splits a step into batches for a recurrent operator, and loads and stores their states.

With prefix caching, a request's state moves on to a new block as its tokens do. vLLM would first
copy it there. We read it from the old block and write it to the new one, so no copy is needed.

With drafts, each token that may be rejected runs alone, and leaves its state in a block of its own.
The next step goes on from the state of the last token that was kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from vllm_fl.ops.tensors import Rows, take_rows, upload

_MOST_TOKENS = 512  # bounds the memory of one call


class _Run(NamedTuple):
    """Consecutive tokens of one request, and the columns of its block table that hold its state."""

    request: int
    first_token: int
    source: int
    target: int
    tokens: int
    is_first: bool


@dataclass
class StateBatch:
    """The requests of one operator call: all that decode, or one chunk of a prefill."""

    rows: Rows
    requests: int
    sources: Tensor | None
    """The blocks that hold their states; ``None`` at the start of a request."""

    targets: Tensor
    _pieces: dict[tuple[int, int, bool], Tensor] = field(default_factory=dict)

    def take(self, x: Tensor) -> Tensor:
        """Select this batch's rows of ``x``, as ``[requests, tokens, ...]``."""
        return take_rows(x, self.rows).view(self.requests, -1, *x.shape[1:])

    def advance(
        self,
        operator: Callable[..., tuple[Tensor, Tensor]],
        arguments: Sequence[object],
        cache: Tensor,
        shape: Sequence[int],
    ) -> Tensor:
        """Call the operator with the states as its last argument, and store the new states."""
        # vLLM pads each block, and an NPU would copy the whole of such a strided tensor for each
        # call. So the cache is read as dense pieces, of which a state is several in a row.
        size, stride = math.prod(shape), cache.stride(0)
        unit = math.gcd(size, stride)
        pieces = cache.as_strided((((len(cache) - 1) * stride + size) // unit, unit), (unit, 1))
        if self.sources is None:
            before = cache.new_zeros(self.requests, *shape)
        else:
            places = self._places(size // unit, stride // unit, writing=False)
            before = pieces.index_select(0, places).view(self.requests, *shape)
        result, after = operator(*arguments, before)
        places = self._places(size // unit, stride // unit, writing=True)
        pieces.index_copy_(0, places, after.reshape(-1, unit))
        return result

    def _places(self, count: int, stride: int, writing: bool) -> Tensor:
        if (key := (count, stride, writing)) not in self._pieces:
            blocks = self.targets if writing or self.sources is None else self.sources
            offsets = torch.arange(count, device=blocks.device)
            self._pieces[key] = (blocks[:, None] * stride + offsets).flatten()
        return self._pieces[key]


@dataclass
class MambaMetadata:
    """A step's metadata for Mamba-style layers. The layers of a KV cache group share it."""

    batches: list[StateBatch]
    tokens: int
    on_use: Callable[[], None] | None = None
    """To be called if the step runs. A drafter has metadata built that no layer uses."""


class DraftStates:
    """Where the states lie that a request may go on from, if some of its drafts are rejected.

    They are in the ``count`` spare blocks that vLLM appends to its block table.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.blocks: dict[int, dict[int, int]] = {}
        """By the block that vLLM expects a state in, and by length: the block that holds it."""
        _draft_states.add(self)


_draft_states: WeakSet[DraftStates] = WeakSet()


def forget_drafts(blocks: Iterable[int]) -> None:
    """Note that vLLM has copied another state into these blocks."""
    for block, states in product(blocks, _draft_states):
        states.blocks.pop(block, None)


def plan(
    query_starts: list[int],
    lengths: list[int],
    block_table: Tensor,
    block_size: int | None,
    every_block: bool,
    drafts: DraftStates | None = None,
) -> MambaMetadata:
    """Split a step into batches. Without a ``block_size``, each request keeps one block.

    ``every_block`` is for a prefix cache that expects a state at the end of each block. Otherwise
    vLLM's scheduler ends a chunk where it wants one.
    """
    decodes: list[_Run] = []
    batches = []
    later: list[list[_Run]] = [[] for _ in range(drafts.count if drafts else 0)]
    table = block_table[: len(lengths)].tolist() if drafts else []
    moved: dict[int, dict[int, int]] = {}
    for request, length in enumerate(lengths):
        start, stop = query_starts[request : request + 2]
        stop = min(stop, start + length)  # a warm-up batch may claim more
        span = request, start, length - stop + start, length, block_size, every_block
        runs = list(_runs(*span))
        if drafts and runs:
            runs, singles, places = _with_drafts(drafts, table[request], *span)
            moved |= places
            for batch, run in zip(later, singles, strict=False):
                batch.append(run)
        for run in runs:
            if len(runs) == run.tokens == 1 and not run.is_first:
                decodes.append(run)
            else:
                batches.append([run])
    batches = list(filter(None, [decodes, *batches, *later]))
    if not batches:
        return MambaMetadata([], 0)

    columns = torch.tensor([run[:4] for batch in batches for run in batch], device="cpu")
    request_numbers, first_tokens, *ends = upload(columns.T, block_table.device)
    sources, targets = (block_table[request_numbers, column].long() for column in ends)
    planned, done = [], 0
    for batch in batches:
        ours, first = slice(done, done + len(batch)), batch[0]
        rows: Rows = first_tokens[ours]
        if batch[-1].first_token - first.first_token == len(batch) - 1:
            rows = slice(first.first_token, first.first_token + len(batch) * first.tokens)
        planned.append(
            StateBatch(rows, len(batch), None if first.is_first else sources[ours], targets[ours])
        )
        done = ours.stop
    on_use = partial(drafts.blocks.update, moved) if drafts else None
    return MambaMetadata(planned, query_starts[-1], on_use)


def _with_drafts(
    drafts: DraftStates,
    blocks: list[int],
    request: int,
    token: int,
    position: int,
    length: int,
    block_size: int | None,
    every_block: bool,
) -> tuple[list[_Run], list[_Run], dict[int, dict[int, int]]]:
    """Return a request's first runs, one for each token that may be a draft, and their blocks."""
    column = partial(_column, block_size)
    sure = max(position + 1, length - drafts.count)
    runs = list(_runs(request, token, position, sure, block_size, every_block))
    places: dict[int, dict[int, int]] = {blocks[column(length)]: {}}
    if every_block:
        places |= {blocks[run.target]: {} for run in runs}
    targets = []
    for spare, end in enumerate(range(sure, length), column(length) + 1):
        others = places.setdefault(blocks[column(end)], {})
        # The prefix cache wants a full block's state in that block, which a long chunk skips.
        is_there = every_block or (position and column(end) == column(position))
        if is_there and column(end) < column(end + 1):
            targets.append(column(end))
        else:
            targets.append(spare)
            others[end] = blocks[spare]
    targets.append(column(length))

    home = blocks[column(position)]
    source = blocks.index(drafts.blocks.get(home, {}).get(position, home)) if position else 0
    for at, run in enumerate(runs):
        target = run.target if every_block and run is not runs[-1] else targets[0]
        runs[at], source = run._replace(source=source, target=target), target
    steps = enumerate(pairwise(targets), token + sure - position)
    return runs, [_Run(request, at, *ends, 1, False) for at, ends in steps], places


def _column(block_size: int | None, length: int) -> int:
    """The column of the block table in which vLLM expects the state after this many tokens."""
    return max(0, length - 1) // block_size if block_size else 0


def _runs(
    request: int, token: int, position: int, length: int, block_size: int | None, every_block: bool
) -> Iterator[_Run]:
    column = partial(_column, block_size)
    source = column(position)
    while position < length:
        end = min(length, position + _MOST_TOKENS)
        if every_block and block_size:
            end = min(end, (position // block_size + 1) * block_size)
        target = column(end if every_block else length)
        yield _Run(request, token, source, target, end - position, position == 0)
        token, position, source = token + end - position, end, target
