"""No option of a request ends the engine: the request is served, or turned away by name."""

import math
import typing

import pytest
from vllm import SamplingParams

from support import engines, logprob_checks, models, sampling
from vllm_fl.support import releases

pytestmark = [pytest.mark.engine, pytest.mark.timeout(300)]

VOCAB = 2048
INTEGERS = [-(2**63) - 1, -2, VOCAB + 1, 2**31 - 1, 2**31, 2**63, 2**64]
FLOATS = [math.nan, math.inf, -math.inf, 1e-300, 1e-40, 1e-19, 1e19, 1e39]
ID_LISTS = [[-1], [VOCAB], [2**31], [2**64], [*range(129)], [*range(1025)], [*range(VOCAB)]]
BIASES = [{0: bias} for bias in FLOATS] + [dict.fromkeys(ids, -100.0) for ids in ID_LISTS]
COMBINATIONS = [
    *(dict(logit_bias=bias) for bias in BIASES),
    *(dict(stop_token_ids=ids, min_tokens=2) for ids in ID_LISTS),
    *(dict(min_tokens=n, max_tokens=n) for n in INTEGERS),
    dict(logit_bias=dict.fromkeys(range(VOCAB), -math.inf)),
    dict(logit_bias={0: 1e30}, temperature=1e-4, repetition_penalty=1e-19),
    dict(allowed_token_ids=[7], stop_token_ids=[7], min_tokens=2),
    dict(allowed_token_ids=[7], logit_bias={7: -math.inf}),
    dict(bad_words=[sampling.text(n) for n in range(200)]),
    dict(bad_words=[sampling.text(9) * 1100]),
]


def extremes():
    """For every option that this release has, so that a new one is tried too."""
    for name, kind in typing.get_type_hints(SamplingParams).items():
        kinds = {kind, *typing.get_args(kind)}
        if name != "n" and not name.startswith("_"):  # the front end would make n requests
            for wanted, values in {int: INTEGERS, float: FLOATS, list[int]: ID_LISTS}.items():
                yield from ({name: value} for value in values if wanted in kinds)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    model = models.tiny("llama", folder / "model", vocab_size=VOCAB)
    options = dict(tokenizer=sampling.tokenizer(folder / "tokenizer", VOCAB), max_logprobs=10**6)
    with engines.running(model, max_model_len=32, **options) as llm:
        yield llm, models.Reference(model)


def test_every_extreme_value_is_served_or_refused(served):
    (llm, reference), outcomes = served, set()
    for options in [*extremes(), *COMBINATIONS]:
        try:
            params = SamplingParams(**dict(max_tokens=3) | options)
            (output,) = engines.generate(llm, [[5, 6, 7]], params)
            assert all(0 <= token < VOCAB for token in output.outputs[0].token_ids), options
            outcomes.add("served")
        except Exception as error:
            assert "Valid" in type(error).__name__ or type(error) is ValueError, str(options)[:99]
            outcomes.add("refused")
    assert outcomes == {"served", "refused"}
    found = engines.generate(llm, [[5, 6, 7]], logprob_checks.params(12))
    logprob_checks.assert_follows(logprob_checks.answers(found), reference.logits)


def test_a_refusal_names_the_option_and_the_limit(served):
    llm, _ = served
    with pytest.raises(Exception, match=r"negative|out of vocabulary"):
        engines.generate(llm, [[5, -1]], SamplingParams())
    fits, too_long = (SamplingParams(logit_bias=dict.fromkeys(range(n), -99)) for n in (1024, 1025))
    assert min(engines.generate(llm, [[5]], fits)[0].outputs[0].token_ids) >= 1024
    if releases.has_v1_runner():
        assert min(engines.generate(llm, [[5]], too_long)[0].outputs[0].token_ids) >= 1025
    else:
        with pytest.raises(Exception, match=r"logit_bias comes to 1025 entries.* at most 1024"):
            engines.generate(llm, [[5]], too_long)
