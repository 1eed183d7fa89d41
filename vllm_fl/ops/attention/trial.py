"""Tries a kernel of ``attention`` against plain attention on the host."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from vllm_fl.ops.attention.pages import Heads, Pages
from vllm_fl.ops.attention.plan import Step
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import mismatch

_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_WINDOW = 40


def disagreement(kernel: Callable[..., Pages], spec: Spec, device: torch.device) -> str | None:
    """Runs a prefill, a mixed batch with a later chunk, and decodes; with a window and without."""
    block = spec["block_size"]
    width = 2 * -(-64 // block)  # blocks to a request, so that it outgrows the window
    half = width // 2 * block
    steps = [(5, half + 3, 20, 18), (1, half - 10, 1, 7), (1, 1, 1, 1)]
    generator = torch.Generator().manual_seed(0)
    shape = (4, 2 * half, spec["heads"] + 2 * spec["kv_heads"], spec["head_size"])
    tokens = torch.randn(shape, generator=generator, device="cpu").to(spec.dtype)
    table = (1 + torch.randperm(4 * width, generator=generator, device="cpu")).view(4, -1).int()
    sizes = [spec["heads"], spec["kv_heads"], spec["kv_heads"]]

    pages = kernel(empty_cache(spec, device, blocks=4 * width + 1), device)
    lengths = [0] * 4
    for counts in steps:
        spans = [range(start, start + count) for start, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        request, position = torch.tensor(
            [(index, at) for index, span in enumerate(spans) for at in span], device="cpu"
        ).T
        slots = table[request, position // block].long() * block + position % block
        starts = [0, *accumulate(counts)]
        step = Step(starts, lengths, table.to(device), block, slots.to(device))
        query, key, value = tokens[request, position].to(device).split(sizes, dim=1)
        pages.write(step, key, value)
        for window in (None, _WINDOW):
            heads = Heads(spec["heads"], spec["head_size"] ** -0.5, window)
            if spec["adjusted"]:
                heads.soft_cap = 1.5
                heads.slopes = torch.linspace(0.01, 0.5, heads.number, device="cpu")
            found = query.new_empty(query.shape)
            pages.attend(step, query, heads, found)
            pairs = zip(tokens, spans, strict=True)
            expected = torch.cat([_attend(row, sizes, span, heads) for row, span in pairs])
            if problem := mismatch(found, expected, _TOLERANCE[spec.dtype]):
                return problem
    return None


def empty_cache(spec: Spec, device: torch.device, blocks: int) -> Tensor:
    """In the layout that our backend asks vLLM for."""
    shape = (blocks, spec["block_size"], spec["kv_heads"], 2 * spec["head_size"])
    return torch.zeros(shape, dtype=spec.dtype, device=device).transpose(1, 2)


def _attend(tokens: Tensor, sizes: list[int], span: range, heads: Heads) -> Tensor:
    query, key, value = tokens[: span.stop].float().split(sizes, dim=1)
    grouped = query[span.start :].unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qkgd,tkd->kgqt", grouped, key) * heads.scale
    positions = torch.arange(span.stop, device="cpu")
    distance = positions[span.start :, None] - positions
    if heads.soft_cap is not None and heads.slopes is not None:
        scores = (scores / heads.soft_cap).tanh() * heads.soft_cap
        scores -= heads.slopes.cpu().view(key.shape[1], -1, 1, 1) * distance
    scores.masked_fill_((distance < 0) | (distance >= (heads.window or span.stop)), -torch.inf)
    return torch.einsum("kgqt,tkd->qkgd", scores.softmax(dim=-1), value).flatten(1, 2)
