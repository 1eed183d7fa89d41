"""Attention metadata: splits one engine step into dense attention calls, once for all layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_fl.ops.tensors import Rows, upload

# These two bound the memory of one call: its mask, and the keys that it gathers.
_QUERY_CHUNK = 512
_BATCH_KEYS = 16_384
# Padding is cheaper than another call while it is at most a share of the longest length. A length
# below _SHORT counts as _SHORT.
_SHORT = 128
_DECODE_PADDING, _ENCODER_PADDING = 1 / 4, 1 / 16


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
    """One dense attention call: several requests that decode, or a chunk of one prefill."""

    tokens: slice | torch.Tensor
    """The rows of the batch that hold its queries."""

    slots: torch.Tensor
    """``[requests, keys]``: the cache slot of each key."""

    distance: torch.Tensor
    """``[requests, 1, queries, keys]``: a query's position minus a key's."""

    visible: torch.Tensor | None
    """Shaped like ``distance``; ``None`` where every query sees every key."""

    queries: int


@dataclass(frozen=True)
class Decodes:
    """The queries for a paged decode kernel, each with the unpadded list of its keys."""

    requests: torch.Tensor
    """``[queries, 2]``: the row of the batch that holds it, and its number of keys."""

    blocks: NDArray[np.int64]
    offsets: NDArray[np.int64]
    """With ``blocks``: where each key is, for one query after the other."""

    places: dict[Any, torch.Tensor] = field(default_factory=dict)
    """The keys' element offsets, cached by the first layer for each cache shape and stride."""


@dataclass(frozen=True)
class GraphInputs:
    """The sequence lengths of a decode step that is captured as a graph, as they are at a replay.

    A row of padding has the length 0.
    """

    on_device: torch.Tensor
    on_host: Callable[[], list[int]]


