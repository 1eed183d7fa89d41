"""The CUDA platform in each of vLLM's modes. It needs a GPU, so CI does not run it."""

import pytest
import torch
from vllm import SamplingParams

from support import engines, models
from support.processes import python, result
from vllm_fl import _machine
from vllm_fl.devices.cuda import device as cuda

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
    # Tuning its matmuls would take minutes.
    "all-of-flaggems": dict(VLLM_FL_PREFER="flagos", VLLM_FL_FLAGOS_BLACKLIST="mm,addmm,bmm"),
}
SMALL = dict(
    max_num_seqs=8,
    kv_cache_memory_bytes=2**28,
    gpu_memory_utilization=0.05,
    worker_extension_cls="support.gpu_probe.GPUProbe",
)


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
    with engines.running_tiny(model, dtype=dtype, **SMALL, **MODES[mode]) as llm:
        outputs = engines.greedy(llm, PROMPTS, STEPS)
        options = dict(repetition_penalty=1.2, top_p=0.9, logprobs=2, detokenize=False)
        sampled = engines.generate(llm, PROMPTS * 2, SamplingParams(ignore_eos=True, **options))
        (choices,), (patches,) = map(llm.collective_rpc, ("probe_operators", "probe_patches"))
        (devices,) = llm.collective_rpc("probe_devices")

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
    assert devices == ["cuda:0"] * 3


def test_a_uuid_chooses_the_card(tmp_path, monkeypatch):
    last = cuda.card(torch.cuda.device_count() - 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", last.uuid)
    model = models.tiny("llama", tmp_path, **WIDER)
    with engines.running_tiny(model, dtype="float16", enforce_eager=True, **SMALL) as llm:
        assert len(engines.greedy(llm, PROMPTS, 2)) == len(PROMPTS)
        assert llm.collective_rpc("probe_devices") == [["cuda:0"] * 3]
        assert llm.collective_rpc("probe_card") == [[last.name, last.uuid]]


def test_batch_invariance_holds_or_is_refused(tmp_path):
    # vLLM may read the variable as it is imported.
    model = models.tiny("llama", tmp_path, **WIDER)
    run = python("-m", "support.batch_invariance", model, VLLM_BATCH_INVARIANT="1")
    if _machine.vllm_has_kernels():
        alone, in_a_batch = result(run)
        assert alone == in_a_batch
    else:
        assert "cannot run this on cuda yet: batch invariance" in run.stdout + run.stderr
