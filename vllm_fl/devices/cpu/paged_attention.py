"""The paged attention kernel for decodes: one pass over the KV cache, with online softmax."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import floats, integers

# Keys that every head visits before the next ones are read.
_CHUNK = 32
_LINE = 16  # values in a line of the processor's cache


def build(size: int) -> tuple[openmp.Compiled, openmp.Compiled]:
    """Return the attention kernel and the cache writer. A fixed head size lets loops unroll."""
    return _kernel(size), _write


@openmp.Compiled
def _write(
    keys: int,
    values: int,
    pages: int,
    tokens: int,
    heads: int,
    size: int,
    key_token: int,
    key_head: int,
    value_token: int,
    value_head: int,
    block_size: int,
    pages_block: int,
    pages_head: int,
    pages_slot: int,
    slot_mapping: int,
) -> None:
    slots = integers(slot_mapping, 0)
    for token in openmp.share(tokens):
        block, offset = divmod(slots[token], block_size)
        for head in range(heads):
            key = floats(keys, token * key_token + head * key_head)
            value = floats(values, token * value_token + head * value_head)
            place = block * pages_block + head * pages_head + offset * pages_slot
            row = floats(pages, place)
            for i in range(size):
                row[i], row[size + i] = key[i], value[i]


@openmp.inlined
def _fetch(stored: int, places: Any, keys: Any, size: int) -> None:
    """Prefetch keys and values. The processor cannot predict the addresses of paged blocks."""
    for key in keys:
        for line in range(0, 2 * size, _LINE):
            openmp.prefetch(floats(stored, places[key] + line))


@openmp.inlined
def _four_rows(chunk: Any, first: int, skipped: int) -> Any:
    """Return pointers to four keys or values.

    Padding repeats the last, as a stale slot may be NaN.
    """
    head, places, count = chunk
    return (
        floats(head, places[first] + skipped),
        floats(head, places[min(first + 1, count - 1)] + skipped),
        floats(head, places[min(first + 2, count - 1)] + skipped),
        floats(head, places[min(first + 3, count - 1)] + skipped),
    )


@openmp.inlined
def _weigh(scores: Any, count: int, distance: int, scoring: Any, top: Any) -> Any:
    """Turn dot products into softmax weights, relative to the highest score so far."""
    scale, cap, slope = scoring
    padded = (count + 7) // 8 * 8  # whole vectors
    if cap:
        for key in range(count):
            scores[key] = math.tanh(scores[key] * scale / cap) * cap / scale
    for key in range(padded):
        scores[key] = scores[key] * scale - slope * np.float32(np.int32(distance - key))
    for key in range(count):
        top = scores[key] if scores[key] > top else top
    total = np.float32(0)
    for key in range(padded):
        scores[key] = openmp.exp(scores[key] - top) if key < count else np.float32(0)
        total += scores[key]
    return top, total


@openmp.inlined
def _add_chunk(
    state: Any, weights: Any, query: Any, chunk: Any, distance: int, scoring: Any, size: int
) -> None:
    """Add a chunk of keys to a head's online softmax.

    ``state`` holds the weighted sum of values, then the sum of weights, then the top score.
    """
    count = chunk[2]
    for k in range(0, count, 4):
        dots = openmp.four_dots(_four_rows(chunk, k, 0), query, size)
        weights[k], weights[k + 1], weights[k + 2], weights[k + 3] = dots
    top, total = _weigh(weights, count, distance, scoring, state[size + 1])
    shrink = openmp.exp(state[size + 1] - top)
    for i in range(size):
        state[i] *= shrink
    state[size], state[size + 1] = state[size] * shrink + total, top
    for k in range(0, count, 4):
        p, q, r, s = _four_rows(chunk, k, size)
        a, b, c, d = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for i in range(size):
            state[i] += a * p[i] + b * q[i] + c * r[i] + d * s[i]


def _kernel(size: int) -> openmp.Compiled:
    """Compile the kernel, which fills rows of ``output`` and checks no index.

    ``query``, ``output``: ``[tokens, heads, size]``, dense within a head.
    ``pages``: ``[blocks, kv_heads, block_size, 2 * size]``, likewise.
    ``scales``: the scale, the soft cap or 0, and then each head's ALiBi slope.
    ``requests``: ``[count, 2]``, each one's token and its number of keys.
    ``places``: for each of those keys in turn, how far into the cache it lies.
    """

    def attend(
        query: int,
        query_token: int,
        query_head: int,
        output: int,
        output_token: int,
        output_head: int,
        pages: int,
        pages_head: int,
        group: int,
        scales: int,
        heads: int,
        requests: int,
        count: int,
        places: int,
        every: int,
    ) -> None:
        scoring = floats(scales, 0)
        weights, states = np.zeros(_CHUNK, np.float32), np.empty((heads, size + 8), np.float32)
        ours = openmp.share(every * heads)  # split the work by keys, not by requests
        start = 0
        for request in range(count):
            token, keys = integers(requests, 2 * request)[0], integers(requests, 2 * request)[1]
            low = max((ours.start - start * heads + keys // 2) // keys, 0)
            high = min((ours.stop - start * heads + keys // 2) // keys, heads)
            for head in range(low, high):
                for i in range(size + 1):
                    states[head, i] = 0
                states[head, size + 1] = -np.inf
            for first in range(0, keys, _CHUNK):
                ahead = start + min(first + _CHUNK, keys)
                for head in range(low, high):
                    stored = pages + 4 * (head // group) * pages_head
                    some = range(ahead + head % group, min(ahead + _CHUNK, every), group)
                    _fetch(stored, integers(places, 0), some, size)
                    _add_chunk(
                        states[head],
                        weights,
                        floats(query, token * query_token + head * query_head),
                        (stored, integers(places, start + first), min(_CHUNK, keys - first)),
                        keys - 1 - first,
                        (scoring[0], scoring[1], scoring[2 + head]),
                        size,
                    )
            for head in range(low, high):
                y = floats(output, token * output_token + head * output_head)
                for i in range(size):
                    y[i] = states[head, i] / states[head, size]
            start += keys

    return openmp.Compiled(attend, size)
