"""Paged attention on Ascend: the KV cache layouts that its operators read, and their calls."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention_batches, chips, graphs, kv_cache_format
from vllm_fl.devices.ascend.attention_batches import Batch, Run
from vllm_fl.devices.ascend.kv_cache_format import FRACTAL_NZ
from vllm_fl.ops.attention import trial
from vllm_fl.ops.attention.metadata import AttentionMetadata, GraphInputs
from vllm_fl.ops.attention.pages import Heads, LayoutError, Pages, attend_dense
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.tensors import Rows, put_rows, take_rows, upload

CAUSAL, _BAND = 3, 4  # the fused operator's sparse modes
_PACKED_SIZE = 256  # the largest head that its packed layout, TND, takes
_MASK_SIZE = 2048
_HIDDEN = -10_000.0  # as the vendor advises: infinity could leave a block's softmax at NaN


Call = Callable[["AscendPages", Tensor, Heads, Tensor], None]
"""One planned operator call. It takes a layer's cache, queries, heads and output."""


def refusal(spec: Spec) -> str | None:
    """Return why the chip's attention operators do not take a layer, or ``None``."""
    chip = chips.current()
    heads, size, block = spec["heads"], spec["head_size"], spec["block_size"]
    largest = 256 if chip.fractal else 512
    if spec["adjusted"]:
        return "its operators take neither soft caps nor ALiBi"
    if size % 16 or size > largest:
        return f"its operators take head sizes up to {largest} in steps of 16, not {size}"
    if chip.fractal and not kv_cache_format.has_fractal_cache():
        return "its operators need a FRACTAL_NZ cache, which recurrent states cannot share"
    if not chip.page_size(size, block):
        return f"its operators do not take blocks of {block} with a head size of {size}"
    if not chip.fractal and (heads > min(256, 64 * spec["kv_heads"]) or heads * size >= 65_535):
        return f"its operators do not take {heads} heads on {spec['kv_heads']} key heads"
    return None


def graph_refusal(spec: Spec, slides: bool) -> str | None:
    """Return why a graph cannot hold a layer's attention, or ``None``."""
    if spec["head_size"] > _PACKED_SIZE:
        return f"its heads of {spec['head_size']} need padding that is planned on the host"
    if slides and chips.current().fractal:
        return "this chip's mask for a sliding window is planned on the host"
    return None


