"""``vllm serve`` with a real model, and with its engine core and its worker spawned."""

import json
import re
from pathlib import Path

import pytest

from support import models
from support.processes import python
from support.server import family, serving, survivors
from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.engine

CHAT = dict(
    model=models.SMOLLM,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=12,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "patches.py").write_text("raise SystemExit('the wrong patches were imported')")
    return folder


@pytest.fixture(scope="module")
def http(folder):
    # The one flag gives the worker a process of its own.
    options = ("--distributed-executor-backend", "mp")
    spawned = dict(VLLM_WORKER_MULTIPROC_METHOD="spawn", PATCHKIT_STATUS_DIR=str(folder))
    with serving(models.SMOLLM, *options, log=folder / "log", **spawned) as http:
        yield http


def test_a_chat_gets_a_sensible_answer_whole_and_streamed(http):
    whole = http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]["content"]
    assert "Paris" in whole

    with http.stream("POST", "/v1/chat/completions", json=CHAT | {"stream": True}) as response:
        events = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    assert len(pieces) > 2
    assert "".join(pieces) == whole


def test_an_overlong_prompt_gets_a_400(http):
    request = {"model": models.SMOLLM, "prompt": [5] * 9000}
    assert http.post("/v1/completions", json=request).status_code == 400


def test_one_line_counts_the_patches(http, folder):
    log = (folder / "log").read_text()
    (line,) = re.findall(r"vllm-fl on cpu, patches: .*", log)
    assert re.search(r"[1-9]\d* applied, .*\d+ skipped, .*\b0 failed", line)
    assert "Unknown vLLM environment variable" not in log


def test_global_patches_are_in_effect_in_every_process(http, folder):
    status = python("-m", "patchkit", "status", "--json", PATCHKIT_STATUS_DIR=str(folder))
    assert status.returncode == 0, status.stdout + status.stderr
    applied = {
        re.sub(r"_DP\d+", "", process["role"]): {
            patch["id"] for patch in process["patches"] if patch["status"] == "applied"
        }
        for process in json.loads(status.stdout)["processes"]
    }
    assert set(applied) == {"front end", "EngineCore", "worker 0"}
    for role, ids in applied.items():
        assert {"envs.use-v1", "envs.compile-cache-key", "cpu.accelerator-empty-cache"} <= ids
        assert any(id.startswith("attention.enum") for id in ids)
        assert any(PATCHES[id].phase == "worker" for id in ids) == (role == "worker 0")


def test_sigterm_leaves_no_process_report_or_shared_memory(http, folder):
    processes = family(http.process)
    mapped = {part.path for process in processes for part in process.memory_maps()}
    shared = [Path(path) for path in mapped if path.startswith("/dev/shm/")]
    assert any(path.exists() for path in shared)
    assert len(list(folder.rglob("*.jsonl"))) == 3

    http.process.terminate()
    assert not survivors(processes)
    assert not [path for path in shared if path.exists()]
    assert not list(folder.rglob("*.jsonl"))
