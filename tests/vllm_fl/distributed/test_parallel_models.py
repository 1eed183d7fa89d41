"""The kinds of model that stages and shards of experts treat in a way of their own."""

import pytest

from support import engines, logprob_checks, models, vision

pytestmark = [pytest.mark.engine, pytest.mark.nightly]

STAGES = dict(pipeline_parallel_size=2)
SHARDS = dict(tensor_parallel_size=2, enable_expert_parallel=True)
ALTERNATING = dict(num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2)


@pytest.mark.parametrize(
    ("shape", "changes", "options"),
    [
        pytest.param("llama", {}, STAGES | dict(max_num_batched_tokens=48), id="chunks-in-stages"),
        pytest.param("qwen3-next", ALTERNATING, STAGES, id="recurrent-states-in-stages"),
        pytest.param("gpt-oss", {}, SHARDS, id="biased-experts-in-shards"),
    ],
)
def test_log_probabilities_follow_transformers(tmp_path, shape, changes, options):
    model = models.tiny(shape, tmp_path, **changes)
    with engines.running_tiny(model, **logprob_checks.OPTIONS | options) as llm:
        answers = logprob_checks.run(llm) + logprob_checks.preempted(llm)
    logprob_checks.assert_follows(answers, models.Reference(model).logits)


def test_images_pass_through_stages(tmp_path):
    model, cases = vision.tiny("qwen2.5-vl", tmp_path), vision.prompts("qwen2.5-vl")
    with engines.running(model, **logprob_checks.OPTIONS, **STAGES) as llm:
        answers = logprob_checks.answers(llm.generate(vision.requests(cases), vision.params(8)))
    reference = vision.Reference(model)
    for answer, case in zip(answers, cases, strict=True):
        assert logprob_checks.errors([answer], reference.logits_for(*case)).max() <= 1e-3


def test_more_ranks_than_experts_are_refused(tmp_path):
    model = models.tiny("gpt-oss", tmp_path, num_local_experts=1, num_experts_per_tok=1)
    advice = "1 experts on 2 ranks. Leave out --enable-expert-parallel"
    with pytest.raises(Exception, match=advice):
        engines.running_tiny(model, **SHARDS).__enter__()
