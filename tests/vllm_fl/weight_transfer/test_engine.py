"""A trainer in another process updates a live engine, which then computes what transformers does.

The tests of one engine run in a row, each on the weights that the last one left.
"""

import base64
import itertools
import json
import os
import pickle
import re
import time
from pathlib import Path

import httpx
import pytest
import torch

from support import engines, logprob_checks, models, processes, published, server, trainers
from support.releases import NEWEST
from support.trainers import PROMPTS, STEPS, Refused
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.weight_transfer import WeightTransferError
from vllm_fl.weight_transfer.protocol import Spec, columns
from vllm_fl.weight_transfer.trainer.clients import client_for

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.17")]

ROOT = Path(__file__).parents[3]
SEEDS = itertools.count(1)
SHORT = 2
"""The time limit, in seconds, where a test waits for it to pass."""

ON_20, ON_NEWEST = (
    pytest.mark.nightly(also_in_ci=["0.20.2"]),
    pytest.mark.nightly(also_in_ci=[NEWEST]),
)
# Qwen2 has biases, and a loader that passes over unknown names. Gemma ties its embeddings.
ENGINES = {
    ("llm", "nccl", 2, "qwen2"): [],
    ("llm", "ipc", 1, "gemma3"): [ON_20],
    ("spawned", "nccl", 1, "llama"): [ON_20],
    ("http", "ipc", 2, "llama"): [pytest.mark.nightly],
    ("llm", "gloo", 1, "llama"): [ON_NEWEST, pytest.mark.releases(">=0.22")],
    ("llm", "nccl", 1, "gemma3"): [pytest.mark.nightly],
    ("llm", "ipc", 2, "qwen2"): [pytest.mark.nightly],
    ("http", "nccl", 2, "gemma3"): [pytest.mark.nightly],
    ("http", "ipc", 1, "llama"): [pytest.mark.nightly],
}


def pytest_generate_tests(metafunc):
    """Each test runs on every engine whose route and backend its ``only`` allows."""
    wanted = getattr(metafunc.function, "only", [])
    cases = [
        pytest.param(key, marks=marks, id="{}-{}-tp{}-{}".format(*key))
        for key, marks in ENGINES.items()
        if all(set(words.split("|")) & set(key) for words in wanted)
    ]
    metafunc.parametrize("live", cases, indirect=True, scope="module")


def only(*words):
    def mark(test):
        test.only = words
        return test

    return mark


@pytest.fixture(scope="module")
def live(request, tmp_path_factory):
    route, backend, workers, shape = request.param
    model = models.tiny(shape, tmp_path_factory.mktemp(shape))
    if route != "llm":
        trainers.add_tokenizer(model)
    with trainers.live(model, route, backend, workers) as live:
        yield live


def new_weights(live):
    reference = trainers.trained(live.model, next(SEEDS))
    return reference.model.state_dict(), reference.greedy(PROMPTS, STEPS)


def specs_of(weights):
    return [Spec.of(*weight) for weight in weights.items()]


def assert_update_arrives(live, **options):
    weights, expected = new_weights(live)
    outcome = trainers.run(lambda engine: live.sender(engine, **options).send(weights), live.target)
    assert outcome.error is None
    assert live.tokens() == expected


def assert_serves_nothing(live, cause):
    with pytest.raises(Refused) as refusal:
        live.tokens()
    # Older servers replace the reason with a general one.
    assert re.search(f"half updated.*{cause}|^500 .*Internal server error", str(refusal.value))


def call_workers(engine, method, *args):
    if not isinstance(engine, str):
        return engine.collective_rpc(method, None, args)
    body = {"method": method, "args": args}
    response = httpx.post(f"{engine}/collective_rpc", json=body, trust_env=False, timeout=60)
    if response.is_error:
        raise RuntimeError(response.text)
    return response.json()["results"]


REMEDY = "only through vLLM's own update_weights"


def test_an_extension_may_not_leave_a_reload_open(live):
    """It runs first, since vLLM's reload leaves traces that the first update must get past."""
    before = live.tokens()
    with pytest.raises(Exception, match=f"open_reload left the model inside a reload.*{REMEDY}"):
        call_workers(live.target, "open_reload")
    assert live.tokens() == before
    assert call_workers(live.target, "echo", "word") == ["word"] * live.workers

    with pytest.raises(Exception, match="open_reload left"):
        call_workers(live.target, "open_reload", NORM)
    assert_serves_nothing(live, f"{NORM} must be sent again")
    assert_update_arrives(live)


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
def test_tokens_equal_transformers_on_the_new_weights(live, packed):
    weights, expected = new_weights(live)
    assert live.tokens() == live.tokens() != expected  # the second answer comes from the cache
    if not isinstance(live.target, str):
        assert engines.cached_tokens(live.target, trainers.PROMPTS[-1]) > 0

    def train(engine):
        with live.sender(engine, packed=packed) as sender:
            sender.send({name: tensor.flip(0) for name, tensor in weights.items()})
            sender.send(weights)

    assert trainers.run(train, live.target).error is None
    assert live.tokens() == expected
    assert not trainers.shared_buffers()


