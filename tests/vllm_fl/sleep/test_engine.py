"""Sleep mode on the CPU: memory goes, and what is served afterwards follows transformers."""

import inspect
from types import SimpleNamespace

import httpx
import pytest
import torch
from vllm.lora.request import LoRARequest

from support import engines, logprob_checks, models, quantized, sleep_helpers, spec_decode, trainers
from support.releases import NEWEST
from support.sleep_helpers import answers, held, refusal
from vllm_fl.probes import lora

pytestmark = pytest.mark.engine

CACHE, WEIGHTS = 96, 48  # MiB
# Few of its tokens are used, so that it is large and yet quick.
LARGE = dict(vocab_size=WEIGHTS * 2**20 // (2 * 64 * 4))
ASLEEP = "the weights are asleep; call wake_up"


def follows(llm, model):
    logprob_checks.assert_follows(answers(llm), models.Reference(model).logits)


def has_modes(llm):
    return "mode" in inspect.signature(llm.sleep).parameters


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleep")
    old, new = (models.tiny("llama", folder / str(seed), seed, **LARGE) for seed in (0, 1))
    options = dict(kv_cache_memory_bytes=CACHE * 2**20, max_num_seqs=4, max_model_len=256)
    with engines.running_tiny(old, **sleep_helpers.EXTENSION, **options) as llm:
        yield SimpleNamespace(llm=llm, old=old, new=new)


@pytest.fixture
def llm(live):
    yield live.llm
    live.llm.wake_up()
    live.llm.collective_rpc("load_file", args=(live.old,))
    live.llm.reset_prefix_cache()


def test_level_1_releases_the_cache_and_keeps_the_weights(live, llm):
    answers(llm)
    awake = held(llm)
    llm.sleep(level=1)
    llm.sleep(level=2)  # asleep already
    assert held(llm) < awake - 0.95 * CACHE
    assert "the engine is asleep" in refusal(llm)
    llm.wake_up(tags=["kv_cache"])
    assert "the engine is asleep" in refusal(llm)
    llm.wake_up(tags=["weights"])
    follows(llm, live.old)


def test_level_2_releases_the_weights_and_serves_only_a_whole_update(live, llm):
    llm.sleep(level=1)
    with_weights = held(llm)
    llm.wake_up()
    llm.sleep(level=2)
    assert held(llm) < with_weights - 0.95 * WEIGHTS
    llm.wake_up(tags=["weights"])
    assert held(llm) < with_weights + 0.1 * CACHE
    assert "the engine is asleep" in refusal(llm)
    llm.wake_up(tags=["kv_cache"])
    assert "has filled lm_head.weight, model.embed_tokens.weight" in refusal(llm)
    llm.collective_rpc("load_file", args=(live.new, "layers.1.self_attn.k_proj"))
    llm.sleep(level=1)
    llm.wake_up()
    assert "has filled model.layers.1.self_attn.qkv_proj.weight; send" in refusal(llm)
    llm.collective_rpc("load_file", args=(live.new,))
    follows(llm, live.new)


def test_level_2_notices_a_single_row_that_no_update_has_filled(live, llm):
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("load_file", args=(live.new, "layers.0.mlp.down_proj"))
    llm.collective_rpc("copy_all_but_a_row", args=(live.new,))
    assert "no update has filled model.layers.0.mlp.down_proj.weight; send" in refusal(llm)


def test_level_2_then_a_reload(live, llm):
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])
    follows(llm, live.old)


@pytest.mark.parametrize("level", [1, 2])
def test_weights_that_sleep_take_no_update(live, llm, level):
    llm.sleep(level=level)
    for call, *args in [("reload_weights",), ("load_file", live.new), ("write_in_place",)]:
        with pytest.raises(Exception, match=ASLEEP):
            llm.collective_rpc(call, args=tuple(args))
    llm.wake_up()
    if level == 1:
        follows(llm, live.old)
    else:
        assert "discarded the weights" in refusal(llm)


def test_a_sleep_that_is_asked_of_the_workers_drops_the_prefix_cache(live, llm):
    """As verl does it."""
    answers(llm)
    assert engines.cached_tokens(llm, sleep_helpers.PROMPTS[-1])
    llm.collective_rpc("sleep", kwargs=dict(level=1))
    assert "the engine is asleep" in refusal(llm)
    llm.collective_rpc("wake_up")
    follows(llm, live.old)


