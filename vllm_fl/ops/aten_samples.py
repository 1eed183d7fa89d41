"""Arguments for one of torch's own operators, made from its schema."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_ROWS, _WIDTH = 19, 96
_PLAIN = {
    "dim": -1,
    "k": 5,
    "size": [_ROWS, _WIDTH],
    "normalized_shape": [_WIDTH],
    "eps": 1e-5,
    "stable": True,
    "half_to_float": False,
    "rounding_mode": "floor",
}
_SCALARS = ("other", "value", "fill_value", "exponent", "min", "end")


def calls(schema: Any, dtype: torch.dtype, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each time the same values. Torch may reject some of them; that is the caller's to find."""
    names = {argument.name for argument in schema.arguments}
    kinds = [(dtype, False), (torch.float32, True)]
    if "mat2" not in names:  # no accelerator multiplies integer matrices
        kinds.append((torch.int64, False))
    for kind, strided in kinds:
        tensors = _Tensors(kind, device, strided, schema.name.removeprefix("aten::"))
        try:
            arguments = dict(_arguments(schema, tensors))
        except KeyError:
            return
        yield arguments
        if kind == dtype and not strided and isinstance(arguments.get("other"), Tensor):
            for other in (3.0, torch.tensor(3.0, device="cpu")):  # torch takes both on any device
                yield dict(_arguments(schema, tensors)) | {"other": other}


def _arguments(schema: Any, tensors: _Tensors) -> Iterator[tuple[str, Any]]:
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        if name == "device":
            yield name, tensors.device
        elif "Tensor" in kind:
            yield name, [tensors.of(name), tensors.of(name)] if "List" in kind else tensors.of(name)
        elif name in _SCALARS:
            yield name, 2
        elif name in _PLAIN:
            yield name, [-1] if name == "dim" and "List" in kind else _PLAIN[name]
        elif not argument.has_default_value():
            if "Optional" not in kind:
                raise KeyError(name)
            yield name, None


class _Tensors:
    def __init__(self, dtype: torch.dtype, device: torch.device, strided: bool, op: str) -> None:
        self.device = device
        self._dtype, self._strided, self._op = dtype, strided, op
        self._generator = torch.Generator("cpu").manual_seed(0)

    def of(self, name: str) -> Tensor:
        if name in ("mask", "condition"):
            return self._place(self._ranks(_ROWS, _WIDTH) % 3 == 0)
        if name in ("index", "indices"):
            columns = self._ranks(_ROWS, _ROWS)[:, :7]
            return self._place(columns[0] if self._op == "index_select" else columns)
        ranks = self._ranks(*self._shape(name))
        # All different within a row, even in bfloat16, so that a sort has one right answer.
        values = (2 * ranks - _WIDTH + 1) / (32 if self._dtype.is_floating_point else 1)
        return self._place(values.to(self._dtype))

    def _shape(self, name: str) -> tuple[int, ...]:
        if name == "value":
            return ()
        if name in ("weight", "bias") and self._op != "embedding":
            return (_WIDTH,)
        batch = (3,) if self._op == "bmm" else ()
        return (*batch, _WIDTH if name == "mat2" else _ROWS, _WIDTH)

    def _ranks(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device="cpu").argsort()

    def _place(self, tensor: Tensor) -> Tensor:
        if not self._strided or tensor.dim() < 2:
            return tensor.contiguous().to(self.device)
        return torch.cat((tensor, tensor), dim=-1).to(self.device)[..., : tensor.shape[-1]]
