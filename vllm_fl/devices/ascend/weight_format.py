"""Keeps the 310P's weights in FRACTAL_NZ. Otherwise the chip converts them for every matmul."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu

from vllm_fl import _patching
from vllm_fl.devices.ascend import graphs
from vllm_fl.devices.ascend.kv_cache_format import FRACTAL_NZ, ND
from vllm_fl.layers import linear
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.manager import current
from vllm_fl.ops.samples import TOLERANCE, mismatch


def make_fractal(model: torch.nn.Module, has_mla: bool) -> None:
    """Convert the weights of a loaded model's linear layers to FRACTAL_NZ."""
    from vllm.model_executor.layers.linear import LinearBase

    for layer, spec in linear.specs(model, LinearBase):
        is_viewed = has_mla and layer.prefix.endswith("kv_b_proj")  # MLA views it by head
        if current().backend(spec) == "vendor" and not is_viewed:
            _cast([layer.weight], FRACTAL_NZ)
    weights: list[Any] = [x for x in model.parameters() if _is_fractal(x)]  # quantized ones too
    if weights:
        _patching.require("a FRACTAL_NZ weight")
    for weight in weights:
        if hasattr(weight, "weight_loader"):
            weight.weight_loader = _loading_plainly(weight.weight_loader)


@contextmanager
def plain(model: torch.nn.Module) -> Iterator[None]:
    """Convert the weights back to the ND format for the length of a block that writes to them.

    torch_npu copies into a slice of a FRACTAL_NZ tensor as if that slice were the whole.
    """
    names = [name for name, weight in model.named_parameters() if _is_fractal(weight)]
    _cast([model.get_parameter(name) for name in names], ND)
    try:
        yield
    finally:
        weights = (model.get_parameter(name) for name in names)
        _cast([weight for weight in weights if not weight.is_meta], FRACTAL_NZ)


def refusal(spec: Spec) -> str | None:
    """Return why a weight cannot be kept in FRACTAL_NZ, or ``None``."""
    return "takes no weight of one row or column" if 1 in (spec["rows"], spec["columns"]) else None


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Compare a matmul on a FRACTAL_NZ weight with one on the plain weight."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.dtype).to(device)

    weight = normal(spec["rows"], spec["columns"]) * spec["columns"] ** -0.5
    bias = normal(spec["rows"]) if spec["bias"] else None
    fractal = torch_npu.npu_format_cast(weight, FRACTAL_NZ)
    for tokens in ((1,), (19,), (1, 19)):
        x = normal(*tokens, spec["columns"])
        expected, found = (F.linear(x, each, bias) for each in (weight, fractal))
        if problem := mismatch(found, expected, TOLERANCE[spec.dtype]):
            return problem
    return None


def _loading_plainly(loader: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a weight loader to convert its parameter to ND first, for calls outside ``plain``."""

    @wraps(loader)
    def load(param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        fractal = [param] if _is_fractal(param) else []
        _cast(fractal, ND)
        try:
            return loader(param, *args, **kwargs)
        finally:
            _cast(fractal, FRACTAL_NZ)

    return load


def _is_fractal(weight: torch.Tensor) -> bool:
    return bool(weight.device.type == "npu" and torch_npu.get_npu_format(weight) == FRACTAL_NZ)


def _cast(weights: list[torch.Tensor], format: int) -> None:
    if weights:
        graphs.drop_all()
    for weight in weights:
        weight.data = torch_npu.npu_format_cast(weight.data, format)