def test_a_running_request_goes_on_after_a_sleep(live, llm):
    engine, before = llm.llm_engine, engines.metric(llm, "vllm:num_preemptions")
    logprob_checks.leave_running(engine, sleep_helpers.PROMPTS[1], 100)
    # Earlier releases have no other mode.
    llm.sleep(level=1, **dict(mode="keep") if has_modes(llm) else {})
    llm.wake_up(tags=["weights"])
    llm.wake_up(tags=["kv_cache"])
    while engine.has_unfinished_requests():
        requests = engine.step()
    assert engines.metric(llm, "vllm:num_preemptions") > before
    logprob_checks.assert_follows(
        logprob_checks.answers(requests), models.Reference(live.old).logits
    )


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_ten_rounds_of_training(live, llm, tmp_path):
    """benchmarks/sleep.py runs them on a real model."""
    trainer, asleep = sleep_helpers.Trainer(live.old), []
    for _ in range(10):
        found = answers(llm, steps=4)
        logprob_checks.assert_follows(found, trainer.logits)
        llm.sleep(level=2)
        asleep.append(held(llm))
        trainer.learn(found)
        assert logprob_checks.errors(found, trainer.logits).max() > 0.1
        trainer.model.save_pretrained(tmp_path)
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("load_file", args=(str(tmp_path),))
        llm.wake_up(tags=["kv_cache"])
    logprob_checks.assert_follows(answers(llm), trainer.logits)
    assert asleep[-1] < asleep[1] + WEIGHTS / 4, "a round leaves memory behind"


def case(shape, *in_ci, **options):
    name = "-".join([shape, *options])
    return pytest.param(shape, options, id=name, marks=pytest.mark.nightly(also_in_ci=in_ci))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        case("qwen3-next", NEWEST),
        case("deepseek", tensor_parallel_size=2),
        case("gemma3", compilation_config=dict(mode=3)),
    ],
)
def test_kinds_of_model(tmp_path, shape, options):
    """Recurrent states and views of weights; MLA and experts; tied embeddings in a graph."""
    old = models.tiny(shape, tmp_path / "old", 0, torch.bfloat16)  # which the update outgrows
    new = models.tiny(shape, tmp_path / "new", 1)
    with engines.running_tiny(
        old, **sleep_helpers.EXTENSION, **logprob_checks.OPTIONS, **options
    ) as llm:
        answers(llm)
        llm.sleep(level=1)
        with pytest.raises(Exception, match=ASLEEP):
            llm.collective_rpc("load_file", args=(new,))
        llm.wake_up()
        follows(llm, old)
        llm.sleep(level=2)
        llm.wake_up()
        assert "discarded the weights" in refusal(llm)
        llm.collective_rpc("load_file", args=(new,))
        logprob_checks.assert_follows(logprob_checks.run(llm), models.Reference(new).logits)
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        follows(llm, old)


@pytest.mark.nightly
def test_adapters_outlast_a_sleep(tmp_path):
    model = models.tiny("llama", tmp_path / "base")
    merged = [lora.adapter(model, tmp_path / str(n), n) for n in (1, 2)]
    first, second = (LoRARequest(str(n), n, str(tmp_path / str(n))) for n in (1, 2))
    prompts = [dict(prompt_token_ids=prompt) for prompt in sleep_helpers.PROMPTS]
    options = dict(enable_lora=True, max_loras=2, **logprob_checks.OPTIONS)

    def check(request, reference):
        found = llm.generate(prompts, logprob_checks.params(6), lora_request=request)
        logprob_checks.assert_follows(logprob_checks.answers(found), reference.logits)

    with engines.running_tiny(model, **sleep_helpers.EXTENSION, **options) as llm:
        check(first, merged[0])
        llm.sleep(level=1)
        assert llm.llm_engine.add_lora(second)
        llm.wake_up()
        check(first, merged[0])
        check(second, merged[1])
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        check(first, merged[0])


