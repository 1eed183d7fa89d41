"""Seeded arguments for each operator, laid out as models pass them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_fl import _selection
from vllm_fl.device import Device
from vllm_fl.ops import quantization
from vllm_fl.ops.backends.reference import expert_of_rows
from vllm_fl.ops.kernel import Kernel, Spec

# The allowed error, as a share of the largest expected value. It covers a few roundings, and is far
# below a wrong kernel's error.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_POSITIONS = 1024
_EXPERT_BYTES = 2**30


def mismatch(found: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Return a message if the error exceeds ``tolerance`` times the largest expected value."""
    found, expected = found.cpu().float(), expected.cpu().float()
    error = (found - expected).abs().max() / expected.abs().max()
    return None if error <= tolerance else f"disagrees with the reference by {float(error):.1%}"


def laid_out(kernel: Kernel, spec: Spec, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return sample arguments with the weight, scales and offsets as the kernel wants them."""
    return (args[0], *kernel.lay_out(spec, *args[1:4]), *args[4:]) if kernel.lay_out else args


class Samples:
    """Sample arguments for a ``Spec``. Each operator has a method that takes a token count."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        # Our own generator leaves the model's seed alone. Only CUDA's is worth its speed.
        self._source = device if _selection.current().cuda_compatible else torch.device("cpu")
        self._generator = torch.Generator(self._source).manual_seed(0)

    def __call__(self, tokens: int) -> tuple[Any, ...]:
        return tuple(getattr(self, self._spec.op)(tokens))

    def rms_norm(self, tokens: int) -> list[Any]:
        size = self._spec["size"]
        return [self._normal(tokens, size), self._normal(size), 1e-6]

    gemma_rms_norm = rms_norm

    def fused_add_rms_norm(self, tokens: int) -> list[Any]:
        return [self._normal(tokens, self._spec["size"]), *self.rms_norm(tokens)]

    def silu_and_mul(self, tokens: int) -> list[Any]:
        return [self._normal(tokens, 2 * self._spec["size"])]

    def gelu_and_mul(self, tokens: int) -> list[Any]:
        return [*self.silu_and_mul(tokens), self._spec["approximate"]]

    def rotary_embedding(self, tokens: int) -> list[Any]:
        spec = self._spec
        # Slices of one projection, so neither is contiguous.
        query, key, _ = self._normal(tokens, 48, spec["head_size"]).split([32, 8, 8], dim=1)
        angles = self._uniform(_POSITIONS, spec["rotary_dim"] // 2) * 6
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).to(self._device, spec.dtype)
        positions = (self._uniform(tokens) * _POSITIONS).long().to(self._device)
        return [positions, query, key, cos_sin, spec["neox"]]

    def topk_routing(self, tokens: int) -> list[Any]:
        spec = self._spec
        logits = self._normal(tokens, spec["experts"])
        bias = self._normal(spec["experts"], deviation=0.05) if spec["biased"] else None
        scale = 2.5 if spec["scaled"] else 1.0
        return [logits, bias, spec["top_k"], spec["scoring"], spec["renormalize"], scale]

    def grouped_topk(self, tokens: int) -> list[Any]:
        return [*self.topk_routing(tokens), self._spec["groups"], self._spec["top_groups"]]

    def fused_experts(self, tokens: int) -> list[Any]:
        spec = self._spec
        size, inner, top_k = spec["size"], spec["inner"], spec["top_k"]
        affordable = _EXPERT_BYTES // (3 * size * inner * spec.dtype.itemsize)
        experts = min(spec["experts"], max(top_k, affordable))
        w13 = self._normal(experts, 2 * inner, size, deviation=size**-0.5)
        w2 = self._normal(experts, size, inner, deviation=inner**-0.5)
        weights, ids = self._uniform(tokens, experts).topk(top_k)
        routing = [weights.to(self._device), ids.to(self._device, torch.int32)]
        return [self._normal(tokens, size), w13, w2, *routing, spec["activation"]]

    def grouped_linear(self, tokens: int) -> list[Any]:
        rows, size = self._spec["rows"], self._spec["columns"]
        affordable = _EXPERT_BYTES // (rows * size * self._spec.dtype.itemsize)
        groups = min(self._spec["experts"], max(2, affordable))
        ends = (self._uniform(groups).sort().values * tokens).long()
        ends[-1] = tokens
        weights = self._normal(groups, rows, size, deviation=size**-0.5)
        return [self._normal(tokens, size), weights, ends.to(self._device)]

    def moe_dispatch(self, tokens: int) -> list[Any]:
        spec = self._spec
        weights, ids = self._uniform(tokens, spec["experts"]).topk(spec["top_k"])
        factors = self._normal(spec["experts"], 1)

        def experts(rows: Tensor, ends: Tensor) -> Tensor:
            return rows * factors.index_select(0, expert_of_rows(rows, ends))

        routing = [weights.to(self._device), ids.to(self._device, torch.int32)]
        return [self._normal(tokens, spec["size"]), *routing, spec["experts"], experts]

    def causal_conv1d(self, tokens: int) -> list[Any]:
        spec, batch = self._spec, _requests(tokens)
        channels, width = spec["channels"], spec["width"]
        bias = self._normal(channels) if spec["bias"] else None
        x, state = self._normal(*batch, channels), self._normal(batch[0], width - 1, channels)
        return [x, self._normal(channels, width), bias, spec["silu"], state]

    def state_space_scan(self, tokens: int) -> list[Any]:
        spec, batch = self._spec, _requests(tokens)
        heads, key_size, value_size = spec["heads"], spec["key_size"], spec["value_size"]
        query, key = self._normal(*batch, 2 * spec["key_heads"], key_size).chunk(2, dim=2)
        value = self._normal(*batch, heads, value_size).float()
        decay = -self._uniform(*batch, heads).to(self._device) / 4
        return [
            query,
            key,
            value,
            decay,
            self._normal(batch[0], heads, value_size, key_size).float(),
        ]

    def gated_delta_rule(self, tokens: int) -> list[Any]:
        query, key, value, decay, state = self.state_space_scan(tokens)
        beta = self._uniform(*decay.shape).to(self._device)
        decay[..., 1::2] *= 80  # a trained model has heads that forget at once
        # Some models keep their states in float32, and a kernel must take either kind.
        state = state if tokens % 2 else state.to(query.dtype)
        return [query, key, value.to(query.dtype), decay, beta, state]

    def linear(self, tokens: int) -> list[Any]:
        spec = self._spec
        # Cap the rows, since a whole vocabulary takes seconds, but keep the last tile's remainder.
        rows, size = min(spec["rows"], 4096 + spec["rows"] % 256), spec["columns"]
        bias = self._normal(rows) if spec["bias"] else None
        return [self._normal(tokens, size), self._normal(rows, size, deviation=size**-0.5), bias]

    def quantized_linear(self, tokens: int) -> list[Any]:
        spec, parts = self._spec, self._quantized()
        bias = self._normal(len(parts[0])) if spec["bias"] else None
        return [self._inputs(tokens), *parts, bias, spec["round_inputs"]]

    def quantized_grouped_linear(self, tokens: int) -> list[Any]:
        spec = self._spec
        groups = min(spec["experts"], 4)
        ends = (self._uniform(groups).sort().values * tokens).long()
        ends[-1] = tokens
        rows, parts = self._inputs(tokens), self._quantized(groups)
        return [rows, *parts, ends.to(self._device), spec["round_inputs"]]

    def dequantize(self, tokens: int) -> list[Any]:
        return [*self._quantized(), self._spec.dtype]

    def _inputs(self, tokens: int) -> Tensor:
        """Return inputs that int8 holds exactly, so that a kernel may quantize them or not."""
        codes = (self._uniform(tokens, self._spec["columns"]) * 254 - 127).round()
        codes[:, 0] = 127
        steps = 2 ** -(self._uniform(tokens, 1) * 3 + 5).floor()
        return (codes * steps).to(self._spec.dtype).to(self._device)

    def _quantized(self, *experts: int) -> list[Any]:
        """A weight, its scales and its offsets."""
        spec = self._spec
        kind, columns = spec["kind"], spec["columns"]
        rows = (*experts, min(spec["rows"], 256 + spec["rows"] % 256))
        codes = (self._uniform(*rows, columns // (2 if kind[-1] == "4" else 1)) * 256).byte()
        if kind == "fp8":
            codes.masked_fill_(codes % 128 == 127, 0)  # NaN
        spread = 4 if kind[-1] == "4" else 80
        dtype = quantization.scale_dtype(
            kind, dict(spec.shape).get("round_inputs", False), spec.dtype
        )
        scales = (self._uniform(*rows, spec["groups"]) + 0.5) * columns**-0.5 / spread
        offsets = ((self._uniform(*scales.shape) - 0.5) * spread).round()
        return [
            codes.view(quantization.STORAGE[kind]).to(self._device),
            scales.to(dtype).to(self._device),
            offsets.to(dtype).to(self._device) if spec["offsets"] else None,
        ]

    def _normal(self, *shape: int, deviation: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=self._spec.dtype, device=self._source)
        return values.normal_(0, deviation, generator=self._generator).to(self._device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(
            shape, dtype=torch.float32, device=self._source, generator=self._generator
        )


def _requests(tokens: int) -> tuple[int, int]:
    """Return ``(requests, tokens)`` for a recurrent operator: a few decodes, or one prefill."""
    return (tokens, 1) if tokens < 16 else (1, tokens)


def typical_specs(dtype: torch.dtype, size: int = 2048) -> list[Spec]:
    """Return a ``Spec`` for every timed operator, as a model of this hidden size would use it."""
    plain = dict(experts=128, top_k=8, renormalize=True)
    softmax = dict(scoring="softmax", biased=False, scaled=False)
    sigmoid = dict(scoring="sigmoid", biased=True, scaled=True)
    experts = dict(size=size, inner=size * 3 // 8, experts=32, top_k=4, activation="silu")
    heads = dict(heads=2 * max(1, size // 128), key_size=128)
    return [
        Spec.of("rms_norm", dtype, size=size),
        Spec.of("fused_add_rms_norm", dtype, size=size),
        Spec.of("gemma_rms_norm", dtype, size=size),
        Spec.of("silu_and_mul", dtype, size=4 * size),
        Spec.of("gelu_and_mul", dtype, size=4 * size, approximate="tanh"),
        Spec.of("rotary_embedding", dtype, head_size=128, rotary_dim=128, neox=True),
        Spec.of("topk_routing", torch.float32, **plain, **softmax),
        Spec.of("grouped_topk", torch.float32, groups=8, top_groups=4, **plain, **sigmoid),
        Spec.of("fused_experts", dtype, **experts),
        Spec.of("grouped_linear", dtype, experts=32, rows=size * 3 // 4, columns=size),
        Spec.of("causal_conv1d", dtype, channels=4 * size, width=4, bias=False, silu=True),
        Spec.of("gated_delta_rule", dtype, key_heads=max(1, size // 128), value_size=128, **heads),
        Spec.of("state_space_scan", dtype, key_heads=1, value_size=64, **heads),
    ]


def layer_specs(device: Device, dtype: torch.dtype, size: int = 2048) -> list[Spec]:
    """Return a ``Spec`` for attention, MLA and ``linear``, where the device dispatches those."""
    heads = dict(heads=size // 64, kv_heads=1, head_size=64, adjusted=False)
    latent = dict(heads=max(1, size // 128), rank=512, rope_size=64, key_size=128, value_size=128)
    specs = [
        Spec.of("attention", dtype, block_size=device.block_size(64), **heads),
        Spec.of("latent_attention", dtype, block_size=device.block_size(576), **latent),
        Spec.of("linear", dtype, rows=size, columns=size, bias=False),
    ]
    return [spec for spec in specs if spec.op in device.layer_operators()]


def quantized_specs(dtype: torch.dtype, size: int = 2048) -> list[Spec]:
    """Return a ``Spec`` for each quantized operator, as W8A8, AWQ, MXFP4 and FP8 use it."""
    specs = []
    for kind in ("int8", "int4", "fp4", "fp8"):
        weight = dict(rows=size, columns=size, kind=kind, offsets=kind == "int4")
        weight |= dict(groups=1 if kind == "int8" else size // 32)
        uses = weight | dict(round_inputs=kind == "int8")
        specs.append(Spec.of("quantized_linear", dtype, bias=True, **uses))
        specs.append(Spec.of("quantized_grouped_linear", dtype, experts=32, **uses))
    return [*specs, Spec.of("dequantize", dtype, **weight)]
