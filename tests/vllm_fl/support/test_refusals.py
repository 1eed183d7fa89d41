"""What cannot run stops the start, and the last line says what it is and what to do."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import engines, logprob_checks, models, server, spec_decode

pytestmark = pytest.mark.engine


def last_line(model, *flags):
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--skip-tokenizer-init"]
    command += ["--host", "127.0.0.1", "--port", str(server.free_port()), *flags]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300)
    assert ended.returncode == 1
    # With several workers, a process of Python's own reports the memory that vLLM left to it.
    return [x for x in ended.stdout.decode().splitlines() if "resource_tracker" not in x][-1]


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_a_server_ends_with_the_front_ends_refusal(tmp_path):
    assert last_line(models.tiny("llama", tmp_path), "--cpu-offload-gb", "1").endswith(
        "vllm-fl cannot run this on cpu yet: weight offloading. Leave out --cpu-offload-gb."
    )


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param("1", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("2", marks=pytest.mark.nightly),
    ],
)
def test_a_server_ends_with_a_workers_refusal(tmp_path, ranks):
    flags = ("--attention-backend", "TRITON_ATTN", "--tensor-parallel-size", ranks)
    assert last_line(models.tiny("qwen3-moe", tmp_path), *flags).endswith(
        "yet: the attention backend TRITON_ATTN. Leave out --attention-backend."
    )


def triton_launch(layer, x):
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_moe_kernel

    fused_moe_kernel[(1,)](x)


def compiled_call(layer, x):
    torch.ops._C.rare_activation(x)


@pytest.mark.parametrize(
    ("forward", "kernel"),
    [
        (triton_launch, "the Triton kernel fused_moe_kernel"),
        pytest.param(
            compiled_call, "vLLM's compiled kernel _C.rare_activation", marks=pytest.mark.nightly
        ),
    ],
)
def test_a_missing_kernel_stops_the_start_by_name(tmp_path, monkeypatch, forward, kernel):
    model = models.tiny("qwen3-moe", tmp_path)
    engines.preload(model)
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", forward)
    reason = f"the layer Qwen3MoeSparseMoeBlock, which needs {kernel}. Take a model from"
    with pytest.raises(RuntimeError, match=reason), engines.running_tiny(model):
        pass


@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize(
    ("shape", "options", "disabled", "reason"),
    [
        ("llama", {}, "runner.*", "serving needs the patches runner.pointer-tables, runner.twin-"),
        ("mamba2", {}, "recurrent.mamba2-checkpoints", "layer:MambaMixer2 needs the patch {}"),
        ("qwen3-moe", {}, "kernels.topk-softmax", "not in effect: {} .* _moe_C.topk_softmax"),
        ("zaya", {}, "recurrent.zaya*", "recurrent.zaya"),
        (
            "llama",
            dict(speculative_config=dict(spec_decode.NGRAM)),
            "drafts.ngram-triton-check",
            "needs the",
        ),
        ("llama", dict(enable_sleep_mode=True), "sleep.available", "sleep mode needs the patches"),
        ("llama", dict(weight_transfer_config={}), "weights.health", "weight transfer needs"),
    ],
)
def test_a_feature_does_not_start_without_a_patch_that_it_needs(
    tmp_path, monkeypatch, shape, options, disabled, reason
):
    monkeypatch.setenv("PATCHKIT_DISABLE", disabled)
    with (
        pytest.raises(RuntimeError, match=reason.format(disabled)),
        engines.running_tiny(models.tiny(shape, tmp_path), **options),
    ):
        pass


@pytest.mark.releases(">=0.35")
def test_a_models_patch_is_needed_by_that_model_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHKIT_DISABLE", "recurrent.zaya*,recurrent.mamba2*,models.phimoe-bias")
    hybrid, phimoe = (models.tiny(shape, tmp_path / shape) for shape in ("qwen3-next", "phimoe"))
    with engines.running_tiny(hybrid, **logprob_checks.OPTIONS) as llm:
        logprob_checks.assert_follows(logprob_checks.run(llm), models.Reference(hybrid).logits)
    models.edit_config(Path(phimoe), architectures=["PhiMoEForCausalLM"])
    reason = r"model:PhiMoEForCausalLM needs the patch models.phimoe-bias \(disabled"
    with pytest.raises(RuntimeError, match=reason), engines.running_tiny(phimoe):
        pass
