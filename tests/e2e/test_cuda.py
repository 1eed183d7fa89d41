"""The CUDA platform in each of vLLM's modes. It needs a GPU, so CI does not run it."""

import pytest
from vllm import SamplingParams

from support import engines, models

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

PROMPTS = models.random_prompts(1, 7, 33, 90, 150)
STEPS = 24
WIDER = dict(hidden_size=256, intermediate_size=256, initializer_range=0.08)
SHAPES = {
    "llama": WIDER,
    "gemma3": WIDER | dict(head_dim=64, query_pre_attn_scalar=64),
    "qwen3-moe": WIDER | dict(head_dim=64, moe_intermediate_size=128),
    "deepseek": WIDER | dict(qk_nope_head_dim=32, qk_rope_head_dim=32, moe_intermediate_size=128),
}
MODES = {
    "eager": dict(enforce_eager=True),
    "graphs": dict(compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")),
    "default": {},
}
FUSED = "rms_norm,gemma_rms_norm,silu_and_mul,gelu_and_mul,rotary_embedding,fused_moe,grouped_topk"
BACKENDS = {
    "measured": dict(VLLM_FL_STRICT="1"),
    "reference": dict(VLLM_FL_PREFER="reference"),
    "flagos": dict(VLLM_FL_PREFER="flagos", VLLM_FL_FLAGOS_WHITELIST=f"{FUSED},topk_softmax"),
    "all-of-flaggems": dict(VLLM_FL_PREFER="flagos"),
}


@pytest.mark.parametrize(
    ("shape", "mode", "backends", "dtype"),
    [
        ("llama", "default", "measured", "bfloat16"),
        ("llama", "eager", "all-of-flaggems", "float16"),
        ("gemma3", "default", "flagos", "bfloat16"),
        ("qwen3-moe", "default", "flagos", "float16"),
        ("qwen3-moe", "graphs", "reference", "bfloat16"),
        ("qwen3-moe", "eager", "measured", "float16"),
        ("deepseek", "graphs", "measured", "float16"),
        ("deepseek", "default", "reference", "float16"),
    ],
)
def test_tokens_stay_near_transformers(tmp_path, monkeypatch, shape, mode, backends, dtype):
    for name, value in BACKENDS[backends].items():
        monkeypatch.setenv(name, value)
    model = models.tiny(shape, tmp_path, **SHAPES[shape])
    small = dict(max_num_seqs=8, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.05)
    with engines.running_tiny(model, dtype=dtype, **small, **MODES[mode]) as llm:
        outputs = engines.greedy(llm, PROMPTS, STEPS)
        options = dict(repetition_penalty=1.2, top_p=0.9, logprobs=2, detokenize=False)
        sampled = engines.generate(llm, PROMPTS * 2, SamplingParams(ignore_eos=True, **options))
        (choices,), (patches,) = map(llm.collective_rpc, ("probe_operators", "probe_patches"))

    assert all(len(request.outputs[0].token_ids) == 16 for request in sampled)
    assert "failed" not in patches.values()
    if backends != "measured":
        assert {choice["backend"] for choice in choices} == {BACKENDS[backends]["VLLM_FL_PREFER"]}
    # Half precision may flip a near tie, so each token is judged on the engine's own prefix.
    reference, regrets = models.Reference(model), []
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        logits = reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
        regrets += ((logits.amax(dim=1) - logits[range(STEPS), tokens]) / logits.std()).tolist()
    assert regrets.count(0) >= 0.85 * len(regrets)
    assert sum(regrets) / len(regrets) < 0.02
