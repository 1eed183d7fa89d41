"""Quantized checkpoints on the published torch-npu wheel."""

from functools import partial

import pytest
import torch

from cann import ledger
from support import engines, logprob_checks, models, npu, npu_models, quantized
from support.releases import NEWEST
from vllm_fl.probes.quantization import rounding

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

ROUND, INTEGERS, WEIGHTS = "npu_dynamic_quant", "npu_quant_matmul", "npu_weight_quant_batchmatmul"
GROUPED, GROUPED_310P = "npu_grouped_matmul", "npu_quant_grouped_matmul_dequant"
# Each token takes every expert, or a rounding would send some to another.
SHAPES = {
    "qwen3-moe": dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=64),
    "deepseek": dict(n_routed_experts=4, n_group=1, topk_group=1),
    "qwen2": {},
}
W4A16 = dict(weights=dict(num_bits=4, strategy="group", group_size=32))
WRITERS = {
    "w8a8": lambda *folders: quantized.compressed(*folders, quantized.W8A8),
    "w4a16": lambda *folders: quantized.compressed(*folders, W4A16),
    "awq": quantized.awq,
    "gptq-8": partial(quantized.gptq, bits=8, group=-1, sym=False),
    "fp8": partial(quantized.fp8, block=[16, 16]),
}


def serve(model, options):
    options |= dict(worker_extension_cls="support.npu_probe.NPUProbe", num_gpu_blocks_override=20)
    with engines.running_tiny(model, **logprob_checks.OPTIONS, **options) as llm:
        llm.collective_rpc("probe_uses")
        return logprob_checks.run(llm), llm.collective_rpc("probe_uses")[-1]


def case(chip, scheme, shape, dtype, operators, in_ci=False, rounded=None, **options):
    name = "-".join([chip, scheme, shape, dtype, *options])
    marks = pytest.mark.nightly(also_in_ci=[NEWEST] * in_ci)
    values = chip, scheme, shape, dtype, operators, rounded, options
    return pytest.param(*values, id=name, marks=marks)


EP = dict(tensor_parallel_size=2, enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("chip", "scheme", "shape", "dtype", "operators", "rounded", "options"),
    [
        case("A2", "w8a8", "qwen3-moe", "bfloat16", {ROUND, INTEGERS, GROUPED}, True, "layers"),
        case("A2", "w8a8", "qwen3-moe", "float16", {INTEGERS, GROUPED}, False, "layers", **EP),
        case("A2", "awq", "qwen3-moe", "float16", {WEIGHTS, GROUPED}),
        case("A2", "w4a16", "deepseek", "bfloat16", {WEIGHTS, GROUPED}),
        case("A2", "gptq-8", "qwen2", "bfloat16", {WEIGHTS}),
        case("A2", "fp8", "deepseek", "bfloat16", {GROUPED}),
        case("310P", "w8a8", "qwen3-moe", "float16", {INTEGERS, GROUPED_310P}, False, "layers"),
        case("310P", "awq", "qwen3-moe", "float16", {GROUPED}),
    ],
)
def test_it_follows_transformers(tmp_path, chip, scheme, shape, dtype, operators, rounded, options):
    plain = npu_models.tiny(shape, tmp_path / "plain", **SHAPES[shape])
    model = WRITERS[scheme](tmp_path / "plain", tmp_path / "quantized")
    outcome = npu.run(serve, chip, model, options | dict(dtype=dtype), VLLM_FL_TRIAL="0")
    answers, uses = outcome.value

    def expected(dtype):
        reference, found = models.Reference(plain, dtype), []
        logits_of = rounding(reference, rounded) if rounded else reference.logits
        for answer in answers:
            rows = logits_of(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
            steps = zip(rows.float().log_softmax(dim=1), answer.logprobs, strict=True)
            found += [row[list(step)] for row, step in steps]
        return torch.cat(found)

    ours = torch.tensor([x for each in answers for step in each.logprobs for x in step.values()])
    exact = expected(torch.float32)
    errors, own = (ours - exact).abs(), (expected(getattr(torch, dtype)) - exact).abs()
    print(f"largest error: {errors.max():.2g}; transformers' own: {own.max():.2g}")
    assert errors.max() <= 2 * own.max()
    assert errors.mean() <= 2 * own.mean()
    uses = [ledger.Use(*use) for use in uses]
    assert {use.operator.partition("::")[2] for use in uses} >= operators
    waits = {use.caller for use in uses if use.kernel == "wait" and "quantized" in use.caller}
    assert not waits
    # No step expands a weight, or converts one.
    assert not [use for use in uses if use.caller.startswith("vllm_fl.ops.quantization")]