@only("nccl")
@pytest.mark.releases("<0.27")
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
def test_a_trainer_written_for_nccl_runs_unchanged(live, packed):
    weights, expected = new_weights(live)
    init = dict(
        master_address="127.0.0.1", master_port=server.free_port(), world_size=live.workers + 1
    )
    packing = dict(packed=packed, packed_buffer_size_bytes=30_000, packed_num_buffers=2)

    def train(engine):
        from vllm.distributed.weight_transfer import nccl_engine as nccl

        client = client_for(engine, None)
        with trainers.meanwhile(client.init_weight_transfer_engine, init | {"rank_offset": 1}):
            group = nccl.NCCLWeightTransferEngine.trainer_init(init)
        client.start_weight_update()
        with trainers.meanwhile(client.update_weights, columns(specs_of(weights)) | packing):
            if packed:
                args = nccl.NCCLTrainerSendWeightsArgs(group=group, **packing)
                nccl.NCCLWeightTransferEngine.trainer_send_weights(iter(weights.items()), args)
            else:
                for tensor in weights.values():
                    group.broadcast(tensor, src=0, stream=None)
        client.finish_weight_update()

    assert trainers.run(train, live.target).error is None
    assert live.tokens() == expected


@only("http", "ipc")
@pytest.mark.releases("<0.21")
def test_a_trainer_written_for_cuda_ipc_runs_unchanged(live):
    weights, expected = new_weights(live)

    def train(url):
        from vllm.distributed.weight_transfer import ipc_engine as ipc

        args = ipc.IPCTrainerSendWeightsArgs(mode="http", url=url)
        ipc.IPCWeightTransferEngine.trainer_send_weights(iter(weights.items()), args)

    assert trainers.run(train, live.target).error is None
    assert live.tokens() == expected


@only("llm|spawned")
@pytest.mark.releases(">=0.28")
def test_vllms_trainer_factory_reaches_the_engine(live):
    reference = trainers.trained(live.model, next(SEEDS))

    def train(engine):
        from vllm.distributed import weight_transfer as transfer
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        info = NCCLTrainerInitInfo("127.0.0.1", server.free_port(), live.workers + 1, rank=0)
        connect = transfer.HTTPVLLMWeightSyncClient if isinstance(engine, str) else None
        trainer = transfer.WeightTransferTrainerFactory.trainer_init(
            IPCTrainerInitInfo(packed=True, rank=0) if live.backend == "ipc" else info,
            client=connect(engine) if connect else client_for(engine, None),
            source=transfer.ModuleSource(reference.model),
        )
        trainer.send_weights()
        trainer.shutdown()

    assert trainers.run(train, live.target).error is None
    assert live.tokens() == reference.greedy(PROMPTS, STEPS)


@only("llm")
def test_a_running_request_goes_on_with_the_new_weights(live):
    reference = trainers.trained(live.model, next(SEEDS))
    core, prompt = live.target.llm_engine, PROMPTS[1]
    tokens = []

    def train(engine):
        sender = live.sender(engine)
        engine.enqueue_request()
        sender.send(reference.model.state_dict())

    class Busy:
        def __getattr__(self, name):
            return getattr(live.target, name)

        def enqueue_request(self):
            logprob_checks.leave_running(core, prompt, 100)

    assert trainers.run(train, Busy()).error is None
    while core.has_unfinished_requests():
        for output in core.step():
            tokens = list(output.outputs[0].token_ids)
    assert len(tokens) == 100
    assert reference.greedy([prompt + tokens[:-STEPS]], STEPS) == [tokens[-STEPS:]]


