"""The recurrent operators against transformers' own, and their states across steps and blocks."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from vllm_fl.layers.mamba import batching
from vllm_fl.ops import mamba

pytestmark = pytest.mark.vllm


def arguments(requests, tokens, device="cpu"):
    torch.manual_seed(0)
    query, key = torch.randn(2, requests, tokens, 2, 16, device=device)
    value = torch.randn(requests, tokens, 4, 8, device=device)
    decay, beta = torch.rand(2, requests, tokens, 4, device=device)
    decay = decay * -torch.tensor([1e-3, 0.1, 1, 30], device=device)
    return [query, key, value, decay, beta, torch.randn(requests, 4, 8, 16, device=device)]


@pytest.mark.parametrize("tokens", [1, 2, 5, 64, 65, 200])
@pytest.mark.parametrize("keys", ["unlike", "alike"])
def test_the_gated_delta_rule_equals_transformers(tokens, keys):
    query, key, value, decay, beta, state = arguments(3, tokens)
    if keys == "alike":  # the worst case for solving a chunk at once
        key, beta = key[:, :1] + key / 100, 1 - beta / 100
    shared = (x.repeat_interleave(2, dim=2) for x in (query, key))
    expected, after = torch_recurrent_gated_delta_rule(
        *shared,
        value,
        decay,
        beta,
        initial_state=state.mT.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    found = mamba.gated_delta_rule(query, key, value, decay, beta, state)
    torch.testing.assert_close(found, (expected, after.mT), atol=2e-4, rtol=0)


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_a_prefill_is_no_loop_over_tokens_and_reads_nothing_back():
    """A meta tensor has no value to read."""
    inputs = arguments(1, 512, "meta")
    table = torch.empty(2, 9, dtype=torch.int32, device="meta")
    _, batch = batching.plan([0, 1, 513], [7, 600], table, 128, every_block=False).batches
    cache = torch.empty(9, 600, device="meta")[:, :512]
    with Calls() as calls:
        batch.advance(mamba.gated_delta_rule, inputs[:-1], cache, (4, 8, 16))
    assert 0 < calls.count < 1024


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(
        st.lists(st.sampled_from([1, 1, 2, 15, 16, 530]), min_size=3, max_size=3),
        min_size=1,
        max_size=3,
    ),
    block=st.sampled_from([None, 16, 600]),
    every_block=st.booleans(),
)
def test_a_convolution_in_any_steps_equals_the_whole(steps, block, every_block):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 1600, 6), torch.randn(6, 4), torch.randn(6)
    expected = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=6)).mT
    table = torch.randperm(300).view(3, 100).int()
    pages = torch.full((300, 30), torch.nan)  # padded, and shared with another state
    cache, lengths = pages[:, 4:22], [0, 0, 0]
    for counts in steps:
        spans = [slice(done, done + count) for done, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        rows, wanted = (torch.cat([a[i, s] for i, s in enumerate(spans)]) for a in (x, expected))
        found = torch.full_like(rows, torch.nan)
        for batch in batching.plan(
            [0, *accumulate(counts)], lengths, table, block, every_block
        ).batches:
            inputs = (batch.take(rows), weight, bias, True)
            y = batch.advance(mamba.causal_conv1d, inputs, cache, (3, 6))
            found[batch.rows] = y.flatten(0, 1)
        torch.testing.assert_close(found, wanted)
    assert pages[:, :4].isnan().all() and pages[:, 22:].isnan().all()
    for end in range(block, lengths[0] + 1, block) if block and every_block else ():
        assert cache[table[0, end // block - 1]].equal(x[0, end - 3 : end].flatten())


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from([1, 1, 1, 2, 7, 520]), st.integers(0, 3), st.integers(0, 3)),
        max_size=12,
    ),
    block=st.sampled_from([None, 4, 8]),
    every_block=st.booleans(),
)
def test_rejected_drafts_leave_no_trace_in_a_state(steps, block, every_block):
    torch.manual_seed(0)
    x, weight, drafts = torch.randn(6400, 6), torch.randn(6, 4), batching.DraftStates(3)
    expected = F.conv1d(F.pad(x.T, (3, 0)), weight[:, None], groups=6).T
    table, cache, done = torch.randperm(1700)[None].int(), torch.full((1700, 18), torch.nan), 0
    for sure, kept, rejected in steps:
        right, wrong = sure + kept, min(rejected, 3 - kept)
        rows = torch.cat((x[done : done + right], torch.randn(wrong, 6)))
        found = torch.full_like(rows, torch.nan)
        step = batching.plan([0, len(rows)], [done + len(rows)], table, block, every_block, drafts)
        step.on_use()
        for batch in step.batches:
            inputs = (batch.take(rows), weight, None, False)
            found[batch.rows] = batch.advance(mamba.causal_conv1d, inputs, cache, (3, 6))[0]
        torch.testing.assert_close(found[:right], expected[done : done + right])
        # The prefix cache takes the state of a block that a decode has filled.
        if (
            block
            and done % block
            and (end := done - done % block + block) <= done + right <= done + 4
        ):
            assert len(rows) > 4 or cache[table[0, end // block - 1]].equal(
                x[end - 3 : end].flatten()
            )
        done += right


def test_a_copied_state_replaces_those_of_earlier_drafts():
    drafts, table = batching.DraftStates(2), torch.tensor([[5, 6, 7]])

    def source():
        return batching.plan([0, 1], [10], table, None, False, drafts).batches[0].sources.item()

    batching.plan([0, 3], [11], table, None, False, drafts).on_use()
    assert source() == 6
    batching.forget_drafts([5])
    assert source() == 5
