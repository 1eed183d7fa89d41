"""The trial of graphs: replays a kernel on other inputs than it was captured with, beside eager."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from vllm_fl.devices.ascend import attention, chips, kernels
from vllm_fl.devices.ascend.graphs import Graph
from vllm_fl.devices.ascend.kv_cache_format import FRACTAL_NZ
from vllm_fl.ops import backends
from vllm_fl.ops.attention.metadata import AttentionMetadata, GraphInputs
from vllm_fl.ops.attention.pages import Heads
from vllm_fl.ops.attention.trial import empty_cache
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.samples import TOLERANCE, Samples, laid_out, mismatch
from vllm_fl.ops.trial import comparable

_TOKENS = 5
_WINDOW = 40
_ENDS = dict(grouped_linear=2, quantized_grouped_linear=4)
"""The place among an operator's arguments of the row at which each expert's group ends."""


def spec_for(kernel: Spec) -> Spec:
    """Return the ``Spec`` of the trial for one use of a vendor kernel."""
    return Spec.of("graph", kernel.dtype, of=kernel)


def disagreement(spec: Spec, device: torch.device) -> str | None:
    """Return how a replay differs from eager, or ``None``."""
    inner, npu = spec["of"], chips.npu()
    with npu.stream(npu.Stream()):
        return (_attention if inner.op == "attention" else _operator)(inner, device)


def _operator(spec: Spec, device: torch.device) -> str | None:
    kernel, samples = backends.kernels(kernels.__name__)[spec.op], Samples(spec, device)
    args, others = list(laid_out(kernel, spec, samples(_TOKENS))), samples(_TOKENS)
    if spec.op == "linear":
        args[1] = torch_npu.npu_format_cast(args[1], FRACTAL_NZ)
    changing = [at for at, x in enumerate(args) if isinstance(x, Tensor) and len(x) == _TOKENS]
    if ends := _ENDS.get(spec.op):  # all rows take the first expert, and in the replay the last
        args[ends].fill_(_TOKENS)
        others[ends][:-1] = 0
        changing.append(ends)

    def refill() -> None:
        for at in changing:
            args[at].copy_(others[at])

    kernel.function(*args)
    with (graph := Graph()).capture():
        replayed = kernel.function(*args)
    refill()
    graph.replay()
    found = comparable(spec, replayed)
    refill()  # a kernel may work in place
    pairs = zip(found, comparable(spec, kernel.function(*args)), strict=True)
    return next(filter(None, (mismatch(*pair, TOLERANCE[spec.dtype]) for pair in pairs)), None)


def _attention(spec: Spec, device: torch.device) -> str | None:
    """Decode on two caches with the same contents, from a graph and eagerly."""
    generator, block = torch.Generator().manual_seed(0), spec["block_size"]
    sizes, size = [spec["heads"], spec["kv_heads"], spec["kv_heads"]], spec["head_size"]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.dtype).to(device)

    place, blocks = torch.device("meta") if chips.current().fractal else device, 2 * _TOKENS + 1
    replayed, eager = (attention.bind(empty_cache(spec, place, blocks), device) for _ in range(2))
    table = torch.arange(1, blocks, dtype=torch.int32, device="cpu").view(_TOKENS, 2)
    slots = torch.arange(blocks * block, device=device)
    filling = AttentionMetadata([0, len(slots)], [len(slots)], table.to(device), block, slots)
    context = normal(2, len(slots), sizes[1], size)
    for pages in (replayed, eager):
        pages.write(filling, *context)

    sinks = normal(sizes[0]) if "sinks" in dict(spec.shape) else None
    windows = [None] if chips.current().fractal else [None, _WINDOW]
    layers = [Heads(sizes[0], size**-0.5, window, sinks=sinks) for window in windows]

    def decode(pages: attention.AscendPages, step: AttentionMetadata, rows: Tensor) -> Tensor:
        query, key, value = rows.split(sizes, dim=1)
        pages.write(step, key, value)
        outputs: Tensor = query.new_empty(len(layers), *query.shape)
        for heads, output in zip(layers, outputs, strict=True):
            pages.attend(step, query, heads, output)
        return outputs

    # The graph's inputs. As in vLLM, it is captured on nothing but padding.
    rows, lengths = normal(_TOKENS, sum(sizes), size), [0] * _TOKENS
    buffers = torch.zeros_like(table), torch.full((_TOKENS,), -1), table.new_zeros(_TOKENS)
    its_table, its_slots, its_lengths = (x.to(device) for x in buffers)

    def padded() -> AttentionMetadata:
        step = AttentionMetadata([*range(_TOKENS + 1)], lengths, its_table, block, its_slots)
        step.graph_inputs = GraphInputs(its_lengths, lambda: lengths)
        return step

    decode(replayed, padded(), rows)
    with (graph := Graph()).capture():
        outputs = decode(replayed, padded(), rows)

    # Two requests pause, so their rows are padding, and then read what they had written before.
    for real in ([9, block + 2, 50, 3, 7], [10, block + 3, 51], [11, block + 4, 52, 4, 8]):
        count, padding = len(real), _TOKENS - len(real)
        lengths[:] = real + [0] * padding
        places = [(1 + 2 * row) * block + length - 1 for row, length in enumerate(real)]
        its_slots.copy_(torch.tensor(places + [-1] * padding, device="cpu"))
        its_lengths.copy_(table.new_tensor(lengths))
        its_table.copy_(torch.cat((table[:count], table.new_zeros(padding, 2))))
        rows.copy_(4 * normal(*rows.shape))
        graph.replay()
        found = outputs[:, :count].cpu()
        step = AttentionMetadata([*range(count + 1)], real, its_table, block, its_slots[:count])
        if problem := mismatch(found, decode(eager, step, rows[:count]), TOLERANCE[spec.dtype]):
            return problem
    return None
