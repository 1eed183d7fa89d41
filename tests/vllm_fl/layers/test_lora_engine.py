"""Several adapters and the base model share a batch, each as transformers has it merged in."""

import pytest
import torch
from vllm import EngineArgs
from vllm.lora.request import LoRARequest

from support import engines, logprob_checks, models, sampling, server
from support.releases import NEWEST
from vllm_fl.probes import lora

pytestmark = pytest.mark.engine

ATTENTION = ("q_proj", "v_proj", "o_proj")
PROMPTS = models.random_prompts(3, 200, 40, 1, 90, 200, 17, 60)


def case(shape, targets, *in_ci, **options):
    name = "-".join([shape, *options])
    return pytest.param(
        shape, targets, options, id=name, marks=pytest.mark.nightly(also_in_ci=in_ci)
    )


@pytest.mark.parametrize(
    ("shape", "targets", "options"),
    [
        case("llama", (*lora.DENSE, "embed_tokens", "lm_head"), "0.13.0", NEWEST),
        case("llama", lora.DENSE, "0.20.2", tensor_parallel_size=2),
        case("llama", lora.DENSE, tensor_parallel_size=2, fully_sharded_loras=True),
        case("qwen3-next", (*ATTENTION, "out_proj"), "0.20.2"),
    ],
)
def test_adapters_follow_transformers(tmp_path, shape, targets, options):
    model = models.tiny(shape, tmp_path / "base")
    references, choices = [models.Reference(model)], [None]
    # One more than there are slots, so that one must make way. They differ in rank and reach.
    for number, (reach, rank) in enumerate([(targets, 8), (ATTENTION, 4), (targets, 16)], 1):
        references.append(lora.adapter(model, tmp_path / str(number), number, reach, rank))
        choices.append(LoRARequest(str(number), number, str(tmp_path / str(number))))
    if "enable_lora_embedding_modules" in EngineArgs.__dataclass_fields__:
        options = options | dict(enable_lora_embedding_modules="lm_head" in targets)
    options = logprob_checks.OPTIONS | options | dict(enable_prefix_caching=True)
    requests = [dict(prompt_token_ids=prompt) for prompt in PROMPTS]
    asked = dict(sampling_params=logprob_checks.params(8), lora_request=choices * 2)
    with engines.running_tiny(
        model, enable_lora=True, max_loras=2, max_cpu_loras=3, **options
    ) as llm:
        absent = LoRARequest("absent", 9, str(tmp_path / "base"))
        (failed,) = llm.generate(requests[:1], lora_request=absent)[0].outputs
        assert failed.finish_reason == "error"
        assert "the LoRA adapter 'absent' cannot be loaded" in failed.stop_reason
        rounds = [llm.generate(requests, **asked) for _ in range(2)]
        rounds.append(logprob_checks.with_preemption(llm, requests, **asked))
    for found in map(logprob_checks.answers, rounds):
        for number, reference in enumerate(references):
            logprob_checks.assert_follows(found[number::4], reference.logits)
    assert logprob_checks.errors(found[1::4], references[0].logits).max() > 0.1


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
def test_a_server_loads_an_adapter_and_turns_away_those_it_would_not_apply(tmp_path):
    model = models.tiny("qwen3-moe", tmp_path / "base")
    merged = lora.adapter(model, tmp_path / "good", 1, ATTENTION)
    name = "base_model.model.model.layers.0.mlp.experts.0.up_proj"
    weights = {
        f"{name}.lora_A.weight": torch.ones(8, 64),
        f"{name}.lora_B.weight": torch.ones(32, 8),
    }
    lora.save(tmp_path / "experts", weights, ["up_proj"])
    lora.adapter(model, tmp_path / "head", 2, ("q_proj", "lm_head"))
    flags = ("--enable-lora", "--dtype", "float32")
    flags += ("--tokenizer", sampling.tokenizer(tmp_path / "tokenizer", models.VOCAB))
    at_run_time = dict(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    with server.forked(model, *flags, **at_run_time) as http:
        http.headers["Connection"] = "close"  # as some releases' servers do after an error
        refused, head, loaded = (
            http.post("/v1/load_lora_adapter", json=dict(lora_name=n, lora_path=str(tmp_path / n)))
            for n in ("experts", "head", "good")
        )
        request = dict(model="good", prompt=PROMPTS[2], max_tokens=1, temperature=0, logprobs=1)
        (found,) = http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    assert (refused.is_error, loaded.is_success) == (True, True)
    assert "LoRA on experts. Merge the adapter into the model's weights" in refused.text
    if "enable_lora_embedding_modules" in EngineArgs.__dataclass_fields__:
        assert "weights for lm_head, which vLLM would ignore" in head.text
    expected = merged.logits(PROMPTS[2])[-1].log_softmax(dim=0).max().item()
    assert found["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-3)
