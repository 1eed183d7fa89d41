"""Cuts one engine step into dense attention calls. Planned once, and shared by the layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

# These two bound the memory of one call: its mask, and the keys that it gathers.
_QUERY_CHUNK = 512
_BATCH_KEYS = 16_384
# Padding this short costs less than one more call.
_FREE_PADDING = 32


@dataclass(frozen=True)
class _Piece:
    """Consecutive queries of one request, and the keys that any of them sees."""

    request: int
    first_token: int
    """Where its queries start in the step's batch."""

    queries: int
    first_key: int
    end: int
    """One past the position of its last query, and so of its last key."""

    @property
    def keys(self) -> int:
        return self.end - self.first_key


@dataclass(frozen=True)
class Call:
    """Requests that attend together: several that decode, or a chunk of one that prefills."""

    tokens: slice | torch.Tensor
    """The rows of the batch that hold its queries."""

    slots: torch.Tensor
    """``[requests, keys]``"""

    distance: torch.Tensor
    """``[requests, 1, queries, keys]``: a query's position minus a key's."""

    visible: torch.Tensor | None
    """Shaped like ``distance``; ``None`` where every query sees every key."""

    queries: int
    derived: dict[Any, Any] = field(default_factory=dict)
    """What the first layer worked out, for the others."""


@dataclass
class Step:
    """Attention metadata. Lengths are host values, so planning never waits for the device."""

    query_starts: list[int]
    lengths: list[int]
    block_table: torch.Tensor
    block_size: int
    slots: torch.Tensor
    """Where each token's key goes. Padding goes to slot 0, in the block that no request owns."""

    _calls: dict[int | None, list[Call]] = field(default_factory=dict)

    @cached_property
    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots, as blocks and offsets."""
        return self.slots // self.block_size, self.slots % self.block_size

    def calls(self, window: int | None) -> list[Call]:
        # Layers with and without a window share a step when the hybrid cache manager is off.
        if window not in self._calls:
            batches = _batches(list(self._pieces(window)))
            self._calls[window] = [self._call(batch, window) for batch in batches]
        return self._calls[window]

    def _pieces(self, window: int | None) -> Iterator[_Piece]:
        for request, length in enumerate(self.lengths):
            start, stop = self.query_starts[request : request + 2]
            # A warm-up batch may claim more queries than the request has tokens.
            stop = min(stop, start + length)
            for token in range(start, stop, _QUERY_CHUNK):
                queries = min(_QUERY_CHUNK, stop - token)
                position = length - (stop - token)
                first_key = 0 if window is None else max(0, position - window + 1)
                yield _Piece(request, token, queries, first_key, position + queries)

    def _call(self, batch: list[_Piece], window: int | None) -> Call:
        device = self.block_table.device
        queries, keys = batch[0].queries, max(piece.keys for piece in batch)
        rows = [(p.request, p.first_token, p.first_key, p.end) for p in batch]
        columns = torch.tensor(rows, device="cpu").to(device, non_blocking=True)
        request, first_token, first_key, end = columns.split(1, dim=1)

        key_positions = first_key + torch.arange(keys, device=device)
        # Padding repeats the last key: a stale slot might hold a NaN, which no mask hides.
        stored = torch.minimum(key_positions, end - 1)
        blocks = self.block_table[request, stored // self.block_size]
        slots = blocks.long() * self.block_size + stored % self.block_size

        query_positions = end - queries + torch.arange(queries, device=device)
        distance = (query_positions[:, :, None].int() - key_positions[:, None, :].int())[:, None]
        visible = None
        if queries > 1 or any(piece.keys < keys for piece in batch):
            visible = distance >= 0
            if window is not None:
                visible &= distance < window

        first = batch[0].first_token
        in_a_row = all(p.first_token == first + i for i, p in enumerate(batch))
        tokens = slice(first, first + len(batch) * queries) if in_a_row else first_token.flatten()
        return Call(tokens, slots, distance, visible, queries)


def _batches(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Each prefill chunk alone, and decodes of similar length together."""
    yield from ([piece] for piece in pieces if piece.queries > 1)
    batch: list[_Piece] = []
    for piece in sorted((p for p in pieces if p.queries == 1), key=lambda p: -p.keys):
        if batch and not _fits(piece, batch):
            yield sorted(batch, key=lambda p: p.first_token)
            batch = []
        batch.append(piece)
    if batch:
        yield sorted(batch, key=lambda p: p.first_token)


def _fits(piece: _Piece, batch: list[_Piece]) -> bool:
    longest = batch[0].keys
    padding_is_cheap = longest - piece.keys <= max(_FREE_PADDING, longest // 4)
    return padding_is_cheap and (len(batch) + 1) * longest <= _BATCH_KEYS