NORM, LAYER = "model.norm.weight", "model.layers.1"
BAD_WEIGHTS = [
    ({"model.layers.1.mlp.typo.weight": torch.ones(3)}, "does not take .*typo.weight"),
    ({"model.layers.7.mlp.down_proj.weight": torch.ones(64, 128)}, "does not take .*layers.7"),
    ({f"{LAYER}.mlp.down_proj.bias": torch.ones(64)}, "down_proj.bias"),
    ({NORM: torch.ones(65)}, rf"does not take {NORM} as float32 \[65\]"),
    ({NORM: torch.ones(64, dtype=torch.int32)}, f"{NORM} as int32 .*dtype is torch.float32"),
    ({f"{LAYER}.mlp.down_proj.weight": torch.ones(128, 64)}, "does not take .*down_proj"),
    ({f"{LAYER}.mlp.up_proj.weight": torch.ones(120, 64)}, "does not take .*up_proj"),
    ({f"{LAYER}.mlp.up_proj.weight": torch.ones(136, 64)}, "up_proj.weight is too large"),
    ({f"{LAYER}.self_attn.k_proj.weight": None}, "does not fill .*qkv_proj"),
]


def test_bad_weights_are_refused_before_any_changes(live):
    before, (weights, _) = live.tokens(), new_weights(live)

    def train(engine):
        sender, errors = live.sender(engine), []
        for change, _ in BAD_WEIGHTS:
            with pytest.raises(WeightTransferError) as error:
                sender.send({n: t for n, t in (weights | change).items() if t is not None})
            errors.append(str(error.value))
        return errors

    outcome = trainers.run(train, live.target)
    assert outcome.error is None
    for error, (_, expected) in zip(outcome.value, BAD_WEIGHTS, strict=True):
        assert re.search(expected, error)
    assert live.tokens() == before
    assert_update_arrives(live)


@only("ipc")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype_names": ["float33"]}, "'float33', which torch lacks"),
        ({"shapes": []}, "1 names, but 0 shapes"),
        ({"colour": "red"}, "colour"),
        ({"ipc_handles": [{"far/cpu": {}}]}, "is for far/cpu"),
    ],
    ids=["dtype", "lengths", "field", "host"],
)
def test_a_malformed_request_changes_nothing(live, change, message):
    before = live.tokens()
    info = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[64]], "ipc_handles": [{}]}
    live.client.start_weight_update()
    with pytest.raises(WeightTransferError, match=f"{message}.*no weight has changed"):
        live.client.update_weights(info | change)
    assert live.tokens() == before


@only("ipc")
def test_nothing_is_unpickled_without_vllms_opt_in(live, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    live.client.start_weight_update()
    with pytest.raises(WeightTransferError, match="VLLM_ALLOW_INSECURE_SERIALIZATION"):
        text = base64.b64encode(pickle.dumps(Payload())).decode()
        live.client.update_weights({"ipc_handles_pickled": text})
    assert not (tmp_path / "unpickled").exists()


def break_off(live, action, **options):
    weights, _ = new_weights(live)

    def train(engine):
        sender = live.sender(engine, timeout=SHORT)
        sender.stream(specs_of(weights), trainers.halfway(weights, action))

    return trainers.run(train, live.target, **options)


def test_a_dead_trainer_leaves_nothing_served_until_a_repeat(live):
    assert break_off(live, trainers.die).error == "killed"
    cause = f"did not continue within {SHORT} s" if live.backend == "ipc" else "trainer has gone"
    assert_serves_nothing(live, cause)
    assert_update_arrives(live)
    assert not trainers.shared_buffers()


def health_during_an_update(live):
    """Asked halfway. A collective worker then waits for the trainer, and so does the core."""
    (weights, expected), seen = new_weights(live), []

    def train(url):
        ask = trainers.halfway(weights, lambda: seen.append(trainers.health(url)))
        live.sender(url).stream(specs_of(weights), ask)
        return seen[0]

    outcome = trainers.run(train, live.target)
    assert outcome.error is None
    assert trainers.health(live.target) == 200
    assert live.tokens() == expected
    return outcome.value


@only("http|spawned")
def test_health_stays_green_and_prompt_during_an_update(live):
    assert health_during_an_update(live) == 200


@only("http|spawned")
def test_health_fails_while_a_trainer_stalls_and_no_request_comes(live):
    weights, _ = new_weights(live)

    def train(url):
        seen = []

        def stall():
            time.sleep(SHORT + 1)
            seen.append(trainers.health(url))
            raise TimeoutError

        with pytest.raises(TimeoutError):
            live.sender(url, timeout=SHORT).stream(
                specs_of(weights), trainers.halfway(weights, stall)
            )
        return seen

    assert trainers.run(train, live.target).value == [503]
    assert health_during_an_update(live) == 503


@only("http|spawned")
def test_health_fails_throughout_a_repeat_though_nobody_asked_before(live):
    assert break_off(live, trainers.die).error == "killed"
    assert health_during_an_update(live) == 503


@only("http|spawned")
def test_a_refused_update_leaves_health_green(live):
    outcome = trainers.run(lambda e: live.sender(e).send({"typo": torch.ones(3)}), live.target)
    assert "does not take typo" in outcome.error
    assert trainers.health(live.target) == 200


@only("llm")
@pytest.mark.releases(">=0.35")
def test_a_reload_in_place_cannot_be_taken_back(live):
    with pytest.raises(Exception, match="open_reload_in_place left"):
        call_workers(live.target, "open_reload_in_place")
    assert_serves_nothing(live, "must be sent again")
    assert_update_arrives(live)


@only("llm")
def test_a_reload_from_disk_repairs_and_a_wrong_path_costs_nothing(live, tmp_path):
    def reload(path):
        live.target.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})

    assert_update_arrives(live)  # so that a weight which the reload drops shows
    before = live.tokens()
    with pytest.raises(Exception, match=r"Cannot find any model weights.*no weight has changed"):
        reload(tmp_path)
    assert live.tokens() == before

    with pytest.raises(Exception, match="open_reload left"):
        call_workers(live.target, "open_reload", NORM)
    assert_serves_nothing(live, "must be sent again")
    reload(live.model)
    live.target.reset_prefix_cache()
    assert live.tokens() == models.Reference(live.model).greedy(PROMPTS, STEPS)
    assert_update_arrives(live)


