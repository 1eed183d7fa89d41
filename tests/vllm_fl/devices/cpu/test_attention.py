"""The CPU's attention kernels give the results of torch's scaled_dot_product_attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_fl.devices.cpu.attention import InPlacePages
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.pages import Heads

pytestmark = pytest.mark.vllm


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    cached=st.integers(0, 150),
    count=st.integers(1, 150) | st.just(600),
    window=st.none() | st.integers(1, 100),
    spread=st.sampled_from([1, 30]),
    threads=st.integers(1, 3),
)
def test_a_chunk_of_a_prefill(cached, count, window, spread, threads):
    torch.manual_seed(0)
    length, blocks, size = cached + count, torch.randperm(50), 32
    query, stored = torch.randn(count, 4, size) * spread, torch.randn(length, 2, 2 * size)
    positions, cache = torch.arange(length), torch.full((50, 16, 2, 2 * size), torch.nan)
    cache[blocks[positions // 16], positions % 16] = stored
    step = AttentionMetadata([0, count], [length], blocks[None].int(), 16, positions[:0])
    found, pages = torch.empty_like(query), InPlacePages(cache.transpose(1, 2), cache.device)
    torch.set_num_threads(threads)
    try:
        pages.attend(step, query, Heads(4, 0.2, window), found)
    finally:
        torch.set_num_threads(1)
    back = positions[cached:, None] - positions
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (query, *stored.split(size, dim=2))),
        attn_mask=(back >= 0) & (back < (window or length)),
        scale=0.2,
        enable_gqa=True,
    )
    torch.testing.assert_close(found, expected.transpose(0, 1), atol=1e-5 * spread, rtol=0)
