"""``vllm serve`` with a real model, and with its engine core and its worker spawned."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest

from support import docs, models
from support.processes import python
from support.releases import NEWEST
from support.server import family, serving, survivors
from support.toy_releases import write_files
from vllm_fl_patches import PATCHES

pytestmark = [pytest.mark.engine, pytest.mark.nightly(also_in_ci=["0.13.0", "0.20.2", NEWEST])]

CHAT = dict(
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=12,
)
# It patches the function in which the engine core's process starts, before that loads any plugin.
OTHER_PLUGIN = {
    "site/other-1.dist-info/METADATA": "Name: other\nVersion: 1\n",
    "site/other-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nother = other:register\n",
    "site/other.py": """
        import multiprocessing
        from patchkit import Engine, Patch, PatchSet, Wrap, WrapCall

        def note(what):
            with open("entries", "a") as file:
                print(what, multiprocessing.current_process().name[:10], file=file)

        def enter(original, *args, **kwargs):
            note("entered")
            return original(*args, **kwargs)

        def serve(original):
            note("served")
            return original()

        ENTRY = "vllm.v1.engine.core:EngineCoreProc.run_engine_core"
        CHANGES = dict(enter=Wrap(enter), serve=WrapCall("engine_core.run_busy_loop", serve))
        patches = [Patch(id=id, target=ENTRY, change=c, why="A test.") for id, c in CHANGES.items()]
        register = Engine(PatchSet(name="other", host="vllm", patches=patches)).apply
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "patches.py").write_text("raise SystemExit('the wrong patches were imported')")
    return write_files(folder, OTHER_PLUGIN)


@pytest.fixture(scope="module")
def http(folder):
    options = ("--distributed-executor-backend", "mp")  # the worker gets a process of its own
    options += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    spawned = dict(VLLM_WORKER_MULTIPROC_METHOD="spawn", PATCHKIT_STATUS_DIR=str(folder))
    spawned["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(folder / "site")])
    with serving(models.published(models.SMOLLM), *options, log=folder / "log", **spawned) as http:
        http.headers["Connection"] = "close"  # as some releases' servers do after an error
        yield http


def test_a_chat_gets_a_sensible_answer_whole_and_streamed(http):
    whole = http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]["content"]
    assert "Paris" in whole

    with http.stream("POST", "/v1/chat/completions", json=CHAT | {"stream": True}) as response:
        events = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    pieces = [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]
    assert len(pieces) > 2
    assert "".join(pieces) == whole


CITY = dict(
    type="object",
    properties=dict(city=dict(enum=["Paris", "Rome"]), sunny=dict(type="boolean")),
    required=["city", "sunny"],
    additionalProperties=False,
)


def message(http, **options):
    request = CHAT | dict(max_tokens=60) | options
    response = http.post("/v1/chat/completions", json=request).raise_for_status()
    return response.json()["choices"][0]["message"]


def test_an_answer_keeps_to_a_json_schema(http):
    schema = dict(type="json_schema", json_schema=dict(name="city", schema=CITY))
    answer = json.loads(message(http, response_format=schema)["content"])
    jsonschema.validate(answer, CITY)
    assert answer["city"] == "Paris"


def test_a_tool_is_called_with_valid_arguments(http):
    tool = dict(type="function", function=dict(name="weather", parameters=CITY, strict=True))
    choice = dict(type="function", function=dict(name="weather"))
    answer = message(http, tools=[tool], tool_choice=choice)
    assert answer.get("tool_calls"), answer
    (call,) = answer["tool_calls"]
    assert call["function"]["name"] == "weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


def test_the_metrics_count_the_generated_tokens(http):
    def generated():
        text = http.get("/metrics").raise_for_status().text
        return float(re.search(r"^vllm:generation_tokens_total{.*} (\S+)$", text, re.MULTILINE)[1])

    before = generated()
    http.post("/v1/completions", json=dict(prompt=[5], max_tokens=7, ignore_eos=True))
    assert generated() == before + 7


def test_the_tutorial_can_be_followed(http, folder):
    address = {"127.0.0.1:8000": f"127.0.0.1:{http.base_url.port}"}
    assert docs.follow("docs/serving.md", folder, address, PATCHKIT_STATUS_DIR=str(folder)) == 4


def test_an_overlong_prompt_gets_a_400(http):
    request = {"prompt": [5] * 9000}
    assert http.post("/v1/completions", json=request).status_code == 400


def test_an_option_past_its_limit_gets_a_400(http):
    request = dict(prompt=[5], min_tokens=1, stop_token_ids=[10**6])
    assert http.post("/v1/completions", json=request).status_code == 400


def test_one_line_counts_the_patches(http, folder):
    log = (folder / "log").read_text()
    (line,) = re.findall(r"vllm-fl on cpu, patches: .*", log)
    assert re.search(r"[1-9]\d* applied, .*\d+ skipped, .*\b0 failed", line)
    assert "Unknown vLLM environment variable" not in log


def test_a_healthy_start_logs_no_warning_of_ours_and_none_about_cuda_graphs(http, folder):
    log = (folder / "log").read_text()
    assert "[vllm_fl pid=" in log
    assert not re.findall(r"(?:WARNING|ERROR) .*\[(?:vllm_fl|patchkit) pid=.*", log)
    assert not re.findall(r".*(?:CUDA graph capture|Cudagraph mode|by user settings).*", log)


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
        assert {"envs.use-v1", "envs.compile-cache-key", "device.accelerator-empty-cache"} <= ids
        assert any(id.startswith("attention.enum") for id in ids)
        ours = [PATCHES[id] for id in ids if id in PATCHES]
        assert any(patch.phase == "worker" for patch in ours) == (role == "worker 0")
    assert {"enter", "serve"} <= applied["EngineCore"]


def test_a_patch_of_the_engine_cores_entry_function_runs_there_once(http, folder):
    assert (folder / "entries").read_text() == "entered EngineCore\nserved EngineCore\n"


def test_sigterm_leaves_no_process_report_or_shared_memory(http, folder):
    processes = family(http.process)
    mapped = {part.path for process in processes for part in process.memory_maps()}
    shared = [Path(path) for path in mapped if path.startswith("/dev/shm/")]
    assert any(path.exists() for path in shared)
    assert len(list(folder.rglob("*.jsonl"))) == 3 * 2  # processes and sets

    http.process.terminate()
    assert not survivors(processes)
    assert http.process.wait() == 0
    assert not [path for path in shared if path.exists()]
    assert not list(folder.rglob("*.jsonl"))
