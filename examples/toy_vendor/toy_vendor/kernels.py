"""The ``vendor`` back end. Whatever it lacks runs in plain torch."""

import torch
from torch import Tensor

from vllm_fl.ops import Kernel, Spec


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return gate * up * (1 + torch.tanh(gate / 2)) / 2  # the chip has tanh, and no sigmoid


def _limits(spec: Spec) -> str | None:
    return "needs a size that is a multiple of 8" if spec["size"] % 8 else None


def load() -> list[Kernel]:
    return [Kernel("silu_and_mul", silu_and_mul, (torch.float32,), _limits)]
