"""Paged attention on Ascend: the KV cache layouts that its operators read, and their calls."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention_batches, chips, kv_cache_format
from vllm_fl.devices.ascend.attention_batches import Batch, Run
from vllm_fl.devices.ascend.kv_cache_format import FRACTAL_NZ
from vllm_fl.ops.attention import trial
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.pages import Heads, LayoutError, Pages, attend_dense
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.tensors import put_rows, upload

_CAUSAL, _BAND = 3, 4  # the fused operator's sparse modes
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
            slots = self._spaced(step.slots)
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
            step.prepared[kind] = list(self._plan(step, heads))
        for call in step.prepared[kind]:
            call(self, query, heads, output)

    def _spaced(self, slots: Tensor) -> Tensor:
        skipped = self.block_size * (self._spacing - 1)
        return slots + slots // self.block_size * skipped if skipped else slots

    @abstractmethod
    def _plan(self, step: AttentionMetadata, heads: Heads) -> Iterator[Call]: ...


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
        fits = self.block_size * self.head_size <= 128 * 128
        if chips.current().atb and fits and heads.sinks is None:
            for runs in attention_batches.packed(plain):
                batch = Batch(runs, step, self._spacing)
                yield partial(_decode, batch, attention_batches.lengths(batch.keys))
        else:
            for runs in attention_batches.alike(plain, len(self.keys)):
                small = self.keys.numel() < 2**31 and max(run.keys for run in runs) <= 2**18
                yield self._padded(runs, step, 1 if small else 2)
        for runs in attention_batches.alike(masked, len(self.keys)):
            # Given one query to a request, the operator would ignore the window.
            yield self._padded(runs, step, max(2, runs[0].queries))

    def _padded(self, runs: list[Run], step: AttentionMetadata, width: int) -> Call:
        batch = Batch(runs, step, self._spacing)
        return partial(_fused, batch, *batch.padding(width))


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
            yield partial(
                _decode, batch, upload(attention_batches.lengths(batch.keys), batch.device)
            )
        for runs in attention_batches.packed(masked):
            batch = Batch(runs, step, self._spacing)
            keys = upload(attention_batches.lengths(batch.keys), batch.device)
            slides = window is not None and max(batch.keys) > window
            if not slides and _has_fixed_mask():
                kernel, mask = (
                    torch_npu._npu_paged_attention_splitfuse_v2,
                    _fixed_mask(batch.device),
                )
            else:
                kernel, mask = torch_npu._npu_paged_attention_splitfuse, self._mask(batch, window)
            yield partial(
                _split_fuse, kernel, batch, keys, attention_batches.lengths(batch.queries), mask
            )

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
    release = [int(part) for part in re.findall(r"\d+", torch_npu.npu.utils.get_cann_version())]
    return hasattr(torch_npu, "_npu_paged_attention_splitfuse_v2") and release[:2] >= [9, 1]


@cache
def _fixed_mask(device: torch.device) -> Tensor:
    return _triangle(device).half().mul_(_HIDDEN)


def _decode(
    batch: Batch, keys: Tensor, pages: AscendPages, query: Tensor, heads: Heads, output: Tensor
) -> None:
    rows = query[batch.tokens].contiguous()
    in_place = isinstance(batch.tokens, slice) and output.is_contiguous()
    result = output[batch.tokens] if in_place else torch.empty_like(rows)
    torch_npu._npu_paged_attention(
        query=rows,
        key_cache=pages.keys,
        value_cache=pages.values,
        num_kv_heads=pages.kv_heads,
        num_heads=heads.number,
        scale_value=heads.scale,
        block_table=batch.table,
        context_lens=keys,
        out=result,
    )
    if not in_place:
        put_rows(output, batch.tokens, result)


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


def _fused(
    batch: Batch,
    rows: Tensor,
    real: Tensor,
    pages: AscendPages,
    query: Tensor,
    heads: Heads,
    output: Tensor,
) -> None:
    # Queries are padded: torch_npu documents its packed layout for neither paging nor GQA.
    masked = rows.shape[1] > 1
    result, totals = torch_npu.npu_fused_infer_attention_score(
        query[rows].flatten(2).contiguous(),
        pages.keys.flatten(2),
        pages.values.flatten(2),
        atten_mask=_triangle(query.device) if masked else None,
        actual_seq_lengths=batch.queries,
        actual_seq_lengths_kv=batch.keys,
        block_table=batch.table,
        block_size=pages.block_size,
        num_heads=heads.number,
        num_key_value_heads=pages.kv_heads,
        scale=heads.scale,
        input_layout="BSH",
        sparse_mode=(_BAND if heads.window else _CAUSAL) if masked else 0,
        pre_tokens=heads.window - 1 if heads.window else 2**31 - 1,
        next_tokens=0,
        softmax_lse_flag=heads.sinks is not None,
    )
    by_token = result.view(-1, heads.number, pages.head_size).index_select(0, real)
    if heads.sinks is not None:
        # From the softmax's log-sum-exp, compute the share of attention that the sink leaves.
        totals = totals.transpose(1, 2).flatten(0, 1).index_select(0, real)
        shares = (totals - heads.sinks.float()[:, None]).sigmoid()
        by_token = (by_token * shares).to(by_token.dtype)
    put_rows(output, batch.tokens, by_token)


@cache
def _triangle(device: torch.device) -> Tensor:
    """Return the 2048 x 2048 causal mask that the sparse modes take for any lengths."""
    return upload(torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1), device)
