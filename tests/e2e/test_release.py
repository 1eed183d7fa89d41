"""What `scripts/sweep` asks of every vLLM release. It turns these tests' results into a table."""

import json

import httpx
import pytest
from safetensors.torch import load_file
from vllm import LLM, SamplingParams, __version__
from vllm.lora.request import LoRARequest

from support import (
    engines,
    logprob_checks,
    models,
    processes,
    quantized,
    ranks,
    sleep_helpers,
    spec_decode,
    trainers,
    vision,
)
from support.trainers import PROMPTS, STEPS
from vllm_fl import _machine
from vllm_fl.probes import lora
from vllm_fl.support import releases

pytestmark = [pytest.mark.engine, pytest.mark.nightly]

SUPPORTED = pytest.mark.releases(">=0.13")


def has(module):
    return (_machine.package_folder("vllm") / "distributed/weight_transfer" / module).exists()


def tiny(shape, folder, seed=0):
    return models.tiny(shape, folder, seed, hidden_size=128)  # wide enough for the CPU's kernel


def running(shape, backend, folder):
    """One engine serves both a test of tokens and, where vLLM can, one of weight transfer."""
    model = tiny(shape, folder)
    options = dict(max_num_batched_tokens=64, max_num_seqs=8, max_model_len=256)
    options["enable_sleep_mode"] = True
    if has(f"{backend}_engine.py"):
        options["weight_transfer_config"] = {"backend": backend}
    with engines.running_tiny(model, **options) as llm:
        yield trainers.Live(model, backend, 1, llm)


@pytest.fixture(scope="class")
def dense(tmp_path_factory):
    yield from running("qwen2", "nccl", tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="class")
def moe(tmp_path_factory):
    yield from running("deepseek", "ipc", tmp_path_factory.mktemp("moe"))


def assert_tokens_equal_transformers(live, plain_attention=True):
    assert live.tokens() == live.tokens() == models.Reference(live.model).greedy(PROMPTS, STEPS)
    (patches,) = live.target.collective_rpc("probe_patches")
    assert not [id for id, status in patches.items() if status in ("failed", "displaced")]
    assert live.target.collective_rpc("probe_cpu_kernels") == [[plain_attention, True, True]]


def assert_update_arrives(live, shape, folder):
    new = tiny(shape, folder, seed=1)
    weights, expected = load_file(folder / "model.safetensors"), models.Reference(new)
    assert live.tokens() != expected.greedy(PROMPTS, STEPS)
    outcome = trainers.run(lambda engine: live.sender(engine).send(weights), live.target)
    assert outcome.error is None, outcome.error
    assert live.tokens() == expected.greedy(PROMPTS, STEPS)


