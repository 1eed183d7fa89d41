"""Splits a step into batches for a recurrent operator, and loads and stores their states.

With prefix caching, a request's state moves on to a new block as its tokens do. vLLM would first
copy it there. We read it from the old block and write it to the new one, so no copy is needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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


def plan(
    query_starts: list[int],
    lengths: list[int],
    block_table: Tensor,
    block_size: int | None,
    every_block: bool,
) -> MambaMetadata:
    """Split a step into batches. Without a ``block_size``, each request keeps one block.

    ``every_block`` is for a prefix cache that expects a state at the end of each block. Otherwise
    vLLM's scheduler ends a chunk where it wants one.
    """
    decodes: list[_Run] = []
    batches = []
    for request, length in enumerate(lengths):
        start, stop = query_starts[request : request + 2]
        stop = min(stop, start + length)  # a warm-up batch may claim more
        for run in _runs(request, start, length - stop + start, length, block_size, every_block):
            if stop - start == 1 and not run.is_first:
                decodes.append(run)
            else:
                batches.append([run])
    batches = [decodes, *batches] if decodes else batches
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
    return MambaMetadata(planned, query_starts[-1])


def _runs(
    request: int, token: int, position: int, length: int, block_size: int | None, every_block: bool
) -> Iterator[_Run]:
    def column(end: int) -> int:
        return max(0, end - 1) // block_size if block_size else 0

    source = column(position)
    while position < length:
        end = min(length, position + _MOST_TOKENS)
        if every_block and block_size:
            end = min(end, (position // block_size + 1) * block_size)
        target = column(end if every_block else length)
        yield _Run(request, token, source, target, end - position, position == 0)
        token, position, source = token + end - position, end, target
