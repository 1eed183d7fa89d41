"""The attention kernel for a chunk of a prefill: FlashAttention, on the paged KV cache in place.

A vector's lanes hold different queries. So the softmax needs no sums across lanes, and keys and
values are broadcast from where they lie.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_fl.devices.cpu import openmp
from vllm_fl.devices.cpu.openmp import HAS_AVX512, LANES, LONG, floats, integers, vector_at

_QUERIES = 2 * LANES
_ROWS = 8 if HAS_AVX512 else 4  # it divides every head size that the kernel is given
_KEYS = 64
_LOWEST_SCORE = np.float32(-1e30)  # finite, so that the difference of two is no NaN


def build() -> openmp.Compiled:
    """Return the kernel."""
    return _attend


@intrinsic
def _tile(_: Any, cache: Any, rows: Any, columns: Any, count: Any, x: Any, y: Any) -> Any:
    """For each row: ``y[r] += sum(cache[rows[r] + columns[c]] * x[c] for c in range(count))``.

    ``x[c]`` and ``y[r]`` hold a value for each query.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        cache, rows, columns, count, x, y = args
        starts = [b.gep(cache, [b.load(b.gep(rows, [LONG(row)]))]) for row in range(_ROWS)]
        places = [vector_at(b, y, first) for first in range(0, _ROWS * _QUERIES, LANES)]
        totals = [cgutils.alloca_once_value(b, b.load(place, align=4)) for place in places]
        with cgutils.for_range(b, count) as loop:
            column = b.load(b.gep(columns, [loop.index]))
            given = b.gep(x, [b.mul(loop.index, LONG(_QUERIES))])
            inputs = [b.load(vector_at(b, given, first), align=4) for first in (0, LANES)]
            factors = (openmp.emit_splat(b, b.load(b.gep(start, [column]))) for start in starts)
            pairs = ((factor, some) for factor in factors for some in inputs)
            for total, pair in zip(totals, pairs, strict=True):
                openmp.emit_fma(b, total, *pair)
        for total, place in zip(totals, places, strict=True):
            b.store(b.load(total), place, align=4)

    return numba.void(cache, rows, columns, count, x, y), emit


@openmp.inlined
def _weigh(scores: Any, count: int, distance: int, window: int, state: Any) -> None:
    """Turn the scores of ``count`` keys into softmax weights, relative to the top score so far.

    The first query is ``distance`` after the first key. ``state`` has three values for each query:
    its top score, its sum of weights, and the factor by which its earlier sums must shrink.
    """
    tops, totals, shrinks = 0, _QUERIES, 2 * _QUERIES
    for query in range(_QUERIES):
        state[shrinks + query] = state[tops + query]
    for key in range(count):
        for query in range(_QUERIES):
            back = np.int32(np.int32(distance - key) + np.int32(query))
            is_seen = (back >= np.int32(0)) & (back < np.int32(window))
            score = scores[key * _QUERIES + query] if is_seen else np.float32(-np.inf)
            scores[key * _QUERIES + query] = score
            state[tops + query] = score if score > state[tops + query] else state[tops + query]
    for query in range(_QUERIES):
        state[shrinks + query] = openmp.exp(state[shrinks + query] - state[tops + query])
        state[totals + query] *= state[shrinks + query]
    for key in range(count):
        for query in range(_QUERIES):
            score = scores[key * _QUERIES + query]
            weight = openmp.exp(score - state[tops + query])
            weight = np.float32(0) if score == np.float32(-np.inf) else weight
            scores[key * _QUERIES + query] = weight
            state[totals + query] += weight


_SCORES, _STATE, _PLACES = _KEYS * _QUERIES, 3 * _QUERIES, 2 * _KEYS


@openmp.inlined
def _attend_block(cache: Any, places: Any, span: Any, window: int, head: Any, state: Any) -> None:
    """Attend with a block of one head's queries, whose first and last key ``span`` gives.

    ``head`` holds the queries and the weighted sums of values, each ``[size, queries]``, and the
    offsets ``arange(2 * size)`` within a slot of the cache.
    """
    (position, last), (queries, sums, features) = span, head
    size = len(queries)
    room, keys = openmp.on_stack(_SCORES), openmp.on_stack(_PLACES)
    scores = floats(room, 0)
    for first in range(max(position - window + 1, 0), last + 1, _KEYS):
        count = min(_KEYS, last + 1 - first)
        for key in range(_KEYS):  # padding repeats the last key
            integers(keys, 0)[key] = places[min(first + key, last)]
        for each in range(_SCORES):
            scores[each] = 0
        for key in range(0, count, _ROWS):
            x, y = floats(queries.ctypes.data, 0), floats(room, key * _QUERIES)
            _tile(cache, integers(keys, key), integers(features.ctypes.data, 0), size, x, y)
        _weigh(scores, count, position - first, window, state)
        for feature in range(size):
            for query in range(_QUERIES):
                sums[feature, query] *= state[2 * _QUERIES + query]
        for feature in range(0, size, _ROWS):
            rows = integers(features.ctypes.data, size + feature)  # a value follows its key
            y = floats(sums.ctypes.data, feature * _QUERIES)
            _tile(cache, rows, integers(keys, 0), count, scores, y)


@openmp.Compiled
def _attend(
    query: int,
    query_token: int,
    query_head: int,
    output: int,
    output_token: int,
    output_head: int,
    pages: int,
    pages_head: int,
    group: int,
    scoring: int,
    heads: int,
    tokens: int,
    size: int,
    places: int,
    keys: int,
    window: int,
) -> None:
    """The queries belong to the last ``tokens`` keys. The rest is as in ``paged_attention``."""
    queries, sums = np.empty((size, _QUERIES), np.float32), np.empty((size, _QUERIES), np.float32)
    state, scale = floats(openmp.on_stack(_STATE), 0), floats(scoring, 0)[0]
    features, blocks = np.arange(2 * size), -(-tokens // _QUERIES)
    chunk = openmp.first_chunk(heads * blocks, heads * blocks)
    while len(chunk):
        for index in chunk:
            head, first = index // blocks, index % blocks * _QUERIES
            count = min(_QUERIES, tokens - first)
            for lane in range(_QUERIES):
                x = floats(query, (first + min(lane, count - 1)) * query_token + head * query_head)
                state[lane], state[_QUERIES + lane] = _LOWEST_SCORE, 0
                for feature in range(size):
                    queries[feature, lane], sums[feature, lane] = x[feature] * scale, 0
            position = keys - tokens + first
            cache, span = (
                floats(pages, head // group * pages_head),
                (position, position + count - 1),
            )
            _attend_block(
                cache, integers(places, 0), span, window, (queries, sums, features), state
            )
            for lane in range(count):
                y = floats(output, (first + lane) * output_token + head * output_head)
                for feature in range(size):
                    y[feature] = sums[feature, lane] / state[_QUERIES + lane]
        chunk = openmp.next_chunk()
