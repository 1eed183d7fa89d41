"""Each kind of layer follows transformers' log probabilities, on one engine for many checks."""

from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from support import engines, logprob_checks, models
from support.releases import MIDDLE, NEWEST, OLDEST

pytestmark = pytest.mark.engine

RECURRENT = {
    "qwen3-next": {"causal_conv1d", "gated_delta_rule"},
    "qwen3.5": {"causal_conv1d", "gated_delta_rule"},
    "mamba2": {"causal_conv1d", "state_space_scan"},
    "falcon-h1": {"causal_conv1d", "state_space_scan"},
    "lfm2": {"causal_conv1d"},
}
OPERATORS = RECURRENT | {
    "gpt-oss": {"grouped_linear"},
    "llama4": {"grouped_linear"},
    "gemma4": {"attention"},
    "deepseek": {"latent_attention"},
}


def case(shape, ranks, *in_ci, releases=">=0.13"):
    marks = [pytest.mark.nightly(also_in_ci=in_ci), pytest.mark.releases(releases)]
    return pytest.param((shape, ranks), id=f"{shape}-tp{ranks}", marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        case("qwen3-next", 1, OLDEST, NEWEST),
        case("qwen3-next", 2, MIDDLE),
        case("qwen3.5", 1, releases=">=0.35"),
        case("qwen3.5", 2, releases=">=0.35"),
        case("mamba2", 1, MIDDLE),
        case("falcon-h1", 1, NEWEST),
        case("falcon-h1", 2),
        case("lfm2", 1, MIDDLE),
        case("gpt-oss", 1, NEWEST),
        case("gpt-oss", 2),
        case("llama4", 1, MIDDLE),
        case("gemma4", 1, releases=">=0.35"),
        case("deepseek", 1, OLDEST, NEWEST),
        case("deepseek", 2),
    ],
)
def run(request, tmp_path_factory):
    shape, ranks = request.param
    model = models.tiny(shape, tmp_path_factory.mktemp("model"))
    found = SimpleNamespace(shape=shape, reference=models.Reference(model))
    options = logprob_checks.OPTIONS | dict(tensor_parallel_size=ranks, enable_prefix_caching=True)
    with engines.running_tiny(model, **options) as llm:
        found.answers = logprob_checks.run(llm)
        found.caches_prefixes = llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        found.preempted = logprob_checks.preempted(llm)
        found.operators = llm.collective_rpc("probe_operators")
        found.patches = llm.collective_rpc("probe_patches")[0]
    return found


def test_chunks_mixed_batches_and_cached_prefixes_follow_transformers(run):
    logprob_checks.assert_follows(run.answers, run.reference.logits)
    if run.caches_prefixes:
        assert min(answer.cached for answer in run.answers[-2:]) >= 128
    else:  # vLLM turns it off
        assert (version("vllm"), run.shape) in [(OLDEST, "qwen3-next"), (OLDEST, "lfm2")]


def test_preempted_requests_follow_transformers(run):
    logprob_checks.assert_follows(run.preempted, run.reference.logits)


def test_the_dispatcher_does_the_work_alike_on_every_rank(run):
    assert all(choices == run.operators[0] for choices in run.operators)
    assert {choice["op"] for choice in run.operators[0]} >= OPERATORS[run.shape]
    assert not {"failed", "displaced"} & set(run.patches.values())


@pytest.mark.nightly
@pytest.mark.releases(">=0.35")
@pytest.mark.parametrize("shape", ["qwen3.5", "falcon-h1", "lfm2", "zaya", "beam"])
def test_bfloat16_errs_at_most_twice_as_much_as_in_transformers(tmp_path, shape):
    model = models.tiny(shape, tmp_path)
    exact, rounded = models.Reference(model), models.Reference(model, torch.bfloat16)
    with engines.running_tiny(model, **logprob_checks.OPTIONS, dtype="bfloat16") as llm:
        found = logprob_checks.run(llm)
    theirs = []
    for answer in found:
        rows = rounded.logits(answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
        pairs = zip(rows.float().log_softmax(dim=1).tolist(), answer.logprobs, strict=True)
        theirs.append(replace(answer, logprobs=[{t: row[t] for t in top} for row, top in pairs]))
    ours, theirs = (logprob_checks.errors(each, exact.logits) for each in (found, theirs))
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 2 * theirs.mean()


@pytest.mark.nightly
@pytest.mark.releases(">=0.16")
@pytest.mark.parametrize("shape", ["qwen3-next", "deepseek"])
def test_reloaded_weights_reach_every_layer(tmp_path, shape):
    """Recurrent layers and MLA read their weights directly, and must keep no stale form of them."""
    model = models.tiny(shape, tmp_path)
    with engines.running_tiny(model, **logprob_checks.OPTIONS) as llm:
        logprob_checks.run(llm, steps=2)
        models.tiny(shape, tmp_path, seed=1)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        logprob_checks.assert_follows(logprob_checks.run(llm), models.Reference(model).logits)
