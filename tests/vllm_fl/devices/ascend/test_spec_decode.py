"""Speculative decoding on the published torch-npu wheel."""

import pytest

from support import engines, logprob_checks, models, modelslim, npu, spec_decode
from support.releases import NEWEST

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

OPTIONS = spec_decode.OPTIONS | dict(num_gpu_blocks_override=40)
UNTRIED = dict(VLLM_FL_TRIAL="0")


def serve(model, config, dtype, samples):
    with engines.running(model, speculative_config=config, dtype=dtype, **OPTIONS) as llm:
        found = (
            spec_decode.answers(llm),
            spec_decode.constrained(llm),
            spec_decode.samples(llm, samples),
        )
        return *found, spec_decode.counted(llm).tolist()


def serve_hybrid(model, config):
    options = OPTIONS | dict(dtype="float16", num_gpu_blocks_override=200)
    with engines.running_tiny(model, speculative_config=config, **options) as llm:
        return spec_decode.answers(llm), spec_decode.counted(llm).tolist()


@pytest.mark.nightly
@pytest.mark.releases(f"=={NEWEST}")
@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_a_hybrid_model_in_modelslims_format_drafts_with_its_own_head(chip, tmp_path):
    plain, config = spec_decode.hybrid("qwen3.5", tmp_path / "plain")
    model = modelslim.write(plain, tmp_path / "ours", {"mtp": "FLOAT", "mlp.*_proj": "W8A16"})
    answers, (drafted, kept) = npu.run(serve_hybrid, chip, model, config, **UNTRIED).value
    assert 0 < kept < drafted
    logprob_checks.assert_follows_roughly(answers, plain, "float16")


def checkpoints(method, folder):
    if method == "mtp":  # every token takes every expert, so that no rounding changes its way
        sizes = dict(qk_rope_head_dim=16, qk_nope_head_dim=16)
        return spec_decode.deepseek_with_mtp(
            folder, n_routed_experts=4, n_group=1, topk_group=1, **sizes
        )
    model = spec_decode.target("llama", folder)
    return model, spec_decode.eagle(
        model, folder / "head"
    ) if method == "eagle" else spec_decode.NGRAM


@pytest.mark.parametrize(
    ("chip", "method", "dtype"),
    [
        pytest.param("A2", "eagle", "bfloat16", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("A2", "mtp", "float16", marks=pytest.mark.nightly),
        pytest.param("310P", "ngram", "float16", marks=pytest.mark.nightly),
        pytest.param("310P", "eagle", "float16", marks=pytest.mark.nightly),
    ],
)
def test_half_precision_follows_transformers(chip, method, dtype, tmp_path):
    model, config = checkpoints(method, tmp_path)
    outcome = npu.run(serve, chip, model, config, dtype, 2, **UNTRIED)
    answers, _, _, (drafted, kept) = outcome.value
    assert 0 < kept < drafted
    for answer in answers:
        chosen = zip(answer.tokens, answer.logprobs, strict=True)
        assert all(step[token] == max(step.values()) for token, step in chosen)
    logprob_checks.assert_follows_roughly(answers, model, dtype)


@pytest.mark.nightly
def test_float32_gives_what_it_gives_without_drafts(tmp_path):
    model, config = checkpoints("ngram", tmp_path)
    _, *expected, _ = npu.run(serve, "A2", model, None, "float32", 20, **UNTRIED).value
    outcome = npu.run(serve, "A2", model, config, "float32", 300, **UNTRIED)
    answers, constrained, samples, (drafted, kept) = outcome.value
    assert 0 < kept < drafted
    assert [constrained, samples[:20]] == expected
    logits_of = models.Reference(model).logits
    logprob_checks.assert_follows(answers, logits_of)
    assert spec_decode.surprise(samples, logits_of) > 1e-3
