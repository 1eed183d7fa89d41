"""Counts what a decode step asks of an Ascend chip, on the stand-in for CANN.

    python benchmarks/npu_counts.py [--chip A2|310P]

A layer's figures are the difference between a model and a deeper one. Bytes are those of each
kernel's operands. Matmuls and attention are left out of them, as is the table of a gather or a
scatter. A call is a kernel's launch, a copy, or one that replays or updates a graph.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import _support  # noqa: F401

from vllm_fl.settings import LOOPBACK

os.environ.update(LOOPBACK, OMP_NUM_THREADS="1")
os.environ["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)  # the engines import this file

from support import engines, models, npu, npu_models

BATCH, STEPS, DEPTH = 4, 4, 32
SIZES = dict(hidden_size=256, head_dim=64)
LINEAR, FULL = "linear_attention", "full_attention"
_MATMULS = re.compile(r"Mm|[mM]at[mM]ul|Gemm|Attention|ReshapeAndCache|RecurrentGated")


def settings(name, layers):
    found = SIZES | dict(num_hidden_layers=layers)
    if name == "hybrid":
        return "qwen3.5", found | dict(layer_types=[LINEAR, LINEAR, LINEAR, FULL] * (layers // 4))
    return {"dense": "llama", "MoE": "qwen3-moe"}[name], found


def size(use):
    is_indexed = "Index" in use.kernel or "Embedding" in use.kernel
    return sum(x for x in use.sizes if not (is_indexed and x == max(use.sizes)))


def tally():
    from cann import graphs, ledger

    uses = [(use, count) for use, count in ledger.recent.items() if use.kernel != "wait"]
    return (
        sum(count for _, count in uses),
        sum(size(use) * count for use, count in uses if not _MATMULS.search(use.kernel)),
        sum(ledger.launches.values()) + graphs.variable("copies").value,
    )


def measure(model, is_eager):
    """The kernels, bytes and calls of one decode step."""
    options = dict(dtype="auto", max_num_seqs=BATCH, max_model_len=256, num_gpu_blocks_override=160)
    options |= dict(enable_prefix_caching=False)
    with engines.running_tiny(
        model, enforce_eager=is_eager, async_scheduling=False, **options
    ) as llm:
        totals = []
        for seed, tokens in enumerate((2, 2, 2 + STEPS)):
            engines.greedy(llm, models.random_prompts(*[8] * BATCH, seed=seed), tokens)
            totals.append(tally())
    return [(c - b - (b - a)) / STEPS for a, b, c in zip(*totals, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=("A2", "310P"), default="A2")
    chip = parser.parse_args().chip
    variables = dict(VLLM_FL_TRIAL="0", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    print(f"{'':8}{'a layer':^26}{f'calls in a step of {DEPTH} layers':^36}")
    print(f"{chip:8}{'kernels':>10}{'other KiB':>12}{'eager':>12}{'replayed':>10}{'ratio':>8}")
    for name in ("dense", "MoE", "hybrid"):
        found = {}
        with tempfile.TemporaryDirectory() as folder:
            for layers, is_eager in ((4, True), (DEPTH, True), (DEPTH, False)):
                shape, sizes = settings(name, layers)
                model = npu_models.tiny(shape, Path(folder, str(layers)), **sizes)
                found[layers, is_eager] = npu.run(measure, chip, model, is_eager, **variables).value
        pairs = zip(found[4, True], found[DEPTH, True], strict=True)
        kernels, moved, _ = ((deep - shallow) / (DEPTH - 4) for shallow, deep in pairs)
        eager, replayed = found[DEPTH, True][2], found[DEPTH, False][2]
        print(
            f"{name:8}{kernels:10.1f}{moved / 1024:12.0f}{eager:12.0f}{replayed:10.0f}"
            f"{replayed / eager:8.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