@dataclass
class AttentionMetadata:
    """One step's attention metadata. Lengths are Python ints, so planning never syncs."""

    query_starts: list[int]
    lengths: list[int]
    block_table: torch.Tensor
    block_size: int
    slots: torch.Tensor
    """Where each token's key goes. Padding goes to slot 0, in the block that no request owns."""

    mm_prefix_range: dict[int, list[tuple[int, int]]] | None = None
    """By request: the first and last position of each image whose tokens all see each other.

    vLLM sets it under this name, and some models clear it for some of their layers.
    """

    has_stale_states: bool = False
    """Whether a new block may hold an old Mamba state, whose bits can read as NaN."""

    graph_inputs: GraphInputs | None = None
    """Set for a capture. ``slots`` is then vLLM's own buffer, in which padding is -1."""

    num_decode_tokens: int = 0
    """vLLM's MLA layer reads it, for context parallelism."""

    prepared: dict[Any, Any] = field(default_factory=dict)
    """A cache for kernels: what the first layer has computed, for the others to reuse."""

    # Layers with and without a window share a step when the hybrid cache manager is off.
    _calls: dict[tuple[int | None, bool], list[Call]] = field(default_factory=dict)
    _prefills: dict[tuple[int | None, bool, int], list[Call]] = field(default_factory=dict)
    _encodings: dict[int | None, list[tuple[Call, Rows]]] = field(default_factory=dict)
    _decodes: dict[tuple[int | None, int], Decodes | None] = field(default_factory=dict)

    @cached_property
    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots, as blocks and offsets."""
        return self.slots // self.block_size, self.slots % self.block_size

    def fits(self, count: int) -> bool:
        """Whether ``slots`` is contiguous int64 and within a cache of ``count`` slots."""
        return self._slots_needed <= count

    @cached_property
    def _slots_needed(self) -> float:
        slots = self.slots
        is_plain = slots.dtype is torch.int64 and slots.is_contiguous() and slots.numel() > 0
        return int(slots.max()) + 1 if is_plain and slots.min() >= 0 else np.inf

    def calls(self, window: int | None) -> list[Call]:
        """Return the prefills, and then the decodes in padded batches."""
        if (kind := (window, bool(self.mm_prefix_range))) not in self._calls:
            batches = _batches([piece for piece in self._pieces(window) if piece.queries == 1])
            self._calls[kind] = self.prefills(window) + [self._call(b, window) for b in batches]
        return self._calls[kind]

    def prefills(self, window: int | None, few: int = 1) -> list[Call]:
        """Return the calls for the chunks that ``decodes`` leaves out."""
        if (kind := (window, bool(self.mm_prefix_range), few)) not in self._prefills:
            pieces = [piece for piece in self._pieces(window) if not _is_light(piece, few)]
            self._prefills[kind] = [self._call([piece], window) for piece in pieces]
        return self._prefills[kind]

    def encodings(self, window: int | None) -> list[tuple[Call, Rows]]:
        """Return the calls for encoder attention, each with the rows that hold its keys."""
        if window not in self._encodings:
            spans = [(start, stop) for start, stop in pairwise(self.query_starts) if start < stop]
            whole = [_Piece(0, start, stop - start, 0, stop - start) for start, stop in spans]
            calls = (self._encode(batch, window) for batch in _batches(whole, _ENCODER_PADDING))
            self._encodings[window] = [call for some in calls for call in some]
        return self._encodings[window]

    def _encode(self, batch: list[_Piece], window: int | None) -> Iterator[tuple[Call, Rows]]:
        """Yield a batch's calls.

        Padding repeats a request's last token, and so that token's result.
        """
        device, length = self.slots.device, max(piece.keys for piece in batch)
        columns = torch.tensor([(p.first_token, p.keys - 1) for p in batch], device="cpu")
        first, last = upload(columns, device).split(1, dim=1)
        positions = torch.arange(length, device=device)
        own = torch.minimum(positions, last)
        rows, start = first + own, batch[0].first_token
        for at in range(0, length, _QUERY_CHUNK):
            end = min(at + _QUERY_CHUNK, length)
            distance = (own[:, None, at:end, None].int() - positions.int()).abs()
            visible = (positions <= last)[:, None, None] if len(batch) > 1 else None
            if window is not None:
                visible = distance < window if visible is None else visible & (distance < window)
            if len(batch) == 1:
                tokens = slice(start + at, start + end)
                yield Call(tokens, rows, distance, visible, end - at), slice(start, start + length)
            else:
                call = Call(rows[:, at:end].flatten(), rows, distance, visible, end - at)
                yield call, rows.flatten()

    def decodes(self, window: int | None, few: int = 1) -> Decodes | None:
        """Return the queries of chunks with at most ``few`` of them.

        The block table must be on the CPU.
        """
        if (window, few) not in self._decodes:
            queries = [
                (piece.first_token + piece.queries - 1 - back, piece.end - back, piece.request)
                for piece in self._pieces(window)
                if _is_light(piece, few)
                for back in range(piece.queries)
            ]
            self._decodes[window, few] = self._unpadded(queries, window) if queries else None
        return self._decodes[window, few]

    def _unpadded(self, queries: list[tuple[int, int, int]], window: int | None) -> Decodes:
        token, end, request = np.array(queries).T
        keys = end if window is None else np.minimum(end, window)
        positions = np.arange(keys.sum()) + (end - keys.cumsum()).repeat(keys)
        columns, offsets = np.divmod(positions, self.block_size)
        blocks = self.block_table.numpy()[request.repeat(keys), columns].astype(np.int64)
        return Decodes(torch.from_numpy(np.stack([token, keys], axis=1)), blocks, offsets)

    def _slots(self, request: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        blocks = self.block_table[torch.broadcast_tensors(request, positions // self.block_size)]
        return blocks.long() * self.block_size + positions % self.block_size

    def _pieces(self, window: int | None) -> Iterator[_Piece]:
        for request, length in enumerate(self.lengths):
            start, stop = self.query_starts[request : request + 2]
            # A warm-up batch may claim more queries than the request has tokens.
            stop = min(stop, start + length)
            position = length - (stop - start)
            while position < length:
                end = position + _QUERY_CHUNK
                for first, last in self._images(request):  # an image stays in one piece
                    end = last + 1 if first < end <= last else end
                end = min(end, length)
                first_key = 0 if window is None else max(0, position - window + 1)
                yield _Piece(request, stop - length + position, end - position, first_key, end)
                position = end

    def _images(self, request: int) -> list[tuple[int, int]]:
        return self.mm_prefix_range.get(request, []) if self.mm_prefix_range else []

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
            for low, high in self._images(batch[0].request) if queries > 1 else ():
                in_image = (low <= query_positions) & (query_positions <= high)
                visible |= in_image[:, None, :, None] & (key_positions <= high)[:, None, None]
            if window is not None:
                visible &= distance < window

        first = batch[0].first_token
        in_a_row = all(p.first_token == first + i for i, p in enumerate(batch))
        tokens = slice(first, first + len(batch) * queries) if in_a_row else first_token.flatten()
        return Call(tokens, slots, distance, visible, queries)


def _batches(pieces: list[_Piece], padding: float = _DECODE_PADDING) -> Iterator[list[_Piece]]:
    """Group chunks of similar context length."""
    batch: list[_Piece] = []
    for piece in sorted(pieces, key=lambda p: -p.keys):
        if batch and not _fits(piece, batch, padding):
            yield sorted(batch, key=lambda p: p.first_token)
            batch = []
        batch.append(piece)
    if batch:
        yield sorted(batch, key=lambda p: p.first_token)


def _fits(piece: _Piece, batch: list[_Piece], padding: float) -> bool:
    longest = batch[0].keys
    padding_is_cheap = longest - piece.keys <= max(_SHORT, longest) * padding
    return padding_is_cheap and (len(batch) + 1) * longest <= _BATCH_KEYS


def _is_light(piece: _Piece, few: int) -> bool:
    """Whether a chunk has so few queries or keys that the decode kernel beats a call of its own."""
    return piece.queries <= few or piece.keys <= few * few
