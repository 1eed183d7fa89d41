"""Loads quantized weights: converts each format's tensors to the form of ``ops.quantization``.

Each tensor is converted as it arrives, and scales are expanded to one for each row. So vLLM can
fuse and shard weights, scales and offsets like plain weights, and nothing is left to do after a
load or an update.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.platforms import current_platform

from vllm_fl._errors import SetupError
from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.ops import quantization
from vllm_fl.support import unsupported

_Convert = Callable[[Tensor, str], Tensor]
"""Converts a checkpoint's tensor, given the scheme's kind."""


class Layout(NamedTuple):
    """The names of a quantized layer's tensors in one format, and how to convert them."""

    weight: str
    scales: str
    zeros: str
    unused: tuple[str, ...]
    """What a checkpoint may hold beside those three."""

    to_weight: _Convert
    to_offsets: _Convert
    is_packed: bool = True
    output_dim: int = 0


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _signed(words: Tensor, kind: str) -> Tensor:
    """Convert packed unsigned values to signed ones.

    Formats store a value plus half of its range, so flipping the top bit restores it.
    """
    if kind == "int4":
        return (_bytes(words) ^ 0x88).view(torch.int32)
    return (_bytes(words) ^ 0x80).view(torch.int8)


def _offsets(words: Tensor, kind: str) -> Tensor:
    """Convert zero points that are packed along the last axis to offsets."""
    codes = _bytes(words)
    if kind == "int4":
        return 8 - torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).float()
    return 128 - codes.float()


def _in_awq_order(values: Tensor) -> Tensor:
    """Undo AWQ's interleaving: a word holds its even rows, then its odd ones."""
    return torch.unflatten(values, -1, (-1, 2, 4)).mT.flatten(-3)


def _awq_weight(words: Tensor, kind: str) -> Tensor:
    """Repack an AWQ weight, whose words hold rows, into words that hold columns."""
    even, odd = _bytes(words).unflatten(-2, (-1, 2)).unbind(-2)
    pairs = torch.stack((even & 15 | odd << 4, even >> 4 | odd & 0xF0), dim=-1).flatten(-2)
    return _signed(_in_awq_order(pairs).mT, kind)


def _gptq_offsets(words: Tensor, kind: str) -> Tensor:
    """Convert GPTQ v1's zero points, which are stored minus one.

    GPTQModel subtracts the ones from whole packed words, so we add them back the same way.
    """
    return _offsets(words + (0x11111111 if kind == "int4" else 0x01010101), kind).mT


def _compressed_offsets(zeros: Tensor, kind: str) -> Tensor:
    return _offsets(zeros.mT, kind).mT if zeros.dtype == torch.int32 else -zeros.float()


_PLAIN = Layout(
    "weight",
    "weight_scale",
    "weight_zero_point",
    ("input_scale", "input_zero_point"),  # our kernels compute a scale for each token
    lambda weight, kind: weight.view(torch.uint8) if kind == "fp8" else weight,
    _compressed_offsets,
    is_packed=False,
)
_GPTQ = Layout(
    "qweight",
    "scales",
    "qzeros",
    ("g_idx",),
    lambda words, kind: _signed(words.mT, kind),
    _gptq_offsets,
    output_dim=1,
)

LAYOUTS = {
    "plain": _PLAIN,
    "blocks": _PLAIN._replace(scales="weight_scale_inv"),
    "packed": _PLAIN._replace(
        weight="weight_packed",
        unused=("weight_shape", *_PLAIN.unused),
        to_weight=_signed,
        is_packed=True,
    ),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ._replace(to_offsets=lambda words, kind: _offsets(words, kind).mT),
    "awq": _GPTQ._replace(
        unused=(),
        to_weight=_awq_weight,
        to_offsets=lambda words, kind: _in_awq_order(_offsets(words, kind)).mT,
    ),
}


Convert = Callable[[Tensor, str], Tensor | None]
"""Returns what to store of a checkpoint's tensor. The string names the shard of a fused layer."""


