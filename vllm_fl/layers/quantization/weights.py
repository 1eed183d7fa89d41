"""Loads quantized weights: converts each format's tensors to the form of ``ops.quantization``.

Each tensor is converted as it arrives, and scales are expanded to one for each row. So vLLM can
fuse and shard weights, scales and offsets like plain weights.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from vllm_fl._errors import SetupError
from vllm_fl._log import info_once
from vllm_fl.layers.quantization import expansion
from vllm_fl.layers.quantization.layouts import LAYOUTS
from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.ops import Spec, quantization
from vllm_fl.ops.manager import current
from vllm_fl.support import unsupported

Convert = Callable[[Tensor, Tensor, str], Tensor | None]
"""Given a parameter, a checkpoint's tensor and the shard's name, returns what to store."""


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
        self.is_expanded = self._is_checked = False
        self._heights: dict[str, dict[str, int]] = defaultdict(dict)
        self.spec = dict(rows=shape[-2], columns=shape[-1], groups=shape[-1] // self._group)
        self.spec |= dict(kind=scheme.kind, offsets=scheme.has_offsets)  # type: ignore[dict-item]
        if scheme.kind == "int4" and shape[-1] % 8:
            unsupported.refuse(
                [f"4-bit weights in {name}, which has {shape[-1]} inputs on each rank"],
                current_platform.device_name,
                "Take a --tensor-parallel-size that leaves a multiple of 8",
            )

    def create(self, layer: Any, loader: Callable[[Convert, bool], Callable[..., Any]]) -> None:
        """Register the parameters on a layer.

        ``loader`` makes a weight loader from a conversion, and whether that is the weight's.
        """
        scheme, layout = self._scheme, self._layout
        *rows, columns = self._shape
        storage = quantization.STORAGE[scheme.kind]
        dtype = quantization.scale_dtype(scheme.kind, scheme.round_inputs, self.dtype)

        def add(name: str, data: Tensor, to_ours: Callable[[Tensor, str], Tensor | None]) -> None:
            def convert(param: Tensor, tensor: Tensor, part: str) -> Tensor | None:
                if (converted := to_ours(tensor, part)) is None:
                    return None
                if not tensor.is_meta:
                    expansion.unscale(*self._parameters(layer))
                is_expanded = name == self._weight and param.is_floating_point()
                return quantization.values(converted) if is_expanded else converted

            parameter: Any = torch.nn.Parameter(data, requires_grad=False)
            parameter.weight_loader = loader(convert, name == self._weight)
            parameter.weight_loader.converts = True
            if name == self._scales and scheme.rows > 1:
                parameter.quant_method = "block"  # vLLM then transposes it with a stacked weight
            if name == self._weight or (data.numel() and scheme.rows):
                # Some models reorder the checkpoint's heads along this axis, before we see them.
                parameter.output_dim = layout.output_dim
            layer.register_parameter(name, parameter)

        def unknown() -> Tensor:
            return torch.full((*rows, columns // self._group), torch.nan, dtype=dtype)

        width = columns // quantization.PACKED.get(storage, 1)
        add(self._weight, torch.empty(*rows, width, dtype=storage), self._to_weight)
        add(self._scales, unknown(), self._to_scales)
        if self._offsets:
            add(self._offsets, unknown(), self._to_offsets)
        for name in (*layout.unused, *[layout.zeros] * (not self._offsets)):
            add(self._prefix + name, torch.empty(0), partial(self._pass_over, name))

    def of(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the layer's weight, scales and offsets, to compute with."""
        if self.is_expanded:
            expansion.finish()
        return self._parameters(layer)

    def _parameters(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        found = layer._parameters
        return found[self._weight], found[self._scales], found.get(self._offsets)

    def prepare(self, layer: Any, op: str, is_read: bool = False, **uses: Any) -> Any:
        """Choose a loaded weight's kernel, and lay the weight out for it.

        Returns ``None`` if the weight is expanded instead. ``is_read`` is for one that its layer
        reads as a plain weight. vLLM calls for this again when it has rebuilt a layer.
        """
        spec = Spec.of(op, self.dtype, round_inputs=self._scheme.round_inputs, **self.spec, **uses)
        manager, parts = current(), self._parameters(layer)
        if not self._is_checked:
            self._check_loaded(layer)
            self._is_checked = True
        if current_platform.fl_device.expands_weights and (
            is_read or manager.backend(spec) == "reference"
        ):
            self.is_expanded = True
            expansion.expand(*parts, self.dtype)
            if not is_read:
                info_once(
                    f"no kernel of this device takes some {self._scheme.kind} weights, so they are "
                    f"expanded to {self.dtype} as they load, and take that much memory"
                )
            return None
        if lay_out := manager.kernel(spec).lay_out:
            for parameter, data in zip(parts, lay_out(spec, *parts), strict=True):
                if parameter is not None and data is not parameter:
                    parameter.data = data
        return manager.resolve(spec)

    def _check_loaded(self, layer: Any) -> None:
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
        if tensor.dtype != (expected := layout.dtype or plain):
            raise self._misfit(layout.weight, f"is {tensor.dtype}, not {expected}")
        weight = layout.to_weight(_on_host(tensor), kind)
        if (columns := quantization.columns(weight)) > self._whole[1]:
            how = f"has {columns} columns where the model has {self._whole[1]}"
            raise self._misfit(layout.weight, how)
        self._match_heights(part, weight=-(-weight.shape[-2] // (self._scheme.rows or 1)))
        return weight

    def _to_scales(self, tensor: Tensor, part: str) -> Tensor:
        scales = _on_host(tensor).float()
        if tensor.dtype is torch.uint8 and self._scheme.kind in ("fp8", "fp4"):  # E8M0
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
        if name == "weight_offset" and not values.is_meta and values.any():
            raise self._misfit(name, "is not zero")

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
