"""Each kind of attention layer gives transformers' tokens, under chunked prefill."""

import os
from pathlib import Path

import pytest
import torch

from support import engines, logprob_checks, models
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.support.releases import SUPPORTED

pytestmark = pytest.mark.engine

PROMPTS = models.random_prompts(1, 7, 33, 90, 91, 150)
STEPS = 40


def assert_same_tokens(model, expected, layer_suffix, **options):
    with engines.running_tiny(model, max_num_batched_tokens=64, max_num_seqs=8, **options) as llm:
        assert engines.greedy(llm, PROMPTS, STEPS) == expected
        assert engines.cached_tokens(llm, PROMPTS[-1]) > 0
        assert engines.greedy(llm, PROMPTS, STEPS) == expected  # now from the prefix cache
        for layers in llm.collective_rpc("probe_attention"):
            assert layers
            assert all(name.endswith(layer_suffix) for name in layers)


@pytest.mark.parametrize(
    ("shape", "layer_suffix", "options"),
    [
        pytest.param("gemma3", "self_attn.attn", {}, id="sliding-window"),
        pytest.param(
            "gemma3",
            "self_attn.attn",
            {"tensor_parallel_size": 2},
            id="tensor-parallel",
            marks=pytest.mark.nightly(also_in_ci=["0.20.2"]),
        ),
        pytest.param(
            "gemma2",
            "self_attn.attn",
            {"disable_hybrid_kv_cache_manager": True},
            id="soft-cap-and-one-cache-group",
            marks=pytest.mark.nightly(also_in_ci=["0.20.2"]),
        ),
        pytest.param(
            "bloom",
            "self_attention.attn",
            {},
            id="alibi",
            marks=pytest.mark.nightly(also_in_ci=["0.13.0"]),
        ),
    ],
)
def test_greedy_tokens_equal_transformers(tmp_path, shape, layer_suffix, options):
    model = models.tiny(shape, tmp_path)
    expected = models.Reference(model).greedy(PROMPTS, STEPS)
    assert len({token for tokens in expected for token in tokens}) > 20
    assert_same_tokens(model, expected, layer_suffix, **options)


@pytest.mark.nightly(also_in_ci=["0.13.0", "0.20.2"])
def test_internlm2_caches_are_bound(tmp_path):
    model = models.tiny("llama", tmp_path)
    expected = models.Reference(model).greedy(PROMPTS, STEPS)
    models.as_internlm2(tmp_path)
    assert_same_tokens(model, expected, "attention.attn")


def test_preempted_requests_lose_nothing(tmp_path):
    model = models.tiny("llama", tmp_path)
    prompts = models.random_prompts(*[20] * 6)
    cramped = dict(block_size=16, num_gpu_blocks_override=14, max_model_len=128)
    with engines.running_tiny(model, **cramped) as llm:
        assert engines.greedy(llm, prompts, 70) == models.Reference(model).greedy(prompts, 70)
        assert engines.metric(llm, "vllm:num_preemptions") > 0


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_logprobs_start_no_compiler(tmp_path, monkeypatch):
    sign = tmp_path / "compiled"
    monkeypatch.setattr("torch._inductor.codecache.pick_vec_isa", sign.touch)
    with engines.running_tiny(models.tiny("llama", tmp_path)) as llm:
        engines.generate(llm, PROMPTS, logprob_checks.params(2))
    assert not sign.exists()


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_half_precision_stays_near_transformers(tmp_path):
    model = models.tiny("llama", tmp_path)
    reference = models.Reference(model)
    with engines.running_tiny(model, dtype="bfloat16") as llm:
        for prompt, tokens in zip(PROMPTS, engines.greedy(llm, PROMPTS, 10), strict=True):
            logits = reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
            assert (logits.amax(dim=1) - logits[range(10), tokens]).max() < 0.3


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_a_parent_that_used_threads_can_fork_an_engine_that_does(tmp_path, monkeypatch):
    model, prompts = models.tiny("llama", tmp_path), models.random_prompts(900)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    try:
        expected = models.Reference(model).greedy(prompts, 2)
        with engines.running_tiny(model) as llm:
            assert llm.collective_rpc("probe_threads") == [2]
            assert engines.greedy(llm, prompts, 2) == expected
    finally:
        torch.set_num_threads(1)


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_vllms_compiled_mode_gives_the_same_tokens(tmp_path, monkeypatch):
    # With an in-place kernel among them, which the compiler must keep opaque.
    monkeypatch.setattr(CPU, "vendor_kernels", "support.toy_kernels")
    monkeypatch.setenv("VLLM_FL_PER_OP", "rms_norm=vendor")
    model = models.tiny("qwen3-moe", tmp_path)
    with engines.running_tiny(model, compilation_config={"mode": 3}, max_num_seqs=8) as llm:
        assert engines.greedy(llm, PROMPTS, 8) == models.Reference(model).greedy(PROMPTS, 8)
        (choices,) = llm.collective_rpc("probe_operators")
    assert "fused_add_rms_norm" in {c["op"] for c in choices if c["backend"] == "vendor"}
    assert any(Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache").iterdir())


@pytest.mark.releases(">=0.35")
@pytest.mark.nightly
def test_an_unknown_release_runs_or_names_the_range(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("VLLM_VERSION", "0.99.0")
    model = models.tiny("llama", tmp_path)
    with engines.running_tiny(model) as llm:
        assert engines.greedy(llm, PROMPTS, 4) == models.Reference(model).greedy(PROMPTS, 4)

    monkeypatch.setenv(
        "PATCHKIT_DISABLE", "device.*stream*,device.*event*"
    )  # as if their targets had moved
    with pytest.raises(RuntimeError, match="initialization failed"), engines.running_tiny(model):
        pass
    sentence = f"vllm-fl supports vLLM {SUPPORTED}, and could not start on vLLM 0.99.0 ("
    assert sentence in capfd.readouterr().err
