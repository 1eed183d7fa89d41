"""MLA on ATB's paged attention, which reads the compressed cache as vLLM lays it out."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention_batches, chips
from vllm_fl.devices.ascend.attention_batches import Batch
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion, MLAPages
from vllm_fl.ops.attention.pages import Heads, LayoutError
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.tensors import put_rows, take_rows

_PAGE = 128


def refusal(spec: Spec) -> str | None:
    """Return why the MLA operator does not take a layer, or ``None``."""
    rank, rope_size = spec["rank"], spec["rope_size"]
    if chips.current() not in (chips.A2, chips.A3):
        return "has an operator for MLA only on the A2 and A3"
    if rank % 16 or rope_size % 16 or rank + rope_size > 576:
        return f"takes rows up to 576 wide in steps of 16, not {rank} and {rope_size}"
    return f"needs blocks in steps of {_PAGE}" if spec["block_size"] % _PAGE else None


def bind(cache: Tensor, device: torch.device) -> AscendMLAPages:
    """The ``latent_attention`` kernel: wraps a layer's KV cache."""
    if cache.shape[1] % _PAGE or not cache.is_contiguous():
        raise LayoutError("vLLM laid the KV cache out in another way than asked")
    return AscendMLAPages(cache)


class AscendMLAPages(MLAPages):
    """An MLA cache on which ATB's operator decodes in place. Prefills use the reference."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self._pages = cache.view(-1, _PAGE, 1, cache.shape[2])

    def write(self, step: AttentionMetadata, latent: Tensor, rotated_key: Tensor) -> None:
        attention_batches.clear_new_blocks(attention_batches.in_pages(step, _PAGE), self._pages)
        if "latent slots" not in step.prepared:
            step.prepared["latent slots"] = step.slots.int()
        rows = torch.cat((latent[:, None], rotated_key), dim=-1)
        torch_npu._npu_reshape_and_cache_siso(rows, self._pages, step.prepared["latent slots"])

    def attend(
        self,
        step: AttentionMetadata,
        query: Tensor,
        expansion: Expansion,
        heads: Heads,
        output: Tensor,
    ) -> None:
        if heads.window is not None:
            return super().attend(step, query, expansion, heads, output)
        for call in step.prefills(None):
            self._attend(call, query, expansion, heads, output)
        if "latent decodes" not in step.prepared:
            step.prepared["latent decodes"] = _decodes(step)
        rank = expansion.keys.shape[2]
        for batch, lengths in step.prepared["latent decodes"]:
            rows = expansion.absorb(take_rows(query, batch.tokens))
            mixed = rows.new_empty(len(rows), heads.number, rank)
            torch_npu._npu_paged_attention_mla(
                rows, self._pages, 1, heads.number, heads.scale, batch.table, lengths, rank, mixed
            )
            put_rows(output, batch.tokens, expansion.release(mixed))
        return None


def _decodes(step: AttentionMetadata) -> list[tuple[Batch, Tensor]]:
    """Return the step's decode batches. They include a prefill's last chunk if it is one token."""
    paged = attention_batches.in_pages(step, _PAGE)
    done = {call.tokens.stop for call in step.prefills(None) if isinstance(call.tokens, slice)}
    single, longer = attention_batches.split(paged, None)
    for run in longer:
        if (stop := run.first_token + run.queries) not in done:
            single.append(run._replace(first_token=stop - 1, queries=1))
    return [
        (Batch(runs, paged), attention_batches.lengths([run.keys for run in runs]))
        for runs in attention_batches.packed(single)
    ]
