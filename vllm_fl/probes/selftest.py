"""One engine of ``vllm-fl selftest --engine``: serves a tiny model, and compares and times it."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from vllm_fl.ops.manager import current
from vllm_fl.probes import checkpoints, engines, quantization
from vllm_fl.probes.checkpoints import Reference

# Sizes that vendors' kernels take.
_HEADS = dict(hidden_size=128, head_dim=64)
_EXPERTS = _HEADS | dict(moe_intermediate_size=64)
_STATES = dict(head_dim=128, linear_key_head_dim=128, linear_value_head_dim=128)
_W4A16 = dict(weights=dict(num_bits=4, strategy="group", group_size=32))
_MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "dense": ("llama", _HEADS, None),
    "moe": ("qwen3-moe", _EXPERTS, None),
    "hybrid": ("qwen3-next", _STATES | dict(num_experts=4, num_experts_per_tok=4), None),
    "w8a8": ("llama", _HEADS, quantization.W8A8),
    "w4a16-moe": ("qwen3-moe", _EXPERTS, _W4A16),
}
_BATCH, _STEPS = 4, 16


def serve(name: str, mode: str, dtype: str, folder: Path) -> dict[str, Any]:
    """Return what one engine has shown. ``mode`` is ``eager`` or ``graphs``."""
    shape, sizes, scheme = _MODELS[name]
    model = plain = checkpoints.tiny(shape, folder / "plain", **sizes)
    if shape == "qwen3-moe":
        checkpoints.widen_router_margins(plain)
    if scheme:
        model = quantization.compressed(plain, folder / "quantized", scheme)
    options = dict(
        num_gpu_blocks_override=64, gpu_memory_utilization=0.2, enable_prefix_caching=None
    )
    llm = engines.start(model, dtype=dtype, enforce_eager=mode == "eager", **options)
    found = engines.run(llm)
    milliseconds = _decode_step(llm)

    exact, tolerance = Reference(plain).logits, 1e-3
    if dtype != "float32":
        half = Reference(plain, getattr(torch, dtype))
        rough = quantization.rounding(half) if scheme is quantization.W8A8 else half.logits
        tolerance = 2 * float(engines.own_error(found, exact, rough))
    error = float(engines.errors(found, exact).max())
    (has_graphs,) = llm.collective_rpc(_has_graphs)
    problems = [] if error <= tolerance else [f"a log probability is off by {error:.2g}"]
    caches = llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
    if caches and not any(answer.cached for answer in found):
        problems.append("no request hit the prefix cache")
    return dict(
        problems=problems + current().complaints,
        has_graphs=has_graphs,
        error=f"{error:.2g}",
        tolerance=f"{tolerance:.2g}",
        decode_ms=round(milliseconds, 2),
        kernels={str(choice.spec): choice.backend for choice in current().choices},
    )


def _has_graphs(worker: Any) -> bool:
    return bool(current_platform.fl_device.has_graphs(worker.get_model(), worker.vllm_config))


def _decode_step(llm: LLM) -> float:
    """Return a decode step's milliseconds: what further tokens add to a request's time."""
    prompts = checkpoints.random_prompts(*[8] * _BATCH)

    def seconds(tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engines.generate(llm, prompts, params)
        return time.perf_counter() - start

    long, short = (min(seconds(tokens) for _ in range(3)) for tokens in (2 + _STEPS, 2))
    return (long - short) / _STEPS * 1000


if __name__ == "__main__":
    _name, _mode, _dtype, _result = sys.argv[1:]
    Path(_result).write_text(json.dumps(serve(_name, _mode, _dtype, Path.cwd())))
