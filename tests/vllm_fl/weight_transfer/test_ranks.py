"""A trainer of two ranks speaks with one voice, and fails as one."""

import pytest
import torch
import torch.distributed as dist

from support.trainers import FORK
from vllm_fl.weight_transfer.trainer import calls as trainer_calls
from vllm_fl.weight_transfer.transport import ipc
from vllm_fl.weight_transfer.transport.memory import SharedMemory

pytestmark = pytest.mark.vllm


def rank_main(rank, folder, results):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    reader, received = ipc.Reader([SharedMemory()]), []
    weights = [("w", torch.arange(100.0))]
    packing = {"packed": True, "packed_buffer_size_bytes": 64}
    read = {"send_mode": lambda info: reader.receive(info, received.extend)}
    trainer_calls.share_weights(weights, packing | read)
    try:
        trainer_calls.share_weights(weights, packing | {"send_mode": lambda info: 1 / 0})
    except Exception as error:
        results.put((rank, [tensor.tolist() for _, tensor in received], str(error)))


def test_only_the_first_rank_calls_the_engine(tmp_path):
    results = FORK.Queue()
    ranks = [FORK.Process(target=rank_main, args=(n, tmp_path, results)) for n in range(2)]
    for process in ranks:
        process.start()
    found = sorted(results.get(timeout=60) for _ in ranks)
    for process in ranks:
        process.join()
    assert found == [
        (0, [list(range(100))], "division by zero"),
        (1, [], "ZeroDivisionError: division by zero"),
    ]
