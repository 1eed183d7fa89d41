"""A server under load, and then with its worker killed. benchmarks/soak.py is the long form."""

import json
import os
import signal

import pytest

from support import load, models, trainers
from support.processes import python
from support.server import family, serving, survivors

pytestmark = pytest.mark.engine


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("mp", marks=pytest.mark.nightly),
        pytest.param("uni", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
    ],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    model = models.tiny("llama", folder)
    trainers.add_tokenizer(model)
    options = (*load.CRAMPED, f"--distributed-executor-backend={request.param}")
    variables = dict(PATCHKIT_STATUS_DIR=str(folder), VLLM_WORKER_MULTIPROC_METHOD="fork")
    with serving(model, *options, log=folder / "log", **variables) as http:
        yield http, folder


def test_no_answer_is_wrong_or_lost(server):
    http, folder = server
    outcomes = load.run(http.base_url, load.questions(models.Reference(folder), 20), seconds=10)
    assert set(outcomes) == {"right", "cancelled"}
    assert outcomes.total() >= load.CLIENTS
    assert load.metric(http, "num_preemptions_total") > 0
    assert load.drains(http)


def test_a_killed_worker_ends_the_server_and_its_requests(server):
    http, folder = server
    status = python("-m", "patchkit", "status", "--json", PATCHKIT_STATUS_DIR=str(folder))
    (worker,) = [p["pid"] for p in json.loads(status.stdout)["processes"] if "worker" in p["role"]]
    processes = family(http.process)
    assert worker in [process.pid for process in processes]

    body = dict(prompt=[5], max_tokens=250, n=20, ignore_eos=True, stream=True)
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        os.kill(worker, signal.SIGKILL)
        assert any('"error"' in line for line in lines)
    assert not survivors(processes)
    assert http.process.wait() == 1
    assert "died unexpectedly" in (folder / "log").read_text()
