"""The whole engine on the simulated NPU."""

import pytest
from vllm import SamplingParams

from support import engines, models, npu, npu_models

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.20")]

# Up to three blocks of 128, in chunks that mix prefills with decodes.
PROMPTS = models.random_prompts(1, 7, 40, 125, 270)
STEPS = 10
PROBE = "support.npu_probe.NPUProbe"
OPTIONS = dict(max_num_batched_tokens=96, max_num_seqs=8, worker_extension_cls=PROBE)
UNTRIED = dict(VLLM_FL_TRIAL="0")

NORMS = {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
PAGED = {"_npu_reshape_and_cache", "_npu_paged_attention", "_npu_rotary_embedding"}
FUSED, SPLIT = "npu_fused_infer_attention_score", "_npu_paged_attention_splitfuse"
EXPERTS, ROUTER = "npu_grouped_matmul", "npu_moe_gating_top_k"
GEMMA = {"npu_gemma_rms_norm", "npu_rotary_mul"}


def serve(shape, folder, options):
    """Generate, and measure how far each token's logit lies below the best of transformers'."""
    model = npu_models.tiny(shape, folder)
    with engines.running_tiny(model, **OPTIONS | options) as llm:
        llm.collective_rpc("probe_npu")
        tokens = engines.greedy(llm, PROMPTS, STEPS)
        found = dict(ranks=llm.collective_rpc("probe_npu"))
        found["prefix_hits"] = engines.cached_tokens(llm, PROMPTS[-1])
        cached = engines.greedy(llm, PROMPTS[-1:], STEPS)
        seeded = SamplingParams(
            seed=1, max_tokens=4, top_p=0.9, logprobs=2, presence_penalty=1, detokenize=False
        )
        sampled = [engines.generate(llm, PROMPTS[1:2], seeded)[0].outputs[0] for _ in range(2)]
        found["sampled"] = [list(output.token_ids) for output in sampled]
        found["patches"] = llm.collective_rpc("probe_patches")[0]
        if len(found["ranks"]) > 1:
            found["collectives"] = llm.collective_rpc("probe_collectives")
    reference, found["gaps"] = models.Reference(model), []
    for prompt, answer in zip([*PROMPTS, PROMPTS[-1]], tokens + cached, strict=True):
        logits = reference.logits(prompt + answer)[len(prompt) - 1 : -1]
        found["gaps"] += (logits.amax(dim=1) - logits[range(STEPS), answer]).tolist()
    return found


def assert_like_transformers(found, shape, dtype):
    tolerance, share = {"float32": (0, 1), "float16": (0.03, 0.95), "bfloat16": (0.2, 0.85)}[dtype]
    if (shape, dtype) == ("deepseek", "float16"):
        tolerance = 0.5  # one rounding can send a token to another expert
    assert max(found["gaps"]) <= tolerance
    assert found["gaps"].count(0) >= share * len(found["gaps"])
    assert found["ranks"][0]["dtype"] == f"torch.{dtype}"


def case(chip, shape, ranks, dtype, operators, *releases):
    name = f"{chip}-{shape}-{dtype}-tp{ranks}"
    marks = pytest.mark.full(*releases)
    if shape == "qwen2" and not npu_models.QWEN2_IS_VLLMS:
        operators = operators - {"npu_add_rms_norm", "_npu_rotary_embedding"}
    return pytest.param(chip, shape, ranks, dtype, operators, id=name, marks=marks)


@pytest.mark.parametrize(
    ("chip", "shape", "ranks", "dtype", "operators"),
    [
        case("A2", "qwen2", 1, "bfloat16", {*NORMS, *PAGED, FUSED}, "0.20.2"),
        case("A2", "qwen2", 2, "float16", {*NORMS, *PAGED, FUSED}),
        case("A2", "gemma3", 1, "bfloat16", {*GEMMA, *PAGED, FUSED}, "0.35.0"),
        case("A2", "gemma3", 2, "bfloat16", {*GEMMA, *PAGED, FUSED}),
        case("A2", "deepseek", 1, "float32", {*NORMS, "npu_rotary_mul", EXPERTS, ROUTER}, "0.35.0"),
        case("A2", "deepseek", 2, "float32", {*NORMS, "npu_rotary_mul", EXPERTS, ROUTER}),
        case("A2", "deepseek", 2, "float16", {*NORMS, *PAGED, FUSED, EXPERTS, ROUTER}, "0.20.2"),
        case("310P", "qwen2", 1, "float16", {*NORMS, *PAGED, SPLIT}),
        case("310P", "qwen2", 2, "float16", {*NORMS, *PAGED, SPLIT}, "0.35.0"),
        case("310P", "gemma3", 1, "float32", {"npu_rms_norm"}, "0.20.2"),
        case("310P", "gemma3", 2, "float32", {"npu_rms_norm"}),
        case("310P", "deepseek", 1, "float16", {*NORMS, *PAGED, SPLIT, EXPERTS}, "0.20.2"),
        case("310P", "deepseek", 2, "float16", {*NORMS, *PAGED, SPLIT, EXPERTS}),
        case("310P", "mistral", 1, "float16", {*NORMS, *PAGED, SPLIT}),
        case("A5", "mistral", 1, "bfloat16", {*NORMS, "npu_apply_rotary_pos_emb", FUSED}),
        case("Ascend910A", "qwen2", 1, "float16", set()),
    ],
)
def test_tokens_follow_transformers(tmp_path, chip, shape, ranks, dtype, operators):
    options = dict(tensor_parallel_size=ranks, dtype=dtype if chip == "A2" else "auto")
    outcome = npu.run(serve, chip, shape, tmp_path, options, **UNTRIED)
    found = outcome.value
    assert_like_transformers(found, shape, dtype)
    assert found["prefix_hits"] >= 128
    assert found["sampled"][0] == found["sampled"][1]
    assert not {"failed", "displaced"} & set(found["patches"].values()), outcome.output
    assert "but the original" not in outcome.output
    for index, rank in enumerate(found["ranks"]):
        assert (rank["device"], rank["pinned"]) == (f"npu:{index}", True)
        called = {name for name in rank["calls"] if "npu_" in name}
        assert called >= operators
        assert bool(called) == bool(operators)
        assert rank["format"] == (29 if (chip, dtype) == ("310P", "float16") else 2)
        # vLLM reads the sampled tokens. None of our code reads anything.
        assert not [reader for reader in rank["reads"] if reader.startswith("vllm_fl")]
    if ranks > 1:
        assert found["ranks"][1]["calls"]["hccl.allreduce"] > 0
        assert found["collectives"] == [[2**40 + 1, 2**41 + 1, 2**40 + 1]] * 2
