"""What vLLM's factories hand out, and the fields that our engines take."""

import dataclasses
import importlib
import json

import pytest

import vllm_fl
from support import processes
from support.releases import NEWEST
from vllm_fl.weight_transfer import protocol

pytestmark = pytest.mark.vllm


def transfer(module):
    vllm_fl.apply_global_patches()
    return importlib.import_module(f"vllm.distributed.weight_transfer.{module}")


def loaded(factory, *names):
    return [getattr(transfer("factory"), factory)._registry[name]().__name__ for name in names]


def plan(release, platform):
    arguments = ["-m", "patchkit", "list", "--json", "--host-version", release]
    process = processes.python(*arguments, VLLM_FL_PLATFORM=platform)
    patches = json.loads(process.stdout)["patches"]
    return {patch["id"]: patch for patch in patches if patch["id"].startswith("weights.")}


@pytest.mark.parametrize(
    ("release", "platform", "reason"), [("0.15.1", "cpu", "0.15.1"), (NEWEST, "cuda", "cuda")]
)
def test_vllms_own_engines_stay_on_cuda_and_before_016(release, platform, reason):
    patches = plan(release, platform)
    assert {patch["status"] for patch in patches.values()} == {"skipped"}
    assert reason in patches["weights.nccl-engine"]["reason"]


@pytest.mark.releases(">=0.17")
def test_the_usual_names_load_our_engines():
    assert loaded("WeightTransferEngineFactory", "nccl", "ipc") == [
        "GlooWeightTransferEngine",
        "SharedMemoryWeightTransferEngine",
    ]


@pytest.mark.releases(">=0.28")
def test_our_own_names_are_registered_with_both_factories():
    assert loaded("WeightTransferEngineFactory", "gloo", "hccl", "npu_ipc") == [
        "GlooWeightTransferEngine",
        "HCCLWeightTransferEngine",
        "NPUIPCWeightTransferEngine",
    ]
    trainers = loaded("WeightTransferTrainerFactory", "nccl", "gloo", "hccl", "ipc", "npu_ipc")
    assert trainers == ["CollectiveTrainerEngine"] * 3 + ["IPCTrainerEngine"] * 2


@pytest.mark.releases(">=0.28")
def test_an_npu_backend_on_the_cpu_names_the_remedy():
    from vllm.config import VllmConfig, WeightTransferConfig

    create = transfer("factory").WeightTransferEngineFactory.create_engine
    with pytest.raises(RuntimeError, match=r"'hccl' needs an Ascend NPU.*'nccl' and 'ipc' choose"):
        create(WeightTransferConfig(backend="hccl"), VllmConfig(), "cpu", None)


@pytest.mark.releases(">=0.17")
@pytest.mark.parametrize(
    ("module", "theirs", "ours"),
    [
        ("nccl_engine", "NCCLWeightTransferInitInfo", protocol.CollectiveInitInfo),
        ("nccl_engine", "NCCLWeightTransferUpdateInfo", protocol.CollectiveUpdateInfo),
        ("ipc_engine", "IPCWeightTransferInitInfo", protocol.InitInfo),
        ("ipc_engine", "IPCWeightTransferUpdateInfo", protocol.IPCUpdateInfo),
    ],
)
def test_every_field_of_vllms_engines_is_taken(module, theirs, ours):
    def names(cls):
        return {field.name for field in dataclasses.fields(cls)}

    assert names(getattr(transfer(module), theirs)) <= names(ours)


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_start_up_loads_no_engine():
    script = (
        "import sys, json, vllm_fl.weight_transfer.registry;"
        "loaded = [m for m in sys.modules if m.startswith('vllm.distributed')];"
        "import vllm_fl.engine_core;"
        "loaded += [m for m in sys.modules if m.startswith('vllm_fl.weight_transfer.transport')];"
        "print('RESULT', json.dumps(loaded))"
    )
    assert processes.result(processes.python("-c", script)) == []


@pytest.mark.releases(">=0.16")
def test_register_imports_neither_torch_nor_vllm():
    script = (
        "import sys, json, vllm_fl; vllm_fl.register();"
        "state = vllm_fl._patching.engine().report()['weights.nccl-engine'].status;"
        "print('RESULT', json.dumps([state, *{'torch', 'vllm'} & set(sys.modules)]))"
    )
    assert processes.result(processes.python("-c", script)) == ["pending"]
