"""The dispatcher's data types: a use of an operator, a kernel, and the execution mode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
EXTRAS = {
    "sinks": "attention sinks",
    "images": "attention in both directions within an image",
    "sparse": "attention to chosen keys",
    "other_values": "values of another size than the keys",
    "overshoots": "a delta rule whose beta exceeds 1",
}
"""Optional features of an operator. A kernel gets a ``Spec`` with one only if it lists it."""


@dataclass(frozen=True)
class Spec:
    """One use of an operator: everything that stays the same from call to call."""

    op: str
    dtype: torch.dtype
    shape: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, op: str, dtype: torch.dtype, **shape: Any) -> Spec:
        return cls(op, dtype, tuple(sorted(shape.items())))

    def __getitem__(self, name: str) -> Any:
        return dict(self.shape)[name]

    def __str__(self) -> str:
        details = [str(self.dtype).removeprefix("torch."), *(f"{k}={v}" for k, v in self.shape)]
        return f"{self.op}({', '.join(details)})"


@dataclass(frozen=True)
class Mode:
    """How the model runs, which decides what a kernel's launch costs."""

    compiled: bool = False
    graphs: bool = False

    def __str__(self) -> str:
        return "+".join(name for name in ("compiled", "graphs") if getattr(self, name)) or "eager"


@dataclass(frozen=True)
class Kernel:
    """One back end's implementation of an operator, with the reference's signature."""

    op: str
    function: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] = FLOATS
    limits: Callable[[Spec], str | None] = lambda spec: None
    """Returns why the kernel does not take a shape, or ``None``."""

    in_place: bool = False
    """Whether it leaves its results in the arguments that ``Operator.overwrites`` names."""

    disagreement: Callable[[Spec, torch.device], str | None] | None = None
    """A trial of its own, in place of the operator's samples.

    Returns what went wrong, or ``None``.
    """

    extras: tuple[str, ...] = ()
    """The features in ``EXTRAS`` that it supports."""

    untimed: bool = False
    """Whether this vendor kernel is chosen as soon as it passes its trial, without being timed."""

    eager_only: bool = False
    """Whether it only saves call overhead, so that torch.compile does better without it."""

    syncs: bool = False
    """Whether it reads a value back from the device. Off the CPU, any other kernel beats it."""

    lay_out: Callable[..., tuple[Any, ...]] | None = None
    """For a quantized matmul: converts a weight, its scales and offsets to what it reads fastest.

    It takes the ``Spec`` first, and is called once. Shapes must stay as they are.
    """

    def refusal(self, spec: Spec) -> str | None:
        """Return why the kernel does not take a ``Spec``, or ``None``."""
        if spec.dtype not in self.dtypes:
            return f"does not take {str(spec.dtype).removeprefix('torch.')}"
        for name, _ in spec.shape:
            if name in EXTRAS and name not in self.extras:
                return f"does not take {EXTRAS[name]}"
        return self.limits(spec)


class UnavailableError(Exception):
    """A back end cannot load on this machine."""
