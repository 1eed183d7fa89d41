"""Drafts change how fast an engine answers, and nothing else."""

import pytest
from vllm import EngineArgs, SamplingParams

from support import engines, logprob_checks, models, spec_decode
from support.releases import NEWEST

pytestmark = pytest.mark.engine

SAMPLES = 600


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return spec_decode.target("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def without_drafts(llama):
    with engines.running(llama, **spec_decode.OPTIONS) as llm:
        return spec_decode.constrained(llm), spec_decode.samples(llm, 20)


def assert_some_are_kept(counts):
    drafted, kept = counts.tolist()
    assert 0 < kept < drafted


def assert_follows(llm, reference):
    found = spec_decode.answers(llm)
    logprob_checks.assert_follows(found, reference.logits)
    prompts, before = [answer.prompt for answer in found], spec_decode.counted(llm)
    # vLLM 0.13 drafts no n-grams for a request that wants log probabilities.
    assert engines.greedy(llm, prompts, 20) == [answer.tokens for answer in found]
    assert_some_are_kept(spec_decode.counted(llm) - before)
    assert [answer.tokens for answer in found] == reference.greedy(prompts, 20)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("ngram", marks=pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])),
        pytest.param("eagle", marks=pytest.mark.nightly(also_in_ci=["0.20.2", NEWEST])),
    ],
)
def llm(request, llama, without_drafts, tmp_path_factory):
    config = spec_decode.NGRAM
    if request.param == "eagle":
        config = spec_decode.eagle(llama, tmp_path_factory.mktemp("head"))
    with engines.running(llama, speculative_config=dict(config), **spec_decode.OPTIONS) as llm:
        yield llm


def test_log_probabilities_follow_transformers(llm, llama):
    reference = models.Reference(llama)
    assert_follows(llm, reference)
    prompts = [dict(prompt_token_ids=each) for each in spec_decode.prompts(9, 60, 120, seed=3)]
    found = logprob_checks.answers(
        logprob_checks.with_preemption(llm, prompts, logprob_checks.params(12))
    )
    logprob_checks.assert_follows(found, reference.logits)


def test_penalties_bad_words_and_a_grammar_see_the_drafts(llm, without_drafts):
    expected, _ = without_drafts
    assert all(expected[name] != expected["plain"] for name in expected.keys() - {"plain"})
    before = spec_decode.counted(llm)
    assert spec_decode.constrained(llm) == expected
    assert_some_are_kept(spec_decode.counted(llm) - before)


def test_samples_keep_their_distribution(llm, llama):
    before = spec_decode.counted(llm)
    found = spec_decode.samples(llm, SAMPLES)
    assert_some_are_kept(spec_decode.counted(llm) - before)
    logits_of = models.Reference(llama).logits
    assert spec_decode.surprise(found, logits_of) > 1e-3
    assert spec_decode.surprise(found, lambda tokens: 1.5 * logits_of(tokens)) < 1e-3  # it can fail


@pytest.mark.releases(">=0.34")
def test_a_seed_draws_what_it_draws_without_drafts(llm, without_drafts):
    _, expected = without_drafts
    assert spec_decode.samples(llm, len(expected)) == expected


