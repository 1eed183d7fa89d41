"""Tests ``attention`` and ``latent_attention`` kernels against plain attention on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion, MLAPages
from vllm_fl.ops.attention.pages import Heads, Pages
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import mismatch

_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_WINDOW = 40
_Images = list[tuple[int, int]]


def disagreement(kernel: Callable[..., Pages], spec: Spec, device: torch.device) -> str | None:
    """Return how an ``attention`` kernel is wrong, or ``None``. Runs with and without a window."""
    sizes = [spec["heads"], spec["kv_heads"], spec["kv_heads"]]
    script = _Script(spec, device)
    tokens = script.normal(*script.shape, sum(sizes), spec["head_size"])
    pages = kernel(empty_cache(spec, device, script.blocks), device)
    extras = dict(spec.shape)
    sinks = 2 + script.normal(spec["heads"]).to(device) if "sinks" in extras else None
    images = {1: [(3, 30)], 3: [(19, 23)]} if "images" in extras else {}
    for step, spans, places in script.steps():
        step.mm_prefix_range = images or None
        query, key, value = tokens[places].to(device).split(sizes, dim=1)
        pages.write(step, key, value)
        for window in (None, _WINDOW):
            heads = Heads(spec["heads"], spec["head_size"] ** -0.5, window, sinks=sinks)
            if spec["adjusted"]:
                heads.soft_cap = 1.5
                heads.slopes = torch.linspace(0.01, 0.5, heads.number, device="cpu")
            found = query.new_empty(query.shape)
            pages.attend(step, query, heads, found)
            expected = _attend_each(tokens.split(sizes, dim=2), spans, heads, images)
            if problem := mismatch(found, expected, _TOLERANCE[spec.dtype]):
                return problem
    return None


def latent_disagreement(
    kernel: Callable[..., MLAPages], spec: Spec, device: torch.device
) -> str | None:
    """The same for MLA, against attention over every head's expanded keys and values."""
    number, rank, rope_size = spec["heads"], spec["rank"], spec["rope_size"]
    sizes = [spec["key_size"], spec["value_size"]]
    script = _Script(spec, device)
    queries = script.normal(*script.shape, number, sizes[0] + rope_size)
    latents, rotated = (
        script.normal(*script.shape, rank),
        script.normal(*script.shape, 1, rope_size),
    )
    weight = script.normal(number, sum(sizes), rank) * rank**-0.5
    keys, values = torch.einsum("rtl,hsl->rths", latents.float(), weight.float()).split(sizes, 3)
    keys = torch.cat((keys, rotated.float().expand(-1, -1, number, -1)), dim=3)

    shape = (script.blocks, spec["block_size"], rank + rope_size)
    pages = kernel(torch.zeros(shape, dtype=spec.dtype, device=device), device)
    expansion = Expansion(*weight.to(device).split(sizes, dim=1))
    for step, spans, places in script.steps():
        query = queries[places].to(device)
        pages.write(step, latents[places].to(device), rotated[places].to(device))
        for window in (None, _WINDOW):
            heads = Heads(number, query.shape[2] ** -0.5, window)
            found = query.new_empty(len(query), number, sizes[1])
            pages.attend(step, query, expansion, heads, found)
            expected = _attend_each((queries, keys, values), spans, heads, {})
            if problem := mismatch(found, expected, _TOLERANCE[spec.dtype]):
                return problem
    return None


class _Script:
    """The trial's workload: four requests in a prefill, a mixed batch and a decode step."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._dtype, self._block, self._device = spec.dtype, spec["block_size"], device
        self._generator = torch.Generator().manual_seed(0)
        width = 2 * -(-64 // self._block)  # blocks to a request, so that it outgrows the window
        self.shape, self.blocks = (4, width * self._block), 4 * width + 1

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._dtype)

    def steps(self) -> Iterator[tuple[AttentionMetadata, list[range], tuple[Tensor, Tensor]]]:
        """Yield each step, its requests' position ranges, and each token's request and position."""
        block, half, device = self._block, self.shape[1] // 2, self._device
        order = torch.randperm(self.blocks - 1, generator=self._generator, device="cpu")
        table, lengths = (1 + order).view(4, -1).int(), [0] * 4
        for counts in [(5, half + 3, 20, 18), (1, half - 10, 1, 7), (1, 1, 1, 1)]:
            spans = [range(at, at + count) for at, count in zip(lengths, counts, strict=True)]
            lengths = [span.stop for span in spans]
            request, position = torch.tensor(
                [(index, at) for index, span in enumerate(spans) for at in span], device="cpu"
            ).T
            slots = table[request, position // block].long() * block + position % block
            starts = [0, *accumulate(counts)]
            step = AttentionMetadata(starts, lengths, table.to(device), block, slots.to(device))
            yield step, spans, (request, position)


def empty_cache(spec: Spec, device: torch.device, blocks: int) -> Tensor:
    """Return a zeroed KV cache in the layout that our backend asks vLLM for."""
    shape = (blocks, spec["block_size"], spec["kv_heads"], 2 * spec["head_size"])
    return torch.zeros(shape, dtype=spec.dtype, device=device).transpose(1, 2)


def _attend_each(
    tokens: Sequence[Tensor], spans: list[range], heads: Heads, images: dict[int, _Images]
) -> Tensor:
    """Return the expected attention output of each request.

    ``tokens`` are the queries, keys and values, as ``[requests, positions, heads, size]``.
    """
    by_request = enumerate(zip(*tokens, strict=True))
    return torch.cat([_attend(own, spans[at], heads, images.get(at, [])) for at, own in by_request])


def _attend(tokens: Sequence[Tensor], span: range, heads: Heads, images: _Images) -> Tensor:
    query, key, value = (x[: span.stop].float() for x in tokens)
    grouped = query[span.start :].unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qkgd,tkd->kgqt", grouped, key) * heads.scale
    positions = torch.arange(span.stop, device="cpu")
    distance = positions[span.start :, None] - positions
    if heads.soft_cap is not None and heads.slopes is not None:
        scores = (scores / heads.soft_cap).tanh() * heads.soft_cap
        scores -= heads.slopes.cpu().view(key.shape[1], -1, 1, 1) * distance
    ahead = distance < 0
    for first, last in images:
        inside = (first <= positions) & (positions <= last)
        ahead &= ~(inside[span.start :, None] & inside)
    scores.masked_fill_(ahead | (distance >= (heads.window or span.stop)), -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if heads.sinks is not None:
        total = total.logaddexp(heads.sinks.cpu().float().view(key.shape[1], -1, 1, 1))
    return torch.einsum("kgqt,tkd->qkgd", (scores - total).exp(), value).flatten(1, 2)
