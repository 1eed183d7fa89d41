"""A bfloat16 Qwen2.5-0.5B, which dies on a 310P unless something steers it. It is simulated."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest

from support import engines, models, npu, npu_models

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.20")]

SHAPE = dict(hidden_size=896, num_attention_heads=14, num_hidden_layers=1, initializer_range=0.05)
(PROMPT,) = models.random_prompts(20)
FAILURE = "RopeOperation setup failed"
CHOICES = (
    "computes in float16",
    "runs eagerly",
    "keeps the KV cache in blocks of 128",
    "keeps weights, masks and the KV cache in FRACTAL_NZ",
    "emulates broadcast and int64 all-reduce",
)
UNHANDLED = dict(VLLM_FL_ASCEND_CHIP="A2", VLLM_FL_PREFER="vendor")


def checkpoint(folder, shape="qwen2"):
    return npu_models.tiny(shape, folder, max_position_embeddings=32768, **SHAPE)


def reaching_the_rotary_kernel(folder):
    return checkpoint(folder, "qwen2" if npu_models.QWEN2_IS_VLLMS else "mistral")


def generate(model):
    with engines.running_tiny(
        model, dtype="auto", max_num_batched_tokens=64, max_num_seqs=4
    ) as llm:
        operators = llm.collective_rpc("probe_operators")[0]
        return engines.greedy(llm, [PROMPT], 4), {row["op"]: row["backend"] for row in operators}


def assert_each_choice_is_logged_once(log):
    assert [log.count(f"Ascend 310P: {choice}") for choice in CHOICES] == [1] * len(CHOICES), log


@pytest.mark.full("0.20.2")
def test_it_starts(tmp_path):
    model = checkpoint(tmp_path)
    outcome = npu.run(generate, "310P", model, VLLM_FL_PREFER="vendor", VLLM_FL_STRICT="1")
    tokens, backends = outcome.value
    assert tokens == models.Reference(model).greedy([PROMPT], 4)
    assert set(backends.values()) == {"vendor"}
    assert "plain torch" not in outcome.output
    assert_each_choice_is_logged_once(outcome.output)


def test_without_the_handling_and_the_trial_the_failure_is_back(tmp_path):
    model = reaching_the_rotary_kernel(tmp_path)
    outcome = npu.run(generate, "310P", model, VLLM_FL_TRIAL="0", **UNHANDLED)
    assert outcome.status != 0
    assert FAILURE in outcome.output


def test_the_trial_alone_saves_the_engine_and_is_cached(tmp_path):
    model, cache = reaching_the_rotary_kernel(tmp_path), tmp_path / "cache"
    written = []
    for _ in range(2):
        outcome = npu.run(generate, "310P", model, VLLM_CACHE_ROOT=str(cache), **UNHANDLED)
        _, backends = outcome.value
        assert (backends["rotary_embedding"], backends["rms_norm"]) == ("reference", "vendor")
        dropped = [line for line in outcome.output.splitlines() if "vendor is dropped" in line]
        assert any("rotary_embedding(bfloat16" in line and FAILURE in line for line in dropped)
        assert any("attention(bfloat16" in line and "ReshapeAndCache" in line for line in dropped)
        verdicts = [path for path in cache.glob("fl_ops/*") if not path.name.startswith("last")]
        written.append({path: path.stat().st_mtime_ns for path in verdicts})
    assert written[0]
    assert written[0] == written[1]


@pytest.mark.full("0.35.0")
def test_vllm_serve_answers(tmp_path):
    model, log = checkpoint(tmp_path / "model"), tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--skip-tokenizer-init", "--host", "127.0.0.1", "--port", str(port)]
    variables = os.environ | npu.environment("310P") | {"VLLM_CACHE_ROOT": str(tmp_path)}
    body = dict(prompt=PROMPT, max_tokens=4, temperature=0, return_token_ids=True)
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        with opener.open(request) as response:
            (choice,) = json.load(response)["choices"]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert [choice["token_ids"]] == models.Reference(model).greedy([PROMPT], 4)
    assert_each_choice_is_logged_once(log.read_text())
