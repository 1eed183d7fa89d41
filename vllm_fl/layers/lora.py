"""LoRA without vLLM's kernels: the Punica wrapper, and refusals for layers that it cannot adapt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.platforms import current_platform

from vllm_fl.ops.tensors import Rows, put_rows, take_rows, upload
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.lora.layers import LoRAMapping

# A run of at least this many rows with one adapter gets its own call. Shorter runs are gathered.
_WORTH_A_CALL = 32


class TorchPunicaWrapper(PunicaWrapperBase):
    """The Punica wrapper: two matmuls for each adapter in the batch, over that adapter's tokens.

    The weights are vLLM's stacks of ``[slots, 1, rows, columns]``, one for each output slice.
    """

    _tokens: Sequence[tuple[int, Rows]] = ()
    _samples: Sequence[tuple[int, Rows]] = ()

    def update_metadata(
        self, mapping: LoRAMapping, lora_index_to_id: list[int | None], *args: Any, **kwargs: Any
    ) -> None:
        decoding = replace(mapping, is_prefill=False)  # for a prefill, vLLM would read tensors back
        super().update_metadata(decoding, lora_index_to_id, *args, **kwargs)
        self._tokens = self._by_slot(mapping.index_mapping, lora_index_to_id)
        self._samples = self._by_slot(mapping.prompt_mapping, lora_index_to_id)

    def _by_slot(self, ids: Sequence[int], loaded: list[int | None]) -> list[tuple[int, Rows]]:
        found: list[tuple[int, Rows]] = []
        scattered: dict[int, list[int]] = defaultdict(list)
        start = 0
        for adapter, stretch in groupby(ids):
            stop = start + len(list(stretch))
            if adapter > 0 and stop - start >= _WORTH_A_CALL:
                found.append((loaded.index(adapter), slice(start, stop)))
            elif adapter > 0:
                scattered[loaded.index(adapter)] += range(start, stop)
            start = stop
        for slot, rows in scattered.items():
            if rows[-1] - rows[0] == len(rows) - 1:
                found.append((slot, slice(rows[0], rows[-1] + 1)))
            else:
                found.append((slot, upload(torch.tensor(rows, device="cpu"), self.device)))
        return found

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **kwargs: Any,
    ) -> None:
        _adapt(self._tokens, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        width = min(y.shape[-1], lora_b_stacked.shape[2])
        _adapt(
            self._samples, y, x, [lora_a_stacked], [lora_b_stacked[:, :, :width]], scale, [width]
        )

    def add_shrink(
        self, y: Any, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **kwargs: Any
    ) -> None:
        for buffer, a in zip(y, lora_a_stacked, strict=True):
            for slot, rows in self._tokens:
                shrunk = take_rows(x.flatten(0, -2), rows) @ a[slot, 0].T
                _add(buffer, rows, shrunk.to(buffer.dtype) * scale)

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        columns = y.view(-1, y.shape[-1])[:, offset_start : offset_start + sum(output_slices)]
        if not add_inputs:
            columns.zero_()
        for part, shrunk, b in zip(columns.split(output_slices, 1), x, lora_b_stacked, strict=True):
            shrunk = shrunk[:, : b.shape[-1]]  # vLLM 0.20 gathers each rank's copy of the whole
            for slot, rows in self._tokens:
                expanded = take_rows(shrunk, rows).to(b.dtype) @ b[slot, 0].T
                _add(part[:, : expanded.shape[1]], rows, expanded.to(y.dtype))

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        self.add_expand(y, [x], [lora_b_stacked], [y.shape[-1]], add_inputs=add_inputs)

    def apply_lora_full_linear(
        self,
        y: Tensor,
        x: Tensor,
        weight_stacked: Tensor,
        bias_stacked: Tensor,
        module_enabled: Tensor,
    ) -> None:
        """Apply the adapters that bring a whole classification head."""
        for slot, rows in self._samples:
            weight = weight_stacked[slot, 0]
            own = take_rows(x, rows).to(weight.dtype) @ weight.T + bias_stacked[slot]
            put_rows(
                y, rows, torch.where(module_enabled[slot], own.to(y.dtype), take_rows(y, rows))
            )


def _adapt(
    by_slot: Sequence[tuple[int, Rows]],
    y: Tensor,
    x: Tensor,
    shrinks: Sequence[Tensor],
    expands: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
) -> None:
    x, y = x.flatten(0, -2), y.view(-1, y.shape[-1])
    for slot, rows in by_slot:
        inputs, outputs = take_rows(x, rows).to(shrinks[0].dtype), take_rows(y, rows)
        parts = outputs[:, : sum(widths)].split(widths, dim=1)
        for part, a, b in zip(parts, shrinks, expands, strict=True):
            shrunk = inputs @ a[slot, 0].T
            part.addmm_(shrunk.to(y.dtype), b[slot, 0].T.to(y.dtype), alpha=scale)
        if not isinstance(rows, slice):
            y.index_copy_(0, rows, outputs)


def _add(y: Tensor, rows: Rows, values: Tensor) -> None:
    put_rows(y, rows, take_rows(y, rows) + values)


_FEATURES = {"experts": "LoRA on experts", "kv_b_proj": "LoRA on MLA's kv_b_proj"}


def adaptable_modules(original: Callable[[Any], list[str]], model: Any) -> list[str]:
    """Hook for ``get_supported_lora_modules``: leaves out experts and MLA's ``kv_b_proj``."""
    has_mla = any(type(module).__name__ == "MLAAttention" for module in model.modules())
    spared = {"experts", "kv_b_proj"} if has_mla else {"experts"}
    return [name for name in original(model) if name not in spared]


def adapts_experts(original: Callable[..., bool], name: str, targets: list[str] | None) -> bool:
    """Hook for a MoE layer's ``is_in_target_modules``: experts take no adapter."""
    if targets is not None and original(name, targets):
        advice = "Take them out of --lora-target-modules"
        unsupported.refuse([_FEATURES["experts"]], current_platform.device_name, advice)
    return False


def refuse_disabled_embeddings(original: Callable[..., None], self: Any, lora_model: Any) -> None:
    """Hook that refuses an adapter whose embeddings or head vLLM would ignore."""
    adapted = {name.rpartition(".")[2] for name in lora_model.loras}
    if disabled := sorted(adapted & self.disabled_embedding_modules):
        raise ValueError(
            f"This LoRA adapter has weights for {', '.join(disabled)}, which vLLM would ignore. "
            "Start with --enable-lora-embedding-modules."
        )


def load_adapter(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hook for ``_load_adapter``: says why an adapter for experts or ``kv_b_proj`` is refused."""
    try:
        return original(*args, **kwargs)
    except ValueError as error:
        unexpected = str(error).partition("but received")[2]
        used = [feature for name, feature in _FEATURES.items() if f".{name}" in unexpected]
        advice = "Merge the adapter into the model's weights"
        unsupported.refuse(used, current_platform.device_name, advice)
        raise


def embed(original: Callable[[Any, Tensor], Tensor], self: Any, x: Tensor) -> Tensor:
    """Hook for the LoRA embedding: flattens the batch, so that each token gets its own adapter."""
    return original(self, x.flatten()).view(*x.shape, -1)
