"""Tries a chip's attention operators against plain attention on the host."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.devices.ascend.batches import AscendStep
from vllm_fl.devices.ascend.pages import FractalPages, Heads, PlainPages
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import mismatch

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 3e-2}
_WINDOW = 40


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Runs a prefill, a mixed batch with a later chunk, and decodes; with a window and without."""
    block = spec["block_size"]
    steps = [(5, block + 3, 20, 18), (1, block - 10, 1, 7), (1, 1, 1, 1)]
    generator = torch.Generator().manual_seed(0)
    shape = (4, 2 * block, spec["heads"] + 2 * spec["kv_heads"], spec["head_size"])
    tokens = torch.randn(shape, generator=generator, device="cpu").to(spec.dtype)
    table = (1 + torch.randperm(8, generator=generator, device="cpu")).view(4, 2).int()
    sizes = [spec["heads"], spec["kv_heads"], spec["kv_heads"]]

    pages = _empty_pages(spec, device, blocks=9)
    lengths = [0] * 4
    for counts in steps:
        spans = [range(start, start + count) for start, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        request, position = torch.tensor(
            [(index, at) for index, span in enumerate(spans) for at in span], device="cpu"
        ).T
        slots = table[request, position // block].long() * block + position % block
        starts = [0, *accumulate(counts)]
        step = AscendStep(starts, lengths, table.to(device), block, slots.to(device))
        query, key, value = tokens[request, position].to(device).split(sizes, dim=1)
        pages.write(step, key, value)
        for window in (None, _WINDOW):
            heads = Heads(spec["heads"], spec["head_size"] ** -0.5, window)
            found = query.new_empty(query.shape)
            pages.attend(step, query, heads, found)
            pairs = zip(tokens, spans, strict=True)
            expected = torch.cat([_attend(row, sizes, span, heads) for row, span in pairs])
            if problem := mismatch(found, expected, _TOLERANCE[spec.dtype]):
                return problem
    return None


def _empty_pages(spec: Spec, device: torch.device, blocks: int) -> FractalPages | PlainPages:
    shape = (blocks, spec["block_size"], spec["kv_heads"], 2 * spec["head_size"])
    if chips.current().fractal:
        described = torch.empty(shape, dtype=spec.dtype, device="meta")
        return FractalPages(described.transpose(1, 2), device)
    return PlainPages(torch.zeros(shape, dtype=spec.dtype, device=device).transpose(1, 2))


def _attend(tokens: Tensor, sizes: list[int], span: range, heads: Heads) -> Tensor:
    query, key, value = tokens[: span.stop].float().split(sizes, dim=1)
    grouped = query[span.start :].unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qkgd,tkd->kgqt", grouped, key) * heads.scale
    positions = torch.arange(span.stop, device="cpu")
    distance = positions[span.start :, None] - positions
    scores.masked_fill_((distance < 0) | (distance >= (heads.window or span.stop)), -torch.inf)
    return torch.einsum("kgqt,tkd->qkgd", scores.softmax(dim=-1), value).flatten(1, 2)
