"""The device communicator for data-parallel MoE, on ``torch.distributed`` alone.

vLLM's MoE layer calls this around any method of experts: it gathers every engine's tokens, and
afterwards sums the ranks' results and gives each engine its own rows. vLLM's plain communicator
would skip both without a word.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class Communicator(DeviceCommunicatorBase):
    """vLLM's base communicator, plus all-gather and reduce-scatter dispatch for experts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def prepare_communication_buffer_for_model(  # patchkit: ignore[override] Called up to 0.27.
        self, model: torch.nn.Module
    ) -> None:
        """Do nothing. vLLM would wrap the experts in its modular kernels."""

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        send = self.all2all_manager.dispatch_router_logits  # patchkit: ignore[attribute] From 0.16.
        return send(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.combine(*args, **kwargs)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None or len(set(sizes)) == 1:
            return self.all_gather(input_.contiguous(), dim)
        padded = self.all_gather(_pad(input_, dim, max(sizes)), dim).chunk(len(sizes), dim)
        return torch.cat([x.narrow(dim, 0, n) for x, n in zip(padded, sizes, strict=True)], dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        if sizes is None or len(set(sizes)) == 1:
            return self.reduce_scatter(input_, dim)
        padded = torch.cat([_pad(x, dim, max(sizes)) for x in input_.split(sizes, dim)], dim)
        return self.reduce_scatter(padded, dim).narrow(dim, 0, sizes[self.rank_in_group])


def _pad(x: Tensor, dim: int, length: int) -> Tensor:
    """Pad an axis to ``length``. gloo, and HCCL on most chips, take only parts of one size."""
    shape = list(x.shape)
    shape[dim] = length
    padded = x.new_zeros(shape)
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    return padded
