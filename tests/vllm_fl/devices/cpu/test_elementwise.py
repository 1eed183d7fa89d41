"""The CPU's norms, gate and rotation give torch's results, however their arguments lie."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb as rotate_halves
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as rotate_pairs

from vllm_fl.devices.cpu import elementwise

pytestmark = pytest.mark.vllm

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", autouse=True)
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@seeded
@given(
    leading=st.sampled_from([(), (0,), (1,), (2, 5), (700,)]),
    size=st.sampled_from([2, 6, 64, 130]),
    step=st.integers(1, 2),
    spread=st.sampled_from([1e-4, 1.0, 200.0]),
)
def test_norms_and_the_gate(leading, size, step, spread):
    torch.manual_seed(0)
    x, residual = (torch.randn(2, *leading, size * step) * spread)[..., ::step]
    weight = torch.randn(size)
    torch.testing.assert_close(
        elementwise.rms_norm(x, weight, 1e-6), F.rms_norm(x, [size], weight, 1e-6)
    )
    expected = F.rms_norm(x + residual, [size], weight, 1e-5), x + residual
    torch.testing.assert_close(elementwise.fused_add_rms_norm(x, residual, weight, 1e-5), expected)
    gate, up = x.chunk(2, dim=-1)
    torch.testing.assert_close(elementwise.silu_and_mul(x), F.silu(gate) * up)


@seeded
@given(tokens=st.sampled_from([1, 3, 400]), width=st.sampled_from([8, 32]), neox=st.booleans())
def test_rotation(tokens, width, neox):
    torch.manual_seed(0)
    query, key, _ = torch.randn(tokens, 8, 32).split([4, 2, 2], dim=1)
    table, positions = torch.randn(50, width), torch.randint(50, (tokens,))
    cos, sin = table[positions][None].chunk(2, dim=-1)
    if neox:
        both = rotate_halves(query[None], key[None], cos.tile(2), sin.tile(2), unsqueeze_dim=2)
    else:
        parts = [x[None].tensor_split([width], dim=-1) for x in (query, key)]
        both = [torch.cat([rotate_pairs(x, sin, cos), rest], dim=-1) for x, rest in parts]
    found = elementwise.rotary_embedding(positions, query, key, table, neox)
    torch.testing.assert_close(found, tuple(x[0] for x in both))


def test_what_does_not_fit_raises_as_in_torch():
    with pytest.raises(RuntimeError, match="size"):
        elementwise.rms_norm(torch.ones(2, 8), torch.ones(9), 1e-6)
    with pytest.raises(IndexError):
        heads = torch.ones(1, 1, 8)
        elementwise.rotary_embedding(torch.tensor([5]), heads, heads, torch.ones(5, 8), True)
