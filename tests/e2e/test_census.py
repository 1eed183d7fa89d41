"""A few rows of the model census, and that its verdicts can go against the plugin."""

import gc
import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from support.releases import NEWEST
from vllm_fl._errors import UnsupportedFeatureError

pytestmark = [pytest.mark.engine, pytest.mark.releases(f"=={NEWEST}")]

sys.path.append(str(Path(__file__).parents[2] / "scripts"))

MISTRAL = "MistralForCausalLM"


@pytest.fixture
def census(tmp_path, monkeypatch):
    """Runs the command on a page of its own, and returns its status and that page's rows."""
    from model_census import command, page

    def run(*names):
        status = command.main([*names, "--page", str(tmp_path / "census.md")])
        return status, {r.architecture: r.verdict.value for r in page.read(tmp_path / "census.md")}

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    yield run
    gc.unfreeze()


def test_a_model_follows_until_its_window_is_one_token_too_wide(census, monkeypatch):
    from model_census import departures, engine, shrink

    rows = {MISTRAL: "follows", "Qwen3NextForCausalLM": "follows"}
    assert census(*rows) == (0, rows)

    answers = engine.answers
    wider = dict(hf_overrides=dict(sliding_window=shrink.WINDOW + 1))
    monkeypatch.setattr(engine, "answers", lambda folder, options: answers(folder, wider))
    excuse = departures.Difference("It explains nothing.", lambda model: None)
    monkeypatch.setitem(departures.DEPARTURES, MISTRAL, excuse)
    assert census(MISTRAL) == (1, rows | {MISTRAL: "WRONG"})


@pytest.mark.nightly
def test_the_models_that_have_patches_of_their_own_and_no_probe_follow(census):
    names = "GlmMoeDsa HrmText MiniCPM5Moe NemotronH OlmoHybrid"
    rows = {f"{name}ForCausalLM": "follows" for name in names.split()}
    assert census(*rows) == (0, rows)


def test_a_listed_departure_is_stale_once_the_model_follows(census, monkeypatch):
    from model_census import departures

    gone = departures.Difference("It was mended.", lambda model: None)
    monkeypatch.setitem(departures.DEPARTURES, MISTRAL, gone)
    assert census(MISTRAL) == (1, {MISTRAL: "STALE"})


@pytest.mark.parametrize(
    ("cause", "expected"),
    [(UnsupportedFeatureError("no"), (0, "refused")), (ValueError("no"), (1, "CRASHED"))],
)
def test_only_the_plugins_own_error_is_a_refusal(census, monkeypatch, cause, expected):
    from model_census import engine

    def fail(folder, options):
        raise RuntimeError("the engine stopped") from cause

    monkeypatch.setattr(engine, "answers", fail)
    status, rows = census(MISTRAL)
    assert (status, rows[MISTRAL]) == expected


def test_a_fork_that_hangs_or_dies_is_a_failure(tmp_path):
    from model_census import forks

    log = tmp_path / "log"
    assert str(forks.call(lambda: time.sleep(60), log, seconds=0.1)) == "no result in 0.1 s"
    assert str(forks.call(lambda: os._exit(3), log)) == "the process ended with status 3"


def test_the_judge_passes_nothing_that_is_missing_or_not_a_number(tmp_path):
    from model_census import checkpoint, judge, workload

    checkpoint.build(MISTRAL, tmp_path)
    model = checkpoint.reference(MISTRAL, tmp_path)

    def answer(prompt, skip=0):
        tokens, likeliest = [], []
        for _ in range(workload.STEPS):
            row = judge.log_probabilities(model, prompt + tokens, len(prompt))[-1]
            values, ids = (x[skip:].tolist() for x in row.topk(workload.TOP + skip))
            tokens.append(ids[0])
            likeliest.append(dict(zip(ids, values, strict=True)))
        return workload.Answer(tokens, likeliest, cached=0)

    *others, last = [answer(prompt) for prompt in workload.PROMPTS] * workload.ROUNDS
    *steps, step = last.likeliest
    assert judge.largest_error(model, [*others, last]) < judge.TOLERANCE
    for spoiled in (
        [],
        [replace(last, likeliest=steps)],
        [replace(last, likeliest=[*steps, step | {list(step)[-1]: math.nan}])],
        [answer(workload.PROMPTS[-1], skip=1)],
    ):
        assert judge.largest_error(model, [*others, *spoiled]) > judge.TOLERANCE


def test_the_page_lists_every_architecture_that_both_have():
    from model_census import architectures, page

    assert [row.architecture for row in page.read(page.PAGE)] == architectures.names()