@SUPPORTED
class TestDense:
    def test_dense(self, dense):
        assert_tokens_equal_transformers(dense)

    def test_sampling(self, dense):
        options = dict(top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.2, logprobs=1, seed=1)
        params = SamplingParams(
            max_tokens=STEPS, ignore_eos=True, detokenize=False, logit_bias={5: 1.0}, **options
        )
        reference = models.Reference(dense.model)
        requests = engines.generate(dense.target, PROMPTS, params)
        for prompt, request in zip(PROMPTS, requests, strict=True):
            tokens, found = list(request.outputs[0].token_ids), request.outputs[0].logprobs
            expected = reference.logits(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(dim=1)
            assert [step[token].logprob for step, token in zip(found, tokens, strict=True)] == (
                pytest.approx(expected[range(STEPS), tokens].tolist(), abs=1e-3)
            )

    def test_sleep(self, dense):
        llm, reference = dense.target, models.Reference(dense.model)
        llm.sleep(level=1)
        llm.wake_up()
        logprob_checks.assert_follows(sleep_helpers.answers(llm), reference.logits)
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(trainers.Refused, match="discarded the weights"):
            dense.tokens()
        llm.collective_rpc("reload_weights")
        logprob_checks.assert_follows(sleep_helpers.answers(llm), reference.logits)

    @pytest.mark.releases(">=0.16")
    def test_nccl(self, dense, tmp_path):
        assert_update_arrives(dense, "qwen2", tmp_path)


@SUPPORTED
class TestMoE:
    def test_moe(self, moe):
        assert_tokens_equal_transformers(moe, plain_attention=False)
        (choices,) = moe.target.collective_rpc("probe_operators")
        assert {"grouped_topk", "latent_attention"} <= {choice["op"] for choice in choices}

    @pytest.mark.releases(">=0.17")
    def test_ipc(self, moe, tmp_path):
        assert_update_arrives(moe, "deepseek", tmp_path)


@SUPPORTED
def test_hybrid(tmp_path):
    model = models.tiny("qwen3-next", tmp_path / "base")
    merged = lora.adapter(model, tmp_path / "adapter", 1, ("q_proj", "o_proj", "out_proj"))
    reference, adapter = models.Reference(model), LoRARequest("a", 1, str(tmp_path / "adapter"))
    options = logprob_checks.OPTIONS | dict(enable_prefix_caching=True, enable_lora=True)
    with engines.running_tiny(model, **options) as llm:
        logprob_checks.assert_follows(logprob_checks.run(llm), reference.logits)
        requests = [dict(prompt_token_ids=prompt) for prompt in PROMPTS]
        adapted = llm.generate(requests, logprob_checks.params(STEPS), lora_request=adapter)
    logprob_checks.assert_follows(logprob_checks.answers(adapted), merged.logits)


@SUPPORTED
def test_images(tmp_path):
    model, cases = vision.tiny("gemma3", tmp_path), vision.prompts("gemma3")
    reference = vision.Reference(model)
    with engines.running(model, **logprob_checks.OPTIONS) as llm:
        found = logprob_checks.answers(llm.generate(vision.requests(cases), vision.params(4)))
    for answer, case in zip(found, cases, strict=True):
        assert logprob_checks.errors([answer], reference.logits_for(*case)).max() <= 1e-3


@SUPPORTED
def test_drafts(tmp_path):
    model = spec_decode.target("llama", tmp_path)
    config = spec_decode.eagle(model, tmp_path / "head")
    with engines.running(model, speculative_config=config, **spec_decode.OPTIONS) as llm:
        logprob_checks.assert_follows(spec_decode.answers(llm), models.Reference(model).logits)
        drafted, kept = spec_decode.counted(llm).tolist()
    assert drafted / 4 < kept < drafted


@SUPPORTED
def test_large(tmp_path):
    plain = models.tiny("qwen3-moe", tmp_path / "plain")
    trainers.add_tokenizer(plain)
    model = quantized.awq(plain, tmp_path / "quantized")
    flags = ["--data-parallel-size=2", "--pipeline-parallel-size=2", "--enable-expert-parallel"]
    flags += ["--api-server-count=1", "--max-num-seqs=8", "--max-num-batched-tokens=48"]
    with (
        trainers.live(model, "http", "nccl", 1, *flags) as server,
        httpx.Client(base_url=server.target, timeout=120, trust_env=False) as http,
    ):
        found = [ranks.ask(http, prompt, engine) for prompt in PROMPTS for engine in (0, 1)]
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


def test_listing():
    process = processes.python("-m", "patchkit", "list", "--json")
    assert process.returncode == 0, process.stderr
    statuses = {patch["id"]: patch["status"] for patch in json.loads(process.stdout)["patches"]}
    assert statuses["envs.compile-cache-key"] == "planned"


@pytest.mark.releases("<0.13")
def test_refusal(tmp_path):
    sentence = f"^vllm-fl supports vLLM {releases.SUPPORTED}, and this is vLLM {__version__}.$"
    with pytest.raises(ValueError, match=sentence):
        LLM(models.tiny("llama", tmp_path), skip_tokenizer_init=True)