class Matrix:
    """One quantized weight with its scales and offsets: creates the parameters, and loads them.

    ``shape`` is this rank's part, after any number of experts. ``whole`` is the unsharded shape.
    """

    def __init__(
        self,
        scheme: Scheme,
        name: str,
        shape: tuple[int, ...],
        whole: tuple[int, int],
        dtype: torch.dtype,
        prefix: str = "",
    ) -> None:
        self._scheme, self._layout, self._name = scheme, LAYOUTS[scheme.layout], name
        self._shape, self._whole, self._prefix, self.dtype = shape, whole, prefix, dtype
        # Where a shard ends inside a group, the groups are cut into equal, smaller ones.
        self._group = math.gcd(scheme.columns, shape[-1])
        self._weight, self._scales = prefix + self._layout.weight, prefix + self._layout.scales
        self._offsets = prefix + self._layout.zeros if scheme.has_offsets else None
        self._heights: dict[str, dict[str, int]] = defaultdict(dict)
        self.spec = dict(rows=shape[-2], columns=shape[-1], groups=shape[-1] // self._group)
        self.spec |= dict(kind=scheme.kind, offsets=scheme.has_offsets)  # type: ignore[dict-item]
        if scheme.kind == "int4" and shape[-1] % 8:
            unsupported.refuse(
                [f"4-bit weights in {name}, which has {shape[-1]} inputs on each rank"],
                current_platform.device_name,
                "Take a --tensor-parallel-size that leaves a multiple of 8",
            )

    def create(self, layer: Any, loader: Callable[[Convert], Callable[..., Any]]) -> None:
        """Register the parameters on a layer.

        ``loader`` makes a weight loader from a conversion.
        """
        scheme, layout = self._scheme, self._layout
        *rows, columns = self._shape
        storage = quantization.STORAGE[scheme.kind]
        dtype = quantization.scale_dtype(scheme.kind, scheme.round_inputs, self.dtype)

        def add(name: str, data: Tensor, convert: Convert) -> None:
            parameter: Any = torch.nn.Parameter(data, requires_grad=False)
            parameter.weight_loader = loader(convert)
            parameter.weight_loader.converts = True
            if name == self._weight or (data.numel() and scheme.rows):
                # Some models reorder the checkpoint's heads along this axis, before we see them.
                parameter.output_dim = layout.output_dim
            layer.register_parameter(name, parameter)

        def unknown() -> Tensor:
            return torch.full((*rows, columns // self._group), torch.nan, dtype=dtype)

        width = columns // 8 if scheme.kind == "int4" else columns
        add(self._weight, torch.empty(*rows, width, dtype=storage), self._to_weight)
        add(self._scales, unknown(), self._to_scales)
        if self._offsets:
            add(self._offsets, unknown(), self._to_offsets)
        for name in (*layout.unused, *[layout.zeros] * (not self._offsets)):
            add(self._prefix + name, torch.empty(0), partial(self._pass_over, name))

    def of(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the layer's weight, scales and offsets."""
        found = layer._parameters
        return found[self._weight], found[self._scales], found.get(self._offsets)

    def check_loaded(self, layer: Any) -> None:
        """Raise if the checkpoint has not filled the scales and offsets."""
        if not hasattr(self.of(layer)[0].weight_loader, "converts"):  # type: ignore[attr-defined]
            feature = f"quantized weights in {self._name}, which the model shards by itself"
            unsupported.refuse([feature], current_platform.device_name, "Use fewer ranks")
        for name in filter(None, (self._scales, self._offsets)):  # for the other load formats
            if getattr(layer, name).cpu().isnan().any():
                raise SetupError(
                    f"the checkpoint lacks {name.removeprefix(self._prefix)} for {self._name}, "
                    "which its quantization_config says is quantized."
                )

    def check_size(self, tensor: Tensor, rows: int) -> None:
        """Raise if a converted tensor has more than ``rows`` rows. vLLM would cut the rest off."""
        if tensor.shape[-2] > rows:
            how = f"has {tensor.shape[-2]} rows where the model has {rows}"
            raise self._misfit(self._layout.weight, how)

    def _to_weight(self, tensor: Tensor, part: str) -> Tensor:
        kind, layout = self._scheme.kind, self._layout
        plain = torch.float8_e4m3fn if kind == "fp8" else torch.int8
        if tensor.dtype != (expected := torch.int32 if layout.is_packed else plain):
            raise self._misfit(layout.weight, f"is {tensor.dtype}, not {expected}")
        weight = layout.to_weight(_on_host(tensor), kind)
        if (columns := weight.shape[-1] * (8 if kind == "int4" else 1)) > self._whole[1]:
            how = f"has {columns} columns where the model has {self._whole[1]}"
            raise self._misfit(layout.weight, how)
        self._match_heights(part, weight=-(-weight.shape[-2] // (self._scheme.rows or 1)))
        return weight

    def _to_scales(self, tensor: Tensor, part: str) -> Tensor:
        scales = _on_host(tensor).float()
        if tensor.dtype is torch.uint8 and self._scheme.kind == "fp8":  # E8M0
            scales = torch.exp2(scales - 127)
        elif not tensor.is_floating_point():
            raise self._misfit(self._layout.scales, f"is {tensor.dtype}")
        scales = scales.mT if self._layout.output_dim else scales
        self._match_heights(part, scales=scales.shape[-2] if scales.dim() > 1 else scales.numel())
        return self._spread(scales, self._layout.scales)

    def _match_heights(self, part: str, **height: int) -> None:
        """Check that a shard's scales have as many rows as its weight needs.

        vLLM would cut extra ones.
        """
        known = self._heights[part]
        known.update(height)
        if len(known) == 2:
            del self._heights[part]
            if self._scheme.rows and known["scales"] != known["weight"]:
                how = f"has {known['scales']} rows where its weight needs {known['weight']}"
                raise self._misfit(self._layout.scales, how)

    def _to_offsets(self, tensor: Tensor, part: str) -> Tensor:
        offsets = self._layout.to_offsets(_on_host(tensor), self._scheme.kind)
        return self._spread(offsets, self._layout.zeros)

    def _pass_over(self, name: str, tensor: Tensor, part: str) -> None:
        # Read even so: a weight update refuses a tensor that no loader reads.
        values = _on_host(tensor).clone()
        if name == "g_idx" and not values.is_meta and (values.diff() < 0).any():
            raise self._misfit(name, "has its groups in activation order")

    def _spread(self, values: Tensor, name: str) -> Tensor:
        """Expand scales or offsets to one per row and group, so that vLLM can shard them."""
        scheme, (rows, columns) = self._scheme, self._whole
        block = scheme.columns or columns
        if values.dim() < 2:
            values = values.reshape(-1, 1)
        if values.shape[-1] != -(-columns // block) or (not scheme.rows and values.shape[-2] > 1):
            raise self._misfit(name, f"has the shape {list(values.shape)}")
        values = values.repeat_interleave(scheme.rows or rows, dim=-2)[..., :rows, :]
        return values.repeat_interleave(block // self._group, dim=-1)[..., : columns // self._group]

    def _misfit(self, name: str, how: str) -> SetupError:
        return SetupError(
            f"the checkpoint's {name} for {self._name} {how}, "
            "which does not fit its quantization_config."
        )


def _on_host(tensor: Tensor) -> Tensor:
    """Move a tensor to the CPU. An update may arrive on a device without bitwise operators."""
    return tensor if tensor.is_meta else tensor.cpu()