@pytest.mark.nightly
@pytest.mark.releases(">=0.16")
@pytest.mark.parametrize("shape", ["qwen3-moe", "deepseek"])
def test_a_reload_reaches_the_layers_beneath_lora(tmp_path, shape):
    """One of these loaders passes over a name that it does not know, and the other raises."""
    old, new = (models.tiny(shape, tmp_path / str(seed), seed) for seed in (0, 1))
    options = sleep_helpers.EXTENSION | logprob_checks.OPTIONS
    with engines.running_tiny(old, enable_lora=True, **options) as llm:
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=new))
        follows(llm, new)
        llm.collective_rpc("reload_under_loras_names", args=(old,))
        follows(llm, old)


@pytest.mark.nightly
@pytest.mark.releases(">=0.20")
@pytest.mark.parametrize("scheme", ["w8a8", "awq"])
def test_quantized_weights(tmp_path, scheme):
    write = dict(w8a8=lambda *to: quantized.compressed(*to, quantized.W8A8), awq=quantized.awq)
    plain = models.tiny("qwen3-moe", tmp_path / "plain")
    model = write[scheme](tmp_path / "plain", tmp_path / "quantized")
    with engines.running_tiny(model, **sleep_helpers.EXTENSION, **logprob_checks.OPTIONS) as llm:
        follows(llm, plain)
        llm.sleep(level=1)
        llm.wake_up()
        follows(llm, plain)
        llm.sleep(level=2)
        llm.wake_up()
        assert "discarded the weights" in refusal(llm)
        llm.collective_rpc("reload_weights")
        follows(llm, plain)


@pytest.mark.nightly
@pytest.mark.releases(">=0.35")
def test_a_draft_head_keeps_its_own_weights(tmp_path):
    model = spec_decode.target("llama", tmp_path / "target")
    options = spec_decode.OPTIONS | dict(
        speculative_config=spec_decode.eagle(model, tmp_path / "head")
    )
    with engines.running(model, **sleep_helpers.EXTENSION, **options) as llm:
        spec_decode.answers(llm)
        drafted, kept = spec_decode.counted(llm)
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        logprob_checks.assert_follows(spec_decode.answers(llm), models.Reference(model).logits)
        assert spec_decode.counted(llm)[1] - kept >= 0.9 * kept > 0.1 * drafted


@pytest.mark.nightly
def test_an_engine_without_the_flag_says_so_and_goes_on(tmp_path):
    model = models.tiny("llama", tmp_path)
    with engines.running_tiny(model, **logprob_checks.OPTIONS) as llm:
        with pytest.raises(Exception, match="start it with --enable-sleep-mode"):
            llm.sleep()
        follows(llm, model)


@pytest.mark.nightly(also_in_ci=["0.20.2"])
@pytest.mark.releases(">=0.20")
def test_a_server_sleeps_around_a_weight_transfer(tmp_path):
    model = models.tiny("llama", tmp_path)
    trainers.add_tokenizer(model)
    trained = trainers.trained(model, 1)
    body = dict(prompt=sleep_helpers.PROMPTS[1], temperature=0, logprobs=1, ignore_eos=True)
    body |= dict(return_token_ids=True)

    def send(engine):
        with server.sender(engine) as sender:
            sender.send(trained.model.state_dict())

    def ask(count):
        return http.post("/v1/completions", json=body | dict(max_tokens=count))

    def assert_right(response):
        (choice,) = response.raise_for_status().json()["choices"]
        tokens, start = choice["token_ids"], len(body["prompt"]) - 1
        rows = trained.logits(body["prompt"] + tokens)[start:-1].log_softmax(dim=1)
        expected = rows[range(len(tokens)), tokens].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)

    with (
        trainers.live(model, "http", "nccl", 1, "--enable-sleep-mode") as server,
        httpx.Client(base_url=server.target, timeout=120, trust_env=False) as http,
    ):
        http.post("/sleep?level=2").raise_for_status()
        assert http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert ask(1).is_server_error
        assert ASLEEP in trainers.run(send, server.target).error
        http.post("/wake_up?tags=weights").raise_for_status()
        assert trainers.run(send, server.target).error is None
        http.post("/wake_up?tags=kv_cache").raise_for_status()
        assert_right(ask(8))