@pytest.mark.parametrize(
    "llm",
    [pytest.param("eagle", marks=pytest.mark.nightly(also_in_ci=["0.20.2", NEWEST]))],
    indirect=True,
)
def test_the_head_drafts_what_transformers_would(llm, llama):
    """A head with wrong inputs gives right answers too, only more slowly."""
    reference, (prompt,) = models.Reference(llama), spec_decode.prompts(40, seed=4)
    tokens = prompt + reference.greedy([prompt], 80)[0]
    guesses = reference.logits(tokens[1:]).argmax(dim=1).tolist()
    right = [guess == token for guess, token in zip(guesses, tokens[2:], strict=False)]
    kept, done = 0, len(prompt) + 1
    while done < len(prompt) + 60:
        run = [*right[done - 2 : done - 2 + spec_decode.DRAFTS], False].index(False)
        kept, done = kept + run, done + run + 1
    before = spec_decode.counted(llm)
    engines.generate(llm, [prompt], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
    assert (spec_decode.counted(llm) - before)[1] == kept > 20


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_a_seed_draws_alike_however_its_prompt_is_cut(llama, without_drafts):
    """In one batch, some of the prompts were cut in two. Here none is."""
    with engines.running(llama, **spec_decode.OPTIONS | dict(max_num_batched_tokens=2048)) as llm:
        assert spec_decode.samples(llm, 20) == without_drafts[1]


@pytest.mark.nightly
def test_mtp_on_deepseek(tmp_path):
    model, config = spec_decode.deepseek_with_mtp(tmp_path)
    with engines.running(model, speculative_config=config, **spec_decode.OPTIONS) as llm:
        assert_follows(llm, models.Reference(model))
        drafted, kept = spec_decode.counted(llm).tolist()
        assert kept > drafted / 4


@pytest.mark.nightly
def test_eagle3(tmp_path):
    model, config = spec_decode.llama_with_eagle3(tmp_path)
    with engines.running_tiny(model, speculative_config=config, **spec_decode.OPTIONS) as llm:
        assert_follows(llm, models.Reference(model))


@pytest.mark.nightly
def test_drafts_under_a_sliding_window_and_tensor_parallelism(tmp_path):
    model = models.tiny("gemma3", tmp_path, vocab_size=len(spec_decode.PIECES))
    options = dict(speculative_config=dict(spec_decode.NGRAM), tensor_parallel_size=2)
    with engines.running_tiny(model, **options, **spec_decode.OPTIONS) as llm:
        assert_follows(llm, models.Reference(model))


@pytest.mark.releases("<0.34")
def test_the_first_runner_refuses_drafts_in_a_pipeline(llama):
    engines.preload(llama)
    arguments = EngineArgs(
        llama, speculative_config=dict(spec_decode.NGRAM), pipeline_parallel_size=2
    )
    with pytest.raises(ValueError, match="speculative decoding for a pipeline on this vLLM"):
        arguments.create_engine_config()


@pytest.mark.nightly
@pytest.mark.releases(">=0.34")
def test_drafts_in_a_pipeline(tmp_path):
    model = models.tiny("llama", tmp_path, vocab_size=len(spec_decode.PIECES))
    options = dict(speculative_config=dict(spec_decode.NGRAM), pipeline_parallel_size=2)
    with engines.running_tiny(model, **options, **spec_decode.OPTIONS) as llm:
        assert_follows(llm, models.Reference(model))


def hybrid_case(shape, *in_ci, **options):
    name, marks = "-".join([shape, *options]), pytest.mark.nightly(also_in_ci=in_ci)
    return pytest.param(shape, options, id=name, marks=marks)


@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        hybrid_case("qwen3.5", NEWEST),
        hybrid_case("qwen3.5", enable_prefix_caching=False),
        hybrid_case("qwen3-next", tensor_parallel_size=2),
        hybrid_case("mamba2"),
        hybrid_case("falcon-h1"),
        hybrid_case("lfm2"),
    ],
)
def test_rejected_drafts_leave_a_recurrent_state_right(tmp_path, shape, options):
    model, config = spec_decode.hybrid(shape, tmp_path)
    options = logprob_checks.OPTIONS | dict(enable_prefix_caching=True) | options
    reference, params = models.Reference(model), logprob_checks.params(150)
    with engines.running_tiny(model, speculative_config=dict(config), **options) as llm:
        # The answers cross blocks, whose states the later prompts then find in the prefix cache.
        found = logprob_checks.answers(
            engines.generate(llm, spec_decode.prompts(1, 70, 250), params)
        )
        assert_some_are_kept(spec_decode.counted(llm))
        longer = [answer.prompt + answer.tokens for answer in found]
        later = logprob_checks.answers(engines.generate(llm, longer, logprob_checks.params(8)))
        assert (later[-1].cached > 250) == options["enable_prefix_caching"]
        prompts = [dict(prompt_token_ids=each) for each in spec_decode.prompts(9, 60, seed=3)]
        found += logprob_checks.answers(
            logprob_checks.with_preemption(llm, prompts, logprob_checks.params(12))
        )
    logprob_checks.assert_follows(found + later, reference.logits)
