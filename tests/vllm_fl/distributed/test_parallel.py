"""Pipeline, data and expert parallelism under ``vllm serve``, judged by transformers.

The tests of one server run in a row, each on the weights that the last one left.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
import torch
from safetensors.torch import load_file

from support import logprob_checks, models, ranks, ray_head, trainers
from support.releases import NEWEST

pytestmark = pytest.mark.engine

SEEDS = itertools.count(1)
UPDATES = pytest.mark.releases(">=0.17")
# Seven experts make uneven shards, and three layers uneven stages.
CHANGES = {"qwen3-moe": dict(num_experts=7, num_hidden_layers=3)}


@dataclass(frozen=True)
class Layout:
    shape: str
    data: int = 1
    stages: int = 1
    tensor: int = 1
    experts: tuple = ()
    """How many each rank of a stage holds, with expert parallelism."""

    backend: str = "nccl"
    route: str = "http"
    flags: tuple = ()

    @property
    def places(self):
        return list(itertools.product(*map(range, (self.data, self.stages, self.tensor))))

    def __str__(self):
        kinds = dict(dp=self.data, pp=self.stages, tp=self.tensor, ep=len(self.experts))
        sizes = [f"{kind}{size}" for kind, size in kinds.items() if size > 1]
        return "-".join([self.shape, *sizes, "ray" if self.on_ray else self.route])

    @property
    def on_ray(self):
        return any(flag.endswith("=ray") for flag in self.flags)


def case(*args, ci=(), **options):
    layout = Layout(*args, **options)
    return pytest.param(layout, marks=pytest.mark.nightly(also_in_ci=ci), id=str(layout))


RAY, RAY_ENGINES = "--distributed-executor-backend=ray", "--data-parallel-backend=ray"
LAYOUTS = [
    case("qwen3-moe", data=2, experts=(4, 3), ci=[NEWEST]),
    case("deepseek", stages=2, tensor=2, experts=(8, 8), backend="ipc"),
    case("qwen3-moe", data=2, tensor=2, experts=(2, 2, 2, 1), backend="ipc"),
    case("deepseek", data=2, stages=2),
    case("qwen3-next", data=2, experts=(4, 4)),
    case("gemma3", data=2, stages=2, ci=["0.20.2"]),
    case("llama", data=2, route="spawned"),  # with an API server for each engine
    case("qwen3-moe", stages=2, tensor=2, experts=(4, 3), flags=(RAY,)),
    case("qwen3-moe", data=2, experts=(4, 3), flags=(RAY_ENGINES,)),
]


class Served:
    def __init__(self, layout, live, folders):
        self.layout, self.live, self.folders = layout, live, folders
        self.logits = models.Reference(live.model).logits
        self.http = httpx.Client(base_url=live.target, timeout=120, trust_env=False)

    def ask(self, prompt, engine, steps=6):
        return ranks.ask(self.http, prompt, engine, steps)

    def assert_follows(self, *lengths):
        """Each prompt on each engine, at once. The engines get them in different orders."""
        prompts = models.random_prompts(*lengths or (5, 20, 70))
        engines = range(self.layout.data)
        jobs = [(prompts[(i + n) % len(prompts)], n) for i in range(len(prompts)) for n in engines]
        with ThreadPoolExecutor(len(jobs)) as pool:
            logprob_checks.assert_follows(
                list(pool.map(self.ask, *zip(*jobs, strict=True))), self.logits
            )

    def call(self, method, *args):
        self.http.post("/collective_rpc", json=dict(method=method, args=args)).raise_for_status()

    def workers(self):
        folder = self.folders.mktemp("reports")
        self.call("report", str(folder))
        count = len(self.layout.places)
        wait_for(lambda: sum(bool(path.stat().st_size) for path in folder.iterdir()) == count)
        found = [json.loads(path.read_text()) for path in folder.iterdir()]
        return {tuple(worker["place"]): worker for worker in found}

    def new_checkpoint(self):
        shape, folder = self.layout.shape, self.folders.mktemp("new")
        models.tiny(shape, folder, seed=next(SEEDS), **CHANGES.get(shape, {}))
        return load_file(folder / "model.safetensors"), models.Reference(folder).logits

    def send(self, weights):
        """Gives the trainer's error."""
        return trainers.run(lambda url: self.live.sender(url).send(weights), self.live.target).error

    def assert_update_arrives(self):
        weights, self.logits = self.new_checkpoint()
        assert self.send(weights) is None
        self.assert_follows()
        assert trainers.health(self.live.target) == 200


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module", params=LAYOUTS)
def served(request, tmp_path_factory):
    layout = request.param
    model = tmp_path_factory.mktemp(layout.shape)
    changes = CHANGES.get(layout.shape, {})  # the updates are in float32, and must not be rounded
    trainers.add_tokenizer(models.tiny(layout.shape, model, stored=torch.bfloat16, **changes))
    flags = [
        f"--data-parallel-size={layout.data}",
        f"--pipeline-parallel-size={layout.stages}",
        f"--tensor-parallel-size={layout.tensor}",
        *["--enable-expert-parallel"] * bool(layout.experts),
        *["--api-server-count=1"] * (layout.route != "spawned"),
        *("--max-num-seqs=8", "--max-num-batched-tokens=48"),
        "--worker-extension-cls=support.ranks.Ranks",
        *layout.flags,
    ]
    with ExitStack() as stack:
        reports = str(tmp_path_factory.mktemp("status"))  # other tests' processes may still live
        stack.enter_context(patch.dict(os.environ, PATCHKIT_STATUS_DIR=reports))
        if layout.on_ray:
            stack.enter_context(ray_head.cluster(workers=len(layout.places)))
        start = (str(model), layout.route, layout.backend, len(layout.places), *flags)
        served = Served(layout, stack.enter_context(trainers.live(*start)), tmp_path_factory)
        with served.http:
            yield served


