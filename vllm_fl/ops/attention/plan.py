"""Cuts one engine step into dense attention calls. Planned once, and shared by the layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from vllm_fl.device.copies import upload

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


@dataclass(frozen=True)
class Decodes:
    """Every request that has one query, without padding."""

    requests: torch.Tensor
    """``[requests, 2]``: the row of the batch that holds its query, and its number of keys."""

    slots: torch.Tensor
    """The keys of one request after the other."""

    places: dict[Any, torch.Tensor] = field(default_factory=dict)
    """By a cache's geometry: what the first layer worked out, for the others."""


@dataclass
class Step:
    """Attention metadata. Lengths are host values, so planning never waits for the device."""

    query_starts: list[int]
    lengths: list[int]
    block_table: torch.Tensor
    block_size: int
    slots: torch.Tensor
    """Where each token's key goes. Padding goes to slot 0, in the block that no request owns."""

    prepared: dict[Any, Any] = field(default_factory=dict)
    """What a kernel worked out in the first layer, for the others."""

    # Layers with and without a window share a step when the hybrid cache manager is off.
    _calls: dict[int | None, list[Call]] = field(default_factory=dict)
    _prefills: dict[int | None, list[Call]] = field(default_factory=dict)
    _decodes: dict[int | None, Decodes | None] = field(default_factory=dict)

    @cached_property
    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots, as blocks and offsets."""
        return self.slots // self.block_size, self.slots % self.block_size

    def calls(self, window: int | None) -> list[Call]:
        """The prefills, and then the decodes in padded batches."""
        if window not in self._calls:
            batches = _batches([piece for piece in self._pieces(window) if piece.queries == 1])
            self._calls[window] = self.prefills(window) + [self._call(b, window) for b in batches]
        return self._calls[window]

    def prefills(self, window: int | None) -> list[Call]:
        if window not in self._prefills:
            pieces = [piece for piece in self._pieces(window) if piece.queries > 1]
            self._prefills[window] = [self._call([piece], window) for piece in pieces]
        return self._prefills[window]

    def decodes(self, window: int | None) -> Decodes | None:
        """For a block table on the host."""
        if window not in self._decodes:
            pieces = [piece for piece in self._pieces(window) if piece.queries == 1]
            self._decodes[window] = self._unpadded(pieces) if pieces else None
        return self._decodes[window]

    def _unpadded(self, pieces: list[_Piece]) -> Decodes:
        columns = torch.tensor([(p.first_token, p.keys, p.request, p.end) for p in pieces])
        _, keys, request, end = columns.unbind(1)
        owner = torch.repeat_interleave(keys)
        positions = torch.arange(len(owner)) + (end - keys.cumsum(0))[owner]
        return Decodes(columns[:, :2].contiguous(), self._slots(request[owner], positions))

    def _slots(self, request: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        blocks = self.block_table[torch.broadcast_tensors(request, positions // self.block_size)]
        return blocks.long() * self.block_size + positions % self.block_size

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
        columns = upload(torch.tensor(rows, device="cpu"), device)
        request, first_token, first_key, end = columns.split(1, dim=1)

        key_positions = first_key + torch.arange(keys, device=device)
        # Padding repeats the last key: a stale slot might hold a NaN, which no mask hides.
        slots = self._slots(request, torch.minimum(key_positions, end - 1))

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


def put_rows(output: torch.Tensor, rows: slice | torch.Tensor, values: torch.Tensor) -> None:
    """``output[rows] = values``, which for a tensor of rows takes the 310P's slow AI CPU."""
    if isinstance(rows, slice):
        output[rows] = values
    else:
        output.index_copy_(0, rows, values)


def _batches(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Decodes of similar length together."""
    batch: list[_Piece] = []
    for piece in sorted(pieces, key=lambda p: -p.keys):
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
