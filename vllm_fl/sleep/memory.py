"""Frees and restores a sleeping worker's weights and KV cache. A failed wake-up can be repeated."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from vllm_fl.device import Device
from vllm_fl.layers.attention import BoundCache
from vllm_fl.ops.tensors import storage_id

# The marker that fills a discarded weight on waking. Updates come by too many routes to track, so
# we look for what is left of the marker. It is not NaN, which integers and some chips lack.
_BLANK = 0x5A5A5A5A
# The same in float32, where an update has widened a bfloat16 or float16 weight.
_WIDENED = [_BLANK, 0x5A5A0000, 0x434B4000]
_RUN = 4  # no real weight has this many marker words in a row
_WORDS_AT_ONCE = 2**24


class SleepingCache:
    """A KV cache whose memory is freed. Constructing it frees the memory."""

    def __init__(self, device: Device, place: torch.device, layers: Iterable[Any]) -> None:
        self._place = place
        self._described: list[tuple[BoundCache, Tensor]] = []
        tensors = []
        for layer in layers:
            for tensor in filter(torch.is_tensor, tree_leaves(getattr(layer, "kv_cache", ()))):
                tensors.append(tensor)
                if tensor.is_meta:  # the attention kernel holds the real cache
                    kernels = vars(getattr(layer, "impl", layer)).values()
                    self._described += [(k, tensor) for k in kernels if isinstance(k, BoundCache)]
        for kernel, tensor in self._described:
            kernel.pages(tensor[:1], place)
        owners = _owners(tensors, place).values()
        self._bytes = [_flat(tensor, torch.int8) for tensor in owners]
        self._take_again = device.release([*owners])

    @torch.inference_mode()
    def wake(self) -> None:
        """Allocate the cache again, zeroed."""
        self._take_again()
        for each in self._bytes:
            each.zero_()  # a mask does not hide a NaN
        for kernel, tensor in self._described:
            kernel.pages(tensor, self._place)


class SleepingWeights:
    """Weights whose memory is freed, with CPU copies of those that are not discarded."""

    def __init__(
        self, device: Device, place: torch.device, models: list[Module], discard: list[str]
    ) -> None:
        """Free the weights. Only the first model's parameters in ``discard`` lose their values."""
        with ExitStack() as plain:
            for model in models:
                plain.enter_context(device.writing_weights(model))
            parameters = {id(p): p for model in models for p in model.parameters()}.values()
            buffers = (buffer for model in models for buffer in model.buffers())
            owners = _owners([*(p.data for p in parameters), *buffers], place)
            named = {name: storage_id(models[0].get_parameter(name)) for name in discard}
            self.discarded = [name for name, key in named.items() if key in owners]
            lost = {named[name] for name in self.discarded}
            if place.type == "cpu":  # a copy on the host would take the same memory
                owners = {key: owners[key] for key in lost}
            self._blank = [_flat(owners[key], torch.int32) for key in lost]
            kept = (_flat(tensor, torch.int8) for key, tensor in owners.items() if key not in lost)
            self._copies = [(each, each.cpu()) for each in kept]
            self._plain = plain.pop_all()
        # Give each parameter a placeholder, so that a write raises instead of causing a
        # segmentation fault. A write to an empty tensor might pass silently.
        self._values = [(parameter, parameter.data) for parameter in parameters]
        for parameter, value in self._values:
            parameter.data = value.new_empty(1).expand(2)
        self._take_again = device.release([*owners.values()])

    def wake(self) -> None:
        """Allocate the weights again.

        Discarded ones are filled with a marker, for ``still_blank``.
        """
        with torch.inference_mode():
            self._take_again()
            while self._blank:
                self._blank.pop().fill_(_BLANK)
            while self._copies:
                Tensor.copy_(*self._copies.pop())
        while self._values:
            parameter, value = self._values.pop()
            parameter.data = value
        self._take_again = lambda: None  # it held memory that the device may now lay out anew
        self._plain.close()


def discardable(model: Module, preserved: Iterable[str]) -> list[str]:
    """Return the parameters that level 2 discards: those of linear layers, embeddings and experts.

    Every full update brings them. The rest is small, and some of it is in no checkpoint.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    spared = {
        storage_id(parameter)
        for name, parameter in parameters.items()
        if any(fnmatchcase(name, glob) for glob in preserved)
    }
    return [
        name
        for name, parameter in model.named_parameters()
        if hasattr(model.get_submodule(name.rpartition(".")[0]), "quant_method")
        and parameter.dim() > 1
        and storage_id(parameter) not in spared
        and (size := parameter.untyped_storage().nbytes()) % 4 == 0
        and size >= 4 * _RUN
    ]


def still_blank(device: Device, model: Module, names: list[str]) -> list[str]:
    """Return the discarded parameters that have not been wholly written since."""
    with device.writing_weights(model):
        parameters = dict(model.named_parameters())
        return [name for name in names if name in parameters and _is_blank(parameters[name].data)]


def _is_blank(weight: Tensor) -> bool:
    if weight.is_meta:  # inside a reload
        return True
    words = _flat(weight, torch.int32)
    runs = words[: len(words) // _RUN * _RUN].view(-1, _RUN)
    parts = runs.split(_WORDS_AT_ONCE // _RUN)
    markers = _WIDENED if weight.dtype is torch.float32 else [_BLANK]
    return any((part == marker).all(dim=1).any() for part in parts for marker in markers)


def _owners(tensors: Iterable[Tensor], place: torch.device) -> dict[int, Tensor]:
    """Return the largest tensor on each storage that torch can free."""
    return {
        storage_id(tensor): tensor
        for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes)
        if tensor.device.type == place.type
        and tensor.numel()
        and tensor.untyped_storage().resizable()
    }


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a 1-D view of a tensor's whole storage."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((count,), (1,), 0).view(dtype)
