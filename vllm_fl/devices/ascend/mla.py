"""MLA: decodes on ATB's paged attention, and prefills on the fused operator.

vllm-ascend decodes with the fused one too, which needs the latents and the rotated keys in two
caches. ATB's reads them side by side, as vLLM lays them out, copies and shares them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention, attention_batches, chips
from vllm_fl.devices.ascend.attention_batches import Batch, Run
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion, MLAPages
from vllm_fl.ops.attention.pages import Heads, LayoutError
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.tensors import put_rows, take_rows

_PAGE = 128
_FEW_QUERIES = 8  # such as drafts: each is cheaper as a decode than expanding the keys is
_CONTEXT_CHUNK = 4096  # bounds the memory of the expanded keys and values


def refusal(spec: Spec) -> str | None:
    """Return why the MLA operator does not take a layer, or ``None``."""
    rank, rope_size = spec["rank"], spec["rope_size"]
    if chips.current() not in (chips.A2, chips.A3):
        return "has an operator for MLA only on the A2 and A3"
    if rank % 16 or rope_size % 16 or rank + rope_size > 576:
        return f"takes rows up to 576 wide in steps of 16, not {rank} and {rope_size}"
    if (size := spec["key_size"] + rope_size) % 16 or max(size, spec["value_size"]) > 256:
        return f"takes keys up to 256 wide in steps of 16, not {size}"
    return f"needs blocks in steps of {_PAGE}" if spec["block_size"] % _PAGE else None


def bind(cache: Tensor, device: torch.device) -> AscendMLAPages:
    """The ``latent_attention`` kernel: wraps a layer's KV cache."""
    if cache.shape[1] % _PAGE or not cache.is_contiguous():
        raise LayoutError("vLLM laid the KV cache out in another way than asked")
    return AscendMLAPages(cache)


class AscendMLAPages(MLAPages):
    """An MLA cache on which ATB's operator decodes in place."""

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
        paged = attention_batches.in_pages(step, _PAGE)
        if "latent plan" not in step.prepared:
            step.prepared["latent plan"] = _plan(paged)
        prefills, decodes = step.prepared["latent plan"]
        for run in prefills:
            tokens, table = slice(run.first_token, run.first_token + run.queries), paged.block_table
            output[tokens] = self._prefill(run, table[run.request], query[tokens], expansion, heads)
        rank = expansion.keys.shape[2]
        for batch, lengths in decodes:
            rows = expansion.absorb(take_rows(query, batch.tokens))
            mixed = rows.new_empty(len(rows), heads.number, rank)
            torch_npu._npu_paged_attention_mla(
                rows, self._pages, 1, heads.number, heads.scale, batch.table, lengths, rank, mixed
            )
            put_rows(output, batch.tokens, expansion.release(mixed))
        return None

    def _prefill(
        self, run: Run, table: Tensor, query: Tensor, expansion: Expansion, heads: Heads
    ) -> Tensor:
        """Attend to the chunk's own keys, then to its context in pieces, and merge the results."""

        def attend(start: int, stop: int, is_causal: bool) -> tuple[Tensor, Tensor]:
            pages = self._pages.index_select(0, table[start // _PAGE : -(-stop // _PAGE)])
            rows = pages.flatten(0, 2)[start % _PAGE :][: stop - start]
            return _attend_expanded(query, rows, expansion, heads, is_causal)

        context = run.keys - run.queries
        result, total = attend(context, run.keys, True)
        for start in range(0, context, _CONTEXT_CHUNK):
            part, weight = attend(start, min(start + _CONTEXT_CHUNK, context), False)
            result = result.float()
            result = result + (part.float() - result) * (weight - total).sigmoid()
            total = total + F.softplus(weight - total)
        return result


def _attend_expanded(
    query: Tensor, rows: Tensor, expansion: Expansion, heads: Heads, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """Return the attention over these rows of the cache, and the softmax's log-sum-exp."""
    latents, rotated = rows.tensor_split([expansion.keys.shape[2]], dim=-1)
    key, value = ((latents @ x.mT).transpose(0, 1) for x in (expansion.keys, expansion.values))
    key = torch.cat((key, rotated[:, None].expand(-1, heads.number, -1)), dim=-1)
    sizes = key.shape[2], value.shape[2]
    if sizes != (192, 128):  # the only two different sizes that the operator takes
        query, key, value = (F.pad(x, (0, max(sizes) - x.shape[2])) for x in (query, key, value))
    result, totals = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(),
        key,
        value.contiguous(),
        atten_mask=attention.triangle(query.device) if is_causal else None,
        actual_seq_lengths=[len(query)],
        actual_seq_lengths_kv=[len(key)],
        num_heads=heads.number,
        num_key_value_heads=heads.number,
        scale=heads.scale,
        input_layout="TND",
        sparse_mode=attention.CAUSAL if is_causal else 0,
        softmax_lse_flag=True,
    )
    return result[..., : sizes[1]], totals


def _plan(step: AttentionMetadata) -> tuple[list[Run], list[tuple[Batch, Tensor]]]:
    """Return a step's prefills, and its batches of decodes with their lengths."""
    single, longer = attention_batches.split(step, None)
    for run in longer:
        for back in range(run.queries if run.queries <= _FEW_QUERIES else 0):
            token = run.first_token + run.queries - 1 - back
            single.append(run._replace(first_token=token, queries=1, keys=run.keys - back))
    return [run for run in longer if run.queries > _FEW_QUERIES], [
        (Batch(runs, step), attention_batches.lengths([run.keys for run in runs]))
        for runs in attention_batches.packed(sorted(single))
    ]
