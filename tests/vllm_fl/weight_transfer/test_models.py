"""Weight transfer into a mixture of experts, and on the published torch-npu wheel."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cann import ledger
from support import engines, models, npu, trainers
from support.releases import NEWEST
from support.trainers import PROMPTS, STEPS
from vllm_fl.weight_transfer import WeightTransferError

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.20")]


def update(shape, folder, backend, workers, device="cpu", dtype="float32"):
    """Send one checkpoint to an engine that runs another, after an attempt that is refused."""
    old = models.tiny(shape, Path(folder, "old"), 0, torch.bfloat16)  # which the update outgrows
    new = models.tiny(shape, Path(folder, "new"), 1)
    weights = load_file(Path(new, "model.safetensors"))
    options = dict(weight_transfer_config={"backend": backend}, tensor_parallel_size=workers)
    with engines.running_tiny(old, max_model_len=256, dtype=dtype, **options) as llm:
        live = trainers.Live(old, backend, workers, llm)

        def train(engine):
            sender = live.sender(engine)
            sent = {name: tensor.to(device) for name, tensor in weights.items()}
            name = min(name for name in sent if "layers.1" in name and "up_proj" in name)
            with pytest.raises(WeightTransferError, match=r"up_proj|does not fill"):
                sender.send(sent | {name: sent[name][:-2]})
            sender.send(sent)
            return "HcclBroadcast" in {use.kernel for use in ledger.recent}

        before = live.tokens()
        outcome = trainers.run(train, llm)
        assert outcome.error is None, outcome.error
        after = live.tokens()
    assert after != before
    reference, gaps = models.Reference(new), []
    for prompt, tokens in zip(PROMPTS, after, strict=True):
        logits = reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
        gaps.append((logits.amax(dim=1) - logits[range(STEPS), tokens]).max().item())
    return max(gaps), outcome.value


@pytest.mark.parametrize(
    ("shape", "backend", "workers"),
    [
        pytest.param("deepseek", "nccl", 1, marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("qwen3-moe", "ipc", 2, marks=pytest.mark.nightly),
    ],
)
def test_experts_are_updated(tmp_path, shape, backend, workers):
    gap, _ = update(shape, tmp_path, backend, workers)
    assert gap == 0


@pytest.mark.parametrize(
    ("chip", "backend", "workers", "device", "over_hccl"),
    [
        pytest.param("A2", "nccl", 1, "npu", True, marks=pytest.mark.nightly(also_in_ci=[NEWEST])),
        pytest.param("A2", "nccl", 2, "npu", True, marks=pytest.mark.nightly),
        pytest.param(
            "310P", "nccl", 1, "npu", False, marks=pytest.mark.nightly(also_in_ci=[NEWEST])
        ),
        pytest.param(
            "310P", "ipc", 2, "cpu", False, marks=pytest.mark.nightly(also_in_ci=["0.20.2"])
        ),
        pytest.param(
            "A2", "ipc", 1, "npu", False, marks=pytest.mark.nightly(also_in_ci=["0.20.2"])
        ),
    ],
)
def test_on_the_npu(tmp_path, chip, backend, workers, device, over_hccl):
    job = ("llama", str(tmp_path), backend, workers, device, "float16")
    gap, broadcasts = npu.run(update, chip, *job, VLLM_FL_TRIAL="0").value
    assert gap < 0.03
    assert broadcasts == over_hccl


def join_beside_a_rank_table():
    """Gives the variable as it is afterwards. The stand-in notes a communicator made from it."""
    from vllm_fl.devices.ascend.weight_transports import HCCL

    torch.npu.set_device(0)
    (store := torch.distributed.HashStore()).set("name", "trainer")
    HCCL(store, 0, 1, 30)
    return os.environ["RANK_TABLE_FILE"], {use.kernel for use in ledger.recent}


@pytest.mark.nightly
def test_a_trainers_group_is_not_built_from_the_rank_table(tmp_path):
    (table := tmp_path / "ranks.json").write_text("{}")
    kept, kernels = npu.run(join_beside_a_rank_table, "A2", RANK_TABLE_FILE=str(table)).value
    assert kept == str(table)
    assert "HcclBroadcast" in kernels
