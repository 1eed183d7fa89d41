"""MLA on ATB's paged attention, which reads the compressed cache as vLLM lays it out."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import batches, chips
from vllm_fl.devices.ascend.batches import Batch
from vllm_fl.ops.attention.latent import Expansion, LatentPages
from vllm_fl.ops.attention.pages import Heads, LayoutError
from vllm_fl.ops.attention.plan import Step, put_rows, take_rows
from vllm_fl.ops.kernel import Spec

_PAGE = 128


def refusal(spec: Spec) -> str | None:
    rank, rope_size = spec["rank"], spec["rope_size"]
    if chips.current() not in (chips.A2, chips.A3):
        return "has an operator for MLA only on the A2 and A3"
    if rank % 16 or rope_size % 16 or rank + rope_size > 576:
        return f"takes rows up to 576 wide in steps of 16, not {rank} and {rope_size}"
    return f"needs blocks in steps of {_PAGE}" if spec["block_size"] % _PAGE else None


def bind(cache: Tensor, device: torch.device) -> PagedLatents:
    """The kernel of ``latent_attention``."""
    if cache.shape[1] % _PAGE or not cache.is_contiguous():
        raise LayoutError("vLLM laid the KV cache out in another way than asked")
    return PagedLatents(cache)


class PagedLatents(LatentPages):
    """The operator decodes in place. A prefill gathers its rows, as in the reference."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self._pages = cache.view(-1, _PAGE, 1, cache.shape[2])

    def write(self, step: Step, latent: Tensor, rotated_key: Tensor) -> None:
        batches.clear_new_blocks(batches.in_pages(step, _PAGE), self._pages)
        if "latent slots" not in step.prepared:
            step.prepared["latent slots"] = step.slots.int()
        rows = torch.cat((latent[:, None], rotated_key), dim=-1)
        torch_npu._npu_reshape_and_cache_siso(rows, self._pages, step.prepared["latent slots"])

    def attend(
        self, step: Step, query: Tensor, expansion: Expansion, heads: Heads, output: Tensor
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


def _decodes(step: Step) -> list[tuple[Batch, Tensor]]:
    """Also the last token of a prefill, where its chunks leave just that one over."""
    paged = batches.in_pages(step, _PAGE)
    done = {call.tokens.stop for call in step.prefills(None) if isinstance(call.tokens, slice)}
    single, longer = batches.split(paged, None)
    for run in longer:
        if (stop := run.first_token + run.queries) not in done:
            single.append(run._replace(first_token=stop - 1, queries=1))
    return [
        (Batch(runs, paged), batches.lengths([run.keys for run in runs]))
        for runs in batches.packed(single)
    ]
