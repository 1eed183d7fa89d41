"""A tape gives what its function would on other values, or it is not made."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from vllm_fl.devices.cpu import elementwise, graphs, linear, rope_fusion

pytestmark = pytest.mark.vllm

WEIGHT, SCALE, OUTSIDE = torch.randn(256, 256) / 16, torch.rand(256), torch.ones(256)
KEPT = []


@pytest.fixture(autouse=True)
def as_in_a_worker():
    with torch.inference_mode():
        yield


def capture(function, opaque=(), **inputs):
    opaque = dict.fromkeys(opaque, nullcontext)
    return graphs.capture(function, inputs, [WEIGHT, SCALE], opaque, rope_fusion.fuse)


MOVES = [
    lambda x, y: linear.linear(x, WEIGHT),
    lambda x, y: elementwise.rms_norm(x, SCALE, 1e-5),
    lambda x, y: elementwise.silu_and_mul(torch.cat([x, y], dim=1)),
    lambda x, y: elementwise.fused_add_rms_norm(x, y, SCALE, 1e-5)[1],
    lambda x, y: x.clone().add_(y, alpha=2),
    lambda x, y: x.T.reshape(x.shape) - 0.5 * y,
    lambda x, y: x.bfloat16().type_as(y),
    lambda x, y: x.sort(dim=1).values + y[y.argmax(dim=0)[0:1]],
    lambda x, y: F.gelu(torch.stack(x.chunk(2, dim=1), dim=2).flatten(1)),
    lambda x, y: torch.zeros_like(x).index_add_(0, torch.arange(len(x)).flip(0), y),
    lambda x, y: y,
]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    program=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 9)), max_size=10),
    tokens=st.sampled_from([1, 3, 16]),
)
def test_any_program_gives_the_same_bits(program, tokens):
    def function(x):
        found = [x]
        for move, earlier in program:
            found.append(move(found[-1], found[earlier % len(found)]))
        return found[-1], found[len(found) // 2]

    recorded = capture(function, x=torch.randn(tokens, 256))
    values = torch.randn(2, tokens, 256)
    results = [recorded.replay(dict(x=x)) for x in values]
    torch.testing.assert_close(results, [function(x) for x in values], atol=0, rtol=0)


def test_layers_share_their_buffers():
    def function(x):
        for _ in range(30):
            x = x + elementwise.rms_norm(x, SCALE, 1e-5)
        return x

    assert len({*map(id, capture(function, x=torch.randn(4, 256)).storages)}) <= 6


def swallowing(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a value"),
        (lambda x: x * x.tolist()[0], "reads values, by tolist"),
        (lambda x: x * float(x.numpy()[0]), "reads values, by numpy"),
        (lambda x: x.tensor_split(x[:1].long())[0], "reads a value"),
        (swallowing, "reads a value"),
        (lambda x: x + OUTSIDE, "neither an input nor a weight"),
        (lambda x: x + torch.tensor([len(KEPT)]), "neither an input|outlives"),
        (lambda x: KEPT.append(x + 1), "keeps a tensor"),
        (lambda x: SCALE.add_(x), "writes to a tensor that outlives"),
        (lambda x: torch.add(x, 1, out=x), "writes to a tensor that outlives"),
        (lambda x: torch.ops.taped.shift(x), "calls taped::shift"),
    ],
)
def test_what_could_differ_next_time_is_refused(function, reason):
    before = SCALE.clone()
    with pytest.raises(graphs.CaptureError, match=reason):
        capture(function, x=torch.ones(256))
    assert SCALE.equal(before)


def test_a_shape_that_depends_on_values_stops_the_replay():
    recorded = capture(lambda x: x[x > 0].sum(), x=torch.tensor([1.0, 2, -1]))
    assert recorded.replay(dict(x=torch.tensor([-1.0, 3, 4]))) == 7
    with pytest.raises(graphs.CaptureError, match="depends on values"):
        recorded.replay(dict(x=torch.tensor([-1.0, -3, 4])))


@torch.library.custom_op("taped::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return elementwise.rms_norm(x, OUTSIDE, 0.0) + len(KEPT)


def test_an_opaque_operator_runs_anew():
    recorded = capture(lambda x: shift(x * 2), ["taped::shift"], x=torch.ones(256))
    KEPT.append(None)
    assert recorded.replay(dict(x=torch.ones(256))).tolist() == [1 + len(KEPT)] * 256


def also_using_a_part(q, k, cos, sin):
    straight = q * cos
    return straight + rotate_half(q) * sin, straight


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("rotate", "calls"),
    [
        (apply_rotary_pos_emb, 2),
        (lambda q, k, cos, sin: q * cos[None] + rotate_half(q) * sin[None], 1),
        (lambda q, k, cos, sin: q[:, :2] * cos[None] + rotate_half(k) * sin[None], 5),
        (lambda q, k, cos, sin: q * cos[None] - rotate_half(q) * sin[None], 5),
        (lambda q, k, cos, sin: also_using_a_part(q, k, cos[None], sin[None]), 5),
    ],
)
def test_only_a_whole_rotation_is_fused(rotate, calls, tokens):
    def function(qk, cos, sin):
        return rotate(*(x.transpose(1, 2) for x in qk.split([3, 2], dim=2)), cos, sin)

    def inputs():
        cos, sin = torch.randn(2, 1, tokens, 20)
        return dict(qk=torch.randn(1, tokens, 5, 20), cos=cos, sin=sin)

    recorded, later = capture(function, **inputs()), inputs()
    assert len(recorded.calls) == calls
    torch.testing.assert_close(recorded.replay(later), function(**later), atol=0, rtol=0)