def bind(cache: Tensor, device: torch.device) -> AscendPages:
    """The ``attention`` kernel: wraps a layer's KV cache."""
    chip, (_, kv_heads, block, both) = chips.current(), cache.shape
    page, by_slot = chip.page_size(both // 2, block), cache.transpose(1, 2)
    if not page or not (cache.is_meta if chip.fractal else by_slot.is_contiguous()):
        raise LayoutError("vLLM laid the KV cache out in another way than asked")
    cache = by_slot.reshape(-1, page, kv_heads, both).transpose(1, 2)
    return FractalPages(cache, device) if chip.fractal else PlainPages(cache)


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Run the attention trial. On the 310P the kernel gets a meta cache, as it does from vLLM."""

    def kernel(cache: Tensor, device: torch.device) -> AscendPages:
        return bind(cache.to("meta") if chips.current().fractal else cache, device)

    return trial.disagreement(kernel, spec, device)


class AscendPages(Pages):
    """A KV cache with separate key and value tensors, as Ascend's operators take them."""

    keys: Tensor
    values: Tensor
    _spacing: int
    """Block ``n`` is entry ``n * _spacing`` of the keys and of the values."""

    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        atb, step = chips.current().atb, attention_batches.in_pages(step, self.block_size)
        if "slots" not in step.prepared:
            slots = self._spaced(step.slots.clamp(min=0) if step.graph_inputs else step.slots)
            step.prepared["slots"] = slots.int() if atb else slots
        slots = step.prepared["slots"]
        if atb:
            torch_npu._npu_reshape_and_cache(
                key.contiguous(), value.contiguous(), self.keys, self.values, slots
            )
        else:
            self.keys.flatten(0, 1).index_copy_(0, slots, key)
            self.values.flatten(0, 1).index_copy_(0, slots, value)

    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        step = attention_batches.in_pages(step, self.block_size)
        kind = (heads.window, heads.sinks is None, self.head_size)
        if kind not in step.prepared:
            inputs = step.graph_inputs
            calls = [self._plan_graph(step, inputs)] if inputs else self._plan(step, heads)
            step.prepared[kind] = list(calls)
        for call in step.prepared[kind]:
            call(self, query, heads, output)

    def _spaced(self, slots: Tensor) -> Tensor:
        skipped = self.block_size * (self._spacing - 1)
        return slots + slots // self.block_size * skipped if skipped else slots

    @abstractmethod
    def _plan(self, step: AttentionMetadata, heads: Heads) -> Iterator[Call]: ...

    @abstractmethod
    def _plan_graph(self, step: AttentionMetadata, inputs: GraphInputs) -> Call:
        """Plan one call for a padded batch of decodes. Padding attends to the null block."""


class PlainPages(AscendPages):
    """A KV cache in vLLM's own memory: each block holds its keys, and then its values.

    The operators want two dense caches. They get that memory twice, the second time half a block
    later, with every block number doubled. So vLLM can still copy, clear and share blocks.
    """

    _spacing = 2

    def __init__(self, cache: Tensor) -> None:
        super().__init__(cache)
        self._blocks = cache.transpose(1, 2)
        halves = self._blocks.view(-1, self.block_size, self.kv_heads, self.head_size)
        self.keys, self.values = halves[:-1], halves[1:]

    def write(self, step: AttentionMetadata, key: Tensor, value: Tensor) -> None:
        attention_batches.clear_new_blocks(
            attention_batches.in_pages(step, self.block_size), self._blocks
        )
        super().write(step, key, value)

    def attend(self, step: AttentionMetadata, query: Tensor, heads: Heads, output: Tensor) -> None:
        super().attend(step, query, heads, output)
        # The operators are causal, so a chunk with an image is done again, over gathered keys.
        images = attention_batches.image_rows(step)
        for call in step.prefills(heads.window) if images else ():
            rows = call.tokens
            assert isinstance(rows, slice)
            if any(image.start < rows.stop and rows.start < image.stop for image in images):
                slots = self._spaced(call.slots[0])
                key, value = (
                    x.flatten(0, 1).index_select(0, slots).transpose(0, 1)[None]
                    for x in (self.keys, self.values)
                )
                output[rows] = attend_dense(query[rows], key, value, heads, call)

    def _plan(self, step: AttentionMetadata, heads: Heads) -> Iterator[Call]:
        plain, masked = attention_batches.split(step, heads.window)
        if self.head_size <= _PACKED_SIZE:
            # vllm-ascend keeps the A5's decodes apart from its prefills.
            for kind in (
                (plain, masked) if chips.current() is chips.A5 else [sorted(plain + masked)]
            ):
                for runs in attention_batches.packed(kind, len(self.keys)):
                    yield partial(_packed, Batch(runs, step, self._spacing))
            return
        for runs in attention_batches.alike(plain, len(self.keys)):
            small = self.keys.numel() < 2**31 and max(run.keys for run in runs) <= 2**18
            yield self._padded(runs, step, 1 if small else 2)
        for runs in attention_batches.alike(masked, len(self.keys)):
            # Given one query to a request, the operator would ignore the window.
            yield self._padded(runs, step, max(2, runs[0].queries))

    def _padded(self, runs: list[Run], step: AttentionMetadata, width: int) -> Call:
        batch = Batch(runs, step, self._spacing)
        return partial(_padded, batch, *batch.padding(width))

    def _plan_graph(self, step: AttentionMetadata, inputs: GraphInputs) -> Call:
        return partial(_packed_in_graph, step.block_table * self._spacing, inputs)


class FractalPages(AscendPages):
    """The 310P's KV cache, in FRACTAL_NZ. vLLM's meta tensor gives only its size."""

    _spacing = 1

    def __init__(self, cache: Tensor, device: torch.device) -> None:
        super().__init__(cache)
        shape = [len(cache), self.kv_heads * self.head_size // 16, self.block_size, 16]
        # Zeroed, because a mask does not hide a NaN.
        self.keys, self.values = (
            torch_npu.empty_with_format(
                shape, dtype=cache.dtype, device=device, acl_format=FRACTAL_NZ
            ).zero_()
            for _ in range(2)
        )

    def _plan(self, step: AttentionMetadata, heads: Heads) -> Iterator[Call]:
        window = heads.window
        plain, masked = attention_batches.split(step, window)
        for runs in attention_batches.packed(plain):
            batch = Batch(runs, step, self._spacing)
            keys = upload(attention_batches.lengths(batch.keys), batch.device)
            yield partial(_decode, batch.tokens, batch.table, keys)
        for runs in attention_batches.packed(masked):
            batch = Batch(runs, step, self._spacing)
            keys = upload(attention_batches.lengths(batch.keys), batch.device)
            # With the fixed mask, a 310P has let queries see later keys in contexts over its size.
            if max(batch.keys) <= min(window or _MASK_SIZE, _MASK_SIZE) and _has_fixed_mask():
                kernel, mask = (
                    torch_npu._npu_paged_attention_splitfuse_v2,
                    _fixed_mask(batch.device),
                )
            else:
                kernel, mask = torch_npu._npu_paged_attention_splitfuse, self._mask(batch, window)
            yield partial(
                _split_fuse, kernel, batch, keys, attention_batches.lengths(batch.queries), mask
            )

    def _plan_graph(self, step: AttentionMetadata, inputs: GraphInputs) -> Call:
        return partial(_decode, slice(None), step.block_table, inputs.on_device.clamp(min=1))

    def _mask(self, batch: Batch, window: int | None) -> Tensor:
        """Build the mask for this step's rows only.

        A full one is quadratic in the context length.
        """
        positions = batch.positions().int()
        padded = upload(F.pad(positions, (0, -len(positions) % 16)), batch.device)[:, None]
        width = batch.table.shape[1] * self.block_size
        keys = torch.arange(width, dtype=torch.int32, device=batch.device).view(1, -1, 1, 16)
        hidden = keys > padded
        if window is not None:
            hidden |= keys <= padded - window
        hidden = hidden.half()  # frees the booleans before the cast makes its copy
        return torch_npu.npu_format_cast(hidden.mul_(_HIDDEN), FRACTAL_NZ)


@cache
def _has_fixed_mask() -> bool:
    """Whether both torch_npu and CANN's ATB have the operator that takes one fixed causal mask."""
    return hasattr(torch_npu, "_npu_paged_attention_splitfuse_v2") and chips.has_cann(9, 1)


@cache
def _fixed_mask(device: torch.device) -> Tensor:
    return triangle(device).half().mul_(_HIDDEN)


def _decode(
    tokens: Rows,
    table: Tensor,
    keys: Tensor,
    pages: AscendPages,
    query: Tensor,
    heads: Heads,
    output: Tensor,
) -> None:
    rows = query[tokens].contiguous()
    in_place = isinstance(tokens, slice) and output.is_contiguous()
    result = output[tokens] if in_place else torch.empty_like(rows)
    torch_npu._npu_paged_attention(
        query=rows,
        key_cache=pages.keys,
        value_cache=pages.values,
        num_kv_heads=pages.kv_heads,
        num_heads=heads.number,
        scale_value=heads.scale,
        block_table=table,
        context_lens=keys,
        out=result,
    )
    if not in_place:
        put_rows(output, tokens, result)


def _split_fuse(
    kernel: Callable[..., None],
    batch: Batch,
    keys: Tensor,
    queries: Tensor,
    mask: Tensor,
    pages: AscendPages,
    query: Tensor,
    heads: Heads,
    output: Tensor,
) -> None:
    rows = query[batch.tokens].contiguous()
    result = torch.empty_like(rows)
    kernel(
        query=rows,
        key_cache=pages.keys,
        value_cache=pages.values,
        block_table=batch.table,
        context_lens=keys,
        mask=mask,
        seq_len=queries,
        num_kv_heads=pages.kv_heads,
        num_heads=heads.number,
        scale_value=heads.scale,
        out=result,
    )
    put_rows(output, batch.tokens, result)


def _packed(batch: Batch, pages: AscendPages, query: Tensor, heads: Heads, output: Tensor) -> None:
    result, totals = torch_npu.npu_fused_infer_attention_score(
        take_rows(query, batch.tokens).contiguous(),
        actual_seq_lengths=list(accumulate(batch.queries)),
        actual_seq_lengths_kv=batch.keys,
        block_table=batch.table,
        **_fused_options(pages, heads, "TND"),
    )
    put_rows(output, batch.tokens, _beside_sinks(result, totals, heads))


def _packed_in_graph(
    table: Tensor,
    inputs: GraphInputs,
    pages: AscendPages,
    query: Tensor,
    heads: Heads,
    output: Tensor,
) -> None:
    """The operator's lengths are host values, which a graph freezes, so it is an updated task."""
    options = _fused_options(pages, heads, "TND")
    options["actual_seq_lengths"] = list(range(1, len(query) + 1))

    def lengths() -> list[int]:
        return [length or 1 for length in inputs.on_host()]

    def launch(rows: Tensor, table: Tensor, workspace: Tensor, *out: Tensor) -> None:
        torch_npu.npu_fused_infer_attention_score.out(
            rows,
            actual_seq_lengths_kv=lengths(),
            block_table=table,
            workspace=workspace,
            out=out,
            **options,
        )

    rows = query.contiguous()
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
        rows, actual_seq_lengths_kv=lengths(), block_table=table, **options
    )
    in_place = heads.sinks is None and output.is_contiguous()
    result = output if in_place else torch.empty_like(rows)
    totals = rows.new_empty(*rows.shape[:2], 1, dtype=torch.float32)
    graphs.launch_with_updates(launch, rows, table, workspace, result, totals)
    if not in_place:
        output.copy_(_beside_sinks(result, totals, heads))


def _padded(
    batch: Batch,
    rows: Tensor,
    real: Tensor,
    pages: AscendPages,
    query: Tensor,
    heads: Heads,
    output: Tensor,
) -> None:
    options = _fused_options(pages, heads, "BSH")
    if rows.shape[1] == 1:
        options |= dict(atten_mask=None, sparse_mode=0)
    result, totals = torch_npu.npu_fused_infer_attention_score(
        query[rows].flatten(2).contiguous(),
        actual_seq_lengths=batch.queries,
        actual_seq_lengths_kv=batch.keys,
        block_table=batch.table,
        **options,
    )
    by_token = result.view(-1, heads.number, pages.head_size).index_select(0, real)
    if heads.sinks is not None:
        totals = totals.transpose(1, 2).flatten(0, 1).index_select(0, real)
    put_rows(output, batch.tokens, _beside_sinks(by_token, totals, heads))


def _fused_options(pages: AscendPages, heads: Heads, layout: str) -> dict[str, Any]:
    """Return a layer's arguments for ``npu_fused_infer_attention_score``."""
    return dict(
        key=pages.keys.flatten(2),
        value=pages.values.flatten(2),
        atten_mask=triangle(pages.keys.device),
        block_size=pages.block_size,
        num_heads=heads.number,
        num_key_value_heads=pages.kv_heads,
        scale=heads.scale,
        input_layout=layout,
        sparse_mode=_BAND if heads.window else CAUSAL,
        pre_tokens=heads.window - 1 if heads.window else 2**31 - 1,
        next_tokens=0,
        softmax_lse_flag=heads.sinks is not None,
    )


def _beside_sinks(result: Tensor, totals: Tensor, heads: Heads) -> Tensor:
    """Scale a result by the share that the sinks leave, given the softmax's log-sum-exp."""
    if heads.sinks is None:
        return result
    return (result * (totals - heads.sinks.float()[:, None]).sigmoid()).to(result.dtype)


@cache
def triangle(device: torch.device) -> Tensor:
    """Return the 2048 x 2048 causal mask that the sparse modes take for any lengths."""
    mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device="cpu")
    return upload(mask.triu(1), device)
