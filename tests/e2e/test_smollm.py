"""A real model through ``vllm.LLM`` with no tuning flags: its tokens, and every sampling option."""

import json
import re

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from support import engines, models

pytestmark = pytest.mark.engine

TEXT = "The capital of France is"


@pytest.fixture(scope="module")
def reference():
    return models.Reference(models.published(models.SMOLLM))


@pytest.fixture(scope="module")
def llm():
    with engines.running(models.published(models.SMOLLM)) as llm:
        yield llm


@pytest.fixture(scope="module")
def prompt(llm):
    return llm.get_tokenizer().encode(TEXT)


@pytest.fixture(scope="module")
def plain(llm, prompt):
    return engines.greedy(llm, [prompt], 12)[0]


def sample(llm, prompt, *options):
    """One batch, with a request for each set of options."""
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 12} | o) for o in options]
    return [request.outputs[0] for request in engines.generate(llm, [prompt] * len(params), params)]


def test_greedy_tokens_equal_transformers(llm, reference):
    texts = [TEXT, "def fibonacci(n):", "Once upon a time, in a land far away, " * 6]
    prompts = [llm.get_tokenizer().encode(text) for text in texts]
    assert engines.greedy(llm, prompts, 16) == reference.greedy(prompts, 16)


def test_attention_is_ours_inside_vllms_operator(llm):
    (layers,) = llm.collective_rpc("probe_attention")
    expected = {"backend": "TorchAttention", "opaque": True, "same_signature": True}
    assert list(layers.values()) == [expected] * 30


def test_norms_and_gates_go_through_the_dispatcher(llm):
    (choices,) = llm.collective_rpc("probe_operators")
    assert {"rms_norm", "silu_and_mul"} <= {choice["op"] for choice in choices}


def test_no_patch_failed(llm):
    (statuses,) = llm.collective_rpc("probe_patches")
    assert "applied" in statuses.values()
    assert set(statuses.values()) <= {"applied", "skipped", "pending"}


def test_logprobs_equal_transformers(llm, reference, prompt):
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5, prompt_logprobs=1)
    (request,) = engines.generate(llm, [prompt], params)
    expected = reference.logits(prompt).log_softmax(dim=1)
    top = expected[-1].topk(5)
    found = {token: entry.logprob for token, entry in request.outputs[0].logprobs[0].items()}
    assert found == pytest.approx(
        dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=1e-3
    )
    for place, token in enumerate(prompt[1:]):
        entry = request.prompt_logprobs[place + 1][token]
        assert entry.logprob == pytest.approx(expected[place, token].item(), abs=1e-3)
        assert entry.rank == (expected[place] >= expected[place, token]).sum()


@pytest.mark.releases(">=0.20")
def test_named_logprobs_equal_transformers(llm, reference, prompt):
    params = SamplingParams(max_tokens=1, logprobs=2, logprob_token_ids=[5, 900])
    (step,) = engines.generate(llm, [prompt], params)[0].outputs[0].logprobs
    expected = reference.logits(prompt)[-1].log_softmax(dim=0)[[5, 900]]
    assert [step[5].logprob, step[900].logprob] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_seed_repeats_and_another_differs(llm, prompt):
    first, again, other = sample(llm, prompt, *({"temperature": 1, "seed": s} for s in (1, 1, 2)))
    assert first.token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize("option", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_truncation_draws_from_exactly_the_kept_tokens(llm, reference, prompt, option):
    probabilities, order = reference.logits(prompt)[-1].div(1.2).softmax(0).sort(descending=True)
    kept = {
        "top_k": torch.arange(len(order)) < 3,
        "top_p": probabilities.cumsum(0) - probabilities < 0.6,
        "min_p": probabilities >= 0.3 * probabilities[0],
    }[next(iter(option))]
    params = SamplingParams(n=40, seed=0, temperature=1.2, max_tokens=1, **option)
    drawn = {o.token_ids[0] for o in engines.generate(llm, [prompt], params)[0].outputs}
    assert len(drawn) > 1
    assert drawn <= set(order[kept].tolist())


def test_penalties_follow_their_definitions(llm, reference, plain):
    prompt = llm.get_tokenizer().encode("one two one two one two one")
    options = {"repetition_penalty": 1.3, "frequency_penalty": 1.5, "presence_penalty": 1.0}
    penalised, free = sample(llm, prompt, options | {"ignore_eos": True}, {})
    tokens = list(penalised.token_ids)
    assert tokens != list(free.token_ids)
    for step, logits in enumerate(reference.logits(prompt + tokens)[len(prompt) - 1 : -1]):
        seen = list({*prompt, *tokens[:step]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        counts = torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=len(logits))
        assert (logits - 1.5 * counts - 1.0 * (counts > 0)).argmax() == tokens[step]


def test_options_that_ban_force_or_stop(llm, prompt, plain):
    word = llm.get_tokenizer().decode(plain[:1]).strip()
    biased, allowed, banned, stopped, delayed, cut, untouched = sample(
        llm,
        prompt,
        {"logit_bias": {1000: 100}},
        {"allowed_token_ids": [500, 600]},
        {"bad_words": [word]},
        {"stop_token_ids": [plain[1]]},
        {"stop_token_ids": [plain[1]], "min_tokens": 5},
        {"stop": [word]},
        {},
    )
    assert set(biased.token_ids) == {1000}
    assert set(allowed.token_ids) <= {500, 600}
    assert plain[0] not in banned.token_ids
    assert list(stopped.token_ids) == plain[:2]
    assert len(delayed.token_ids) > 5
    assert cut.stop_reason == word
    assert list(untouched.token_ids) == plain


def test_structured_output_beside_a_free_request(llm, prompt, plain):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    free, choice, pattern, document = sample(
        llm,
        prompt,
        {},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
        {"structured_outputs": StructuredOutputsParams(regex=r"\d{3}-[a-c]{2}")},
        {"structured_outputs": StructuredOutputsParams(json=schema), "max_tokens": 40},
    )
    assert list(free.token_ids) == plain
    assert choice.text in ("yes", "no")
    assert re.fullmatch(r"\d{3}-[a-c]{2}", pattern.text)
    assert json.loads(document.text)["city"] in ("Paris", "Rome")