@only("nccl")
def test_an_extension_may_not_receive_past_the_coordinator(live):
    before, (weights, _) = live.tokens(), new_weights(live)

    def train(engine):
        group, refusal = live.sender(engine)._group, f"receive_weights was called.*{REMEDY}"
        with (
            pytest.raises(RuntimeError, match=refusal),
            trainers.meanwhile(call_workers, engine, "receive", columns(specs_of(weights))),
            pytest.raises(WeightTransferError, match=refusal),
        ):
            group.send(weights.items())

    assert trainers.run(train, live.target).error is None
    assert live.tokens() == before
    assert_update_arrives(live)


@only("spawned")
def test_trls_clients_update_the_server(live, tmp_path):
    trl = "1.20.0" if compat.updates_are_framed() else "1.14.0"  # which still takes vLLM 0.20
    references = [trainers.trained(live.model, next(SEEDS)) for _ in range(2)]
    for number, reference in enumerate(references):
        reference.model.save_pretrained(tmp_path / str(number))
    packages = [published.wheel("trl", trl), published.wheel("accelerate", "1.16.0")]
    path = os.pathsep.join([*map(str, packages), os.environ["PYTHONPATH"]])
    arguments = [live.target, str(tmp_path), json.dumps(PROMPTS), str(STEPS)]
    served = processes.result(
        processes.python("-m", "support.trl_run", *arguments, PYTHONPATH=path)
    )
    assert served["VLLMClient"] == references[0].greedy(PROMPTS, STEPS)
    if compat.updates_are_framed():
        assert served["WeightTransferClient"] == references[1].greedy(PROMPTS, STEPS)
    assert_update_arrives(live)


@only("llm", "nccl|gloo")
def test_a_stalled_trainer_is_given_up_on(live):
    (error,) = break_off(live, trainers.freeze, until_engine_fails=True).engine_errors
    assert re.search(f"did not send model.layers.* within {SHORT} s.*half updated", error)
    assert_serves_nothing(live, "did not send")
    assert_update_arrives(live)


@only("llm")
@pytest.mark.releases("<0.34")
def test_updating_a_part_does_not_excuse_the_rest(live):
    assert "ZeroDivisionError" in break_off(live, lambda: 1 / 0).error
    part = {NORM: torch.ones(64)}
    assert trainers.run(lambda engine: live.sender(engine).send(part), live.target).error is None
    assert_serves_nothing(live, "must be sent again")
    assert_update_arrives(live)


@only("llm", "nccl|gloo")
@pytest.mark.parametrize("excess", [-1, 1])
def test_a_wrong_world_size_is_named(live, excess):
    size = live.workers + 1 + excess
    outcome = trainers.run(lambda e: live.sender(e, world_size=size, timeout=SHORT), live.target)
    assert "world_size" in outcome.error
    assert all("world_size" in error for error in outcome.engine_errors)
    assert_update_arrives(live)


@only("spawned")
def test_the_example_in_the_docs(live):
    example = ROOT / "examples" / "weight_transfer.py"
    assert example.read_text() in (ROOT / "docs" / "weight-transfer.md").read_text()
    process = processes.python(str(example), live.model, live.target)
    assert process.returncode == 0, process.stderr[-4000:]
    assert "the server agrees with the trainer" in process.stdout
