"""Paged attention against the textbook formula, on mixed batches over a dirty cache."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import VllmConfig, set_current_vllm_config

from vllm_fl.devices.cpu.device import CPU
from vllm_fl.layers.attention import TorchAttention
from vllm_fl.ops import OpManager
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.policy import Policy

pytestmark = pytest.mark.vllm

HEADS, KV_HEADS, SIZE, BLOCK, BLOCKS_EACH = 4, 2, 8, 16, 48
SLOPES = [0.5, 0.25, 0.1, 0.01]
REQUESTS = st.tuples(st.integers(0, 200), st.sampled_from([1, 1, 1, 2, 17, 530]))


def build(kind, *args):
    manager = OpManager(CPU(), torch.device("cpu"), policy=Policy(prefer=kind, trial=False))
    config = VllmConfig()
    with set_current_vllm_config(config), mock.patch("vllm_fl.ops.manager._current", manager):
        attention = TorchAttention(*args)
    assert [choice.backend for choice in manager.choices] == [kind]
    return attention


def textbook(query, key, value, window, cap, slopes):
    key, value = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    scores = scores if cap is None else cap * (scores / cap).tanh()
    distance = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    if slopes:
        scores -= torch.tensor(slopes)[:, None, None] * distance
    scores[:, (distance < 0) | (distance >= (window or len(key)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), value)


@pytest.mark.parametrize("kind", ["reference", "vendor"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    requests=st.lists(REQUESTS, min_size=1, max_size=6),
    window=st.sampled_from([None, 1, 20]),
    cap=st.sampled_from([None, None, 1.5]),
    slopes=st.sampled_from([None, None, SLOPES]),
    slot_major=st.booleans(),
    spread=st.sampled_from([1, 2]),
)
def test_every_batch_equals_the_formula(kind, requests, window, cap, slopes, slot_major, spread):
    torch.manual_seed(0)
    blocks = len(requests) * BLOCKS_EACH
    cache = torch.full(((blocks + 1) * spread, KV_HEADS, BLOCK, 2 * SIZE), torch.nan)
    if slot_major:
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
    cache = cache[spread - 1 :: spread]  # as when other layers' blocks lie in between
    attention = build(kind, HEADS, SIZE, 0.3, KV_HEADS, slopes, window, "auto", cap)
    table = (torch.randperm(blocks) + 1).view(len(requests), -1).int()
    starts, rows, expected = [0], [], []
    for row, (known, new) in zip(table, requests, strict=True):
        query, key, value = (
            torch.randn(new, HEADS, SIZE),
            *torch.randn(2, known + new, KV_HEADS, SIZE),
        )
        places = torch.arange(known + new)
        slots = row[places // BLOCK].long() * BLOCK + places % BLOCK
        if known:
            past = torch.randn(known, HEADS, SIZE)
            step = AttentionMetadata([0, known], [known], row[None], BLOCK, slots[:known])
            attention.forward(None, past, key[:known], value[:known], cache, step, past.clone())
        rows.append((query, key[known:], value[known:], slots[known:]))
        starts.append(starts[-1] + new)
        expected.append(textbook(query, key, value, window, cap, slopes))
    query, key, value, slots = map(torch.cat, zip(*rows, strict=True))

    step = AttentionMetadata(starts, [sum(request) for request in requests], table, BLOCK, slots)
    found = attention.forward(None, query, key, value, cache, step, torch.empty_like(query))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_a_decode_on_the_cpu_allocates_far_less_than_its_keys():
    heads, size, blocks = 2, 128, 100
    cache = torch.randn(blocks + 1, heads, 64, 2 * size)
    table = (torch.randperm(blocks) + 1)[None].int()
    step = AttentionMetadata([0, 1], [blocks * 64], table, 64, table[0, -1:].long() * 64 + 63)
    query, key, value, output = torch.randn(4, 1, heads, size)

    def largest_allocation(kind):
        attention = build(kind, heads, size, 0.3, heads)
        with torch.profiler.profile(profile_memory=True) as profile:
            attention.forward(None, query, key, value, cache, step, output)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation("reference") > cache.nbytes / 2
    assert largest_allocation("vendor") < cache.nbytes / 20


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(1, 100), min_size=1, max_size=5),
    heads=st.sampled_from([(1, 1), (9, 3), (4, 1)]),
    size=st.sampled_from([SIZE, 20, 128]),
    loudness=st.sampled_from([1, 30]),
    threads=st.sampled_from([1, 2, 3, 7]),
)
def test_any_number_of_threads_decode_every_head(lengths, heads, size, loudness, threads):
    torch.manual_seed(0)
    (heads, kv_heads), count = heads, len(lengths)
    cache = torch.randn(7 * count, kv_heads, BLOCK, 2 * size)
    table = torch.randperm(len(cache)).view(count, -1).int()
    step = AttentionMetadata(list(range(count + 1)), lengths, table, BLOCK, torch.zeros(count))
    query = (torch.randn(count, heads + 2, size) * loudness)[:, :heads]  # as split from q, k and v

    def decode(kind):
        attention = build(kind, heads, size, 0.3, kv_heads, *[None] * 4, "decoder", "other layer")
        output = torch.full(query.shape, torch.nan)
        return attention.forward(None, query, None, None, cache, step, output)

    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(decode("vendor"), decode("reference"), atol=1e-3, rtol=1e-4)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("block", [-1, 2])
def test_a_block_outside_the_cache_raises(block):
    cache = torch.zeros(2, KV_HEADS, BLOCK, 2 * SIZE)
    step = AttentionMetadata(
        [0, 1], [BLOCK + 1], torch.tensor([[block, 1]]), BLOCK, torch.tensor([BLOCK])
    )
    query, key = torch.ones(1, HEADS, SIZE), torch.ones(1, KV_HEADS, SIZE)
    attention = build("vendor", HEADS, SIZE, 0.3, KV_HEADS)
    with pytest.raises(IndexError, match="but the KV cache has 2"):
        attention.forward(None, query, key, key, cache, step, query.clone())


def test_a_cache_that_the_kernel_cannot_read_changes_the_choice_on_record():
    cache = torch.zeros(2, KV_HEADS, 2 * SIZE, BLOCK).mT
    step = AttentionMetadata([0, 1], [1], torch.tensor([[1]]), BLOCK, torch.tensor([BLOCK]))
    query, key = torch.ones(1, HEADS, SIZE), torch.full((1, KV_HEADS, SIZE), 3.0)
    attention = build("vendor", HEADS, SIZE, 0.3, KV_HEADS)
    before = attention._cache._manager.digest()
    assert (attention.forward(None, query, key, key, cache, step, query.clone()) == 3).all()
    (choice,) = attention._cache._manager.choices
    assert (choice.backend, "side by side" in choice.notes["vendor"]) == ("reference", True)
    assert attention._cache._manager.digest() != before