def test_log_probabilities_follow_transformers(served):
    prompts = models.random_prompts(3, 20, 60, seed=1)
    for engine in range(served.layout.data):  # while the others have nothing to do
        logprob_checks.assert_follows(
            [served.ask(prompt, engine) for prompt in prompts], served.logits
        )
    served.assert_follows(1, 2, 15, 70, 130, 200)
    served.assert_follows(1, 2, 15, 70, 130, 200)  # from the prefix cache


def test_status_shows_every_process(served):
    layout, workers = served.layout, served.workers()
    assert sorted(workers) == layout.places
    if layout.experts:
        held = [
            workers[place]["experts"] for place in layout.places if place[1] == layout.stages - 1
        ]
        assert tuple(held) == layout.experts
    command = [Path(sys.executable).with_name("patchkit"), "status", "--json"]
    status = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(status.stdout)
    assert (status.returncode, report["disagreements"]) == (0, []), status.stdout
    roles = {process["pid"]: process["role"] for process in report["processes"]}
    for (engine, stage, rank), worker in workers.items():
        prefix = f"engine {engine} " * (layout.data > 1)
        assert roles[worker["pid"]] == f"{prefix}worker {stage * layout.tensor + rank}"
    if layout.data > 1 and layout.stages * layout.tensor > 1:  # or an engine is its own worker
        assert {f"EngineCore_DP{n}" for n in range(layout.data)} <= set(roles.values())


def test_all_ranks_choose_the_same_kernels(served):
    served.call("choose_with_a_skewed_clock")
    chosen = {}
    for worker in served.workers().values():
        for spec, backend in worker["kernels"].items():
            chosen.setdefault(spec, []).append(backend)
    assert {spec: found for spec, found in chosen.items() if len(set(found)) > 1} == {}
    (skewed,) = [spec for spec in chosen if "grouped_linear" in spec and "rows=256" in spec]
    assert len(chosen[skewed]) == len(served.layout.places)


@UPDATES
def test_an_update_reaches_every_rank(served):
    served.assert_update_arrives()


@UPDATES
def test_what_one_rank_refuses_changes_none(served):
    weights, _ = served.new_checkpoint()
    last = max(name for name in weights if "down_proj" in name and "shared" not in name)
    assert re.search("down_proj|w2_weight", served.send(weights | {last: weights[last][:-2]}))
    assert "model.extra" in served.send(weights | {"model.extra": weights[last]})
    served.call("fail_once", "check", json.dumps(served.layout.places[-1]))
    assert "out of luck" in served.send(weights)
    served.assert_follows()


@UPDATES
def test_where_one_rank_fails_no_engine_serves_until_a_repeat(served):
    served.call("fail_once", "finish", json.dumps(served.layout.places[-1]))
    assert "out of luck; the model is half updated" in served.send(served.new_checkpoint()[0])
    for engine in range(served.layout.data):
        with pytest.raises(trainers.Refused):
            served.ask([5, 6, 7], engine)
    assert trainers.health(served.live.target) == 503
    served.assert_update_arrives()


@UPDATES
def test_running_requests_go_from_the_old_weights_to_the_new(served):
    old, (weights, served.logits) = served.logits, served.new_checkpoint()
    answers, sent = [], []

    def keep_asking(engine, prompt):
        while not sent:
            answers.append(served.ask(prompt, engine, steps=len(prompt)))

    with ThreadPoolExecutor() as pool:
        prompts = models.random_prompts(23, 37, 53)  # so that they do not all end in one step
        jobs = [pool.submit(keep_asking, n % served.layout.data, p) for n, p in enumerate(prompts)]
        try:
            time.sleep(0.2)
            with served.live.sender(served.live.target) as sender:
                sender.send(weights)
        finally:
            sent.append(True)
        [job.result() for job in jobs]
    mixed = 0
    for answer in answers:
        is_old, is_new = (
            (
                logprob_checks.errors([answer], logits).view(len(answer.tokens), -1).amax(dim=1)
                < 1e-3
            ).tolist()
            for logits in (old, served.logits)
        )
        switch = is_old.count(True)
        assert all(is_old[:switch]) and all(is_new[switch:])
        mixed += 0 < switch < len(answer.tokens)
    assert mixed
