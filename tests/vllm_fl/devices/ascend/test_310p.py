"""A bfloat16 Qwen2.5-0.5B, which dies on a 310P unless something steers it."""

import sys

import pytest
import torch

from support import engines, models, npu, npu_models, server, trainers
from support.releases import NEWEST

pytestmark = pytest.mark.engine

SHAPE = dict(hidden_size=896, num_attention_heads=14, num_hidden_layers=1, initializer_range=0.05)
(PROMPT,) = models.random_prompts(20)
FAILURE = "RopeOperation setup failed"
CHOICES = (
    "computes in float16",
    "keeps the KV cache in blocks of 128",
    "keeps weights, masks and the KV cache in FRACTAL_NZ",
    "emulates broadcast and int64 all-reduce",
    "keeps half of the free memory out of the KV cache",
)


def checkpoint(folder, shape="qwen2"):
    return npu_models.tiny(shape, folder, max_position_embeddings=32768, **SHAPE)


def generate(model):
    with engines.running_tiny(
        model, dtype="auto", max_num_batched_tokens=64, max_num_seqs=4
    ) as llm:
        operators = llm.collective_rpc("probe_operators")[0]
        return engines.greedy(llm, [PROMPT], 4), {row["op"]: row["backend"] for row in operators}


def assert_each_choice_is_logged_once(log):
    assert [log.count(f"Ascend 310P: {choice}") for choice in CHOICES] == [1] * len(CHOICES), log


@pytest.mark.nightly
def test_it_starts(tmp_path):
    model = checkpoint(tmp_path)
    outcome = npu.run(generate, "310P", model, VLLM_FL_PREFER="vendor", VLLM_FL_STRICT="1")
    tokens, backends = outcome.value
    assert tokens == models.Reference(model).greedy([PROMPT], 4)
    assert set(backends.values()) == {"vendor"}
    assert "plain torch" not in outcome.output
    assert_each_choice_is_logged_once(outcome.output)


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_without_its_profile_the_chip_refuses_the_model(tmp_path):
    outcome = npu.run(generate, "310P", checkpoint(tmp_path), VLLM_FL_ASCEND_CHIP="A2")
    assert outcome.status != 0
    assert "the 310P has no such kernel for bfloat16" in outcome.output


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_the_trial_saves_the_engine_from_a_fatal_kernel_and_is_cached(tmp_path):
    model, cache = checkpoint(tmp_path, "mistral"), tmp_path / "cache"
    faulty = dict(CANN_FAULT="RopeOperation", VLLM_FL_PREFER="vendor", VLLM_CACHE_ROOT=str(cache))
    untried = npu.run(generate, "310P", model, VLLM_FL_TRIAL="0", **faulty)
    assert untried.status != 0
    assert FAILURE in untried.output
    written = []
    for _ in range(2):
        outcome = npu.run(generate, "310P", model, **faulty)
        _, backends = outcome.value
        assert (backends["rotary_embedding"], backends["rms_norm"]) == ("reference", "vendor")
        (dropped,) = [line for line in outcome.output.splitlines() if "is dropped" in line]
        assert "rotary_embedding(float16" in dropped
        assert FAILURE in dropped
        verdicts = [path for path in cache.glob("fl_ops/*") if not path.name.startswith("last")]
        written.append({path: path.stat().st_mtime_ns for path in verdicts})
    assert written[0]
    assert written[0] == written[1]


@pytest.mark.parametrize(
    "chip",
    [
        pytest.param("310P", marks=pytest.mark.nightly(also_in_ci=["0.13.0"])),
        pytest.param("A2", marks=pytest.mark.nightly),
    ],
)
def test_vllm_serve_answers_with_no_flag(tmp_path, chip):
    model, log, noted = checkpoint(tmp_path / "model"), tmp_path / "log", tmp_path / "ledger"
    variables = npu.environment(chip) | dict(VLLM_CACHE_ROOT=str(tmp_path), CANN_LEDGER=str(noted))
    body = dict(prompt=PROMPT, max_tokens=4, temperature=0, return_token_ids=True)
    trainers.add_tokenizer(model)
    with server.serving(model, log=log, python=npu.python(), **variables) as http:
        (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    answer = choice["token_ids"]
    logits = models.Reference(model).logits(PROMPT + answer)[len(PROMPT) - 1 : -1]
    gaps = logits.amax(dim=1) - logits[range(4), answer]
    # The A2 computes in bfloat16, whose logits are 1/32 apart here, so a near tie may turn.
    assert gaps.max() <= (0.1 if chip == "A2" else 0)
    npu.assert_reviewed(npu.uses(noted), chip)
    assert "is dropped" not in log.read_text()
    if chip == "310P":
        assert_each_choice_is_logged_once(log.read_text())


def start(model, options):
    probe = "support.npu_probe.NPUProbe"
    small = dict(max_num_batched_tokens=64, max_num_seqs=4, worker_extension_cls=probe)
    with engines.running_tiny(model, dtype="float16", **small | options) as llm:
        blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
        llm.collective_rpc("probe_load", args=(str(model),))
        loaded = engines.greedy(llm, [PROMPT], 4)
        llm.collective_rpc("reload_weights")
        assert engines.greedy(llm, [PROMPT], 4) == loaded
        return loaded, llm.collective_rpc("probe_npu")[0], blocks


@pytest.mark.nightly
@pytest.mark.releases(">=0.20")  # the older torch-npu takes another kernel than the faulty one
def test_a_wrong_fractal_matmul_is_caught_and_the_weights_stay_plain(tmp_path):
    model = npu_models.tiny("mistral", tmp_path)
    only_linear = dict(VLLM_FL_PREFER="reference", VLLM_FL_PER_OP="linear=vendor|reference")
    faulty = dict(CANN_FAULT="fractal product", VLLM_CACHE_ROOT=str(tmp_path), **only_linear)
    outcome = npu.run(start, "310P", model, {}, **faulty)
    tokens, rank, _ = outcome.value
    assert "vendor is dropped for linear(float16" in outcome.output
    assert rank["fractal"] == []
    assert tokens == models.Reference(model).greedy([PROMPT], 4)


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_a_chip_that_spoils_integers_is_refused(tmp_path):
    faulty = dict(CANN_FAULT="long copy", VLLM_FL_PREFER="reference", VLLM_CACHE_ROOT=str(tmp_path))
    outcome = npu.run(start, "310P", npu_models.tiny("mistral", tmp_path), {}, **faulty)
    assert outcome.status != 0
    assert "the trial of integers(int32) spoils a copy into a slice" in outcome.output


def try_integers_without_a_child():
    from vllm_fl.devices.ascend import device as npu

    sys.executable = "/bin/false"
    torch.npu.set_device(0)
    npu._try_bookkeeping()


def test_a_trial_of_integers_that_cannot_run_stops_nothing(tmp_path):
    outcome = npu.run(try_integers_without_a_child, "310P", VLLM_CACHE_ROOT=str(tmp_path))
    assert outcome.value is None
    assert "integers(int32) gave no result: it could not be tried" in outcome.output


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_the_cache_takes_half_of_an_a2s_and_loading_again_keeps_the_weights_whole(tmp_path):
    model = npu_models.tiny("mistral", tmp_path)
    (tokens, rank, small), (_, _, large) = (
        npu.run(start, chip, model, {}, VLLM_FL_TRIAL="0").value for chip in ("310P", "A2")
    )
    assert small / large == pytest.approx(0.5, abs=0.05)
    assert len(rank["fractal"]) == 8
    assert tokens == models.Reference(model).greedy([PROMPT], 4)
