"""Both transports carry any tensors unchanged, and fail in time. The two ends run in threads."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from vllm_fl.settings import TRANSFER_TIMEOUT
from vllm_fl.weight_transfer import WeightTransferError
from vllm_fl.weight_transfer.errors import time_limit
from vllm_fl.weight_transfer.protocol import (
    CollectiveInitInfo,
    IPCUpdateInfo,
    Spec,
    as_bytes,
    columns,
)
from vllm_fl.weight_transfer.transport import broadcasts, control, ipc
from vllm_fl.weight_transfer.transport.collective import TrainerGroup, WorkerGroup
from vllm_fl.weight_transfer.transport.memory import Buffers, SharedMemory, attach

pytestmark = pytest.mark.vllm

WEIGHTS = [
    ("odd", torch.arange(7, dtype=torch.uint8)),
    ("double", torch.randn(5, 3, dtype=torch.float64)),
    ("scalar", torch.tensor(2.5)),
    ("empty", torch.empty(0, 4)),
    ("transposed", torch.randn(9, 4).bfloat16().T),
    ("strided", torch.arange(8.0)[::8]),
    ("large", torch.randn(300, 300)),
    ("parameter", torch.nn.Parameter(torch.randn(40_000))),
    ("flags", torch.tensor([True, False, True])),
]
SPECS = [Spec.of(*weight) for weight in WEIGHTS]


def assert_arrived(received, sent=WEIGHTS):
    assert [name for name, _ in received] == [name for name, _ in sent]
    for (_, found), (_, wanted) in zip(received, sent, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def join(listener, world_size=2, rank=1, timeout=30):
    address, port = listener.getsockname()
    info = CollectiveInitInfo(
        master_address=address,
        master_port=port,
        rank_offset=rank,
        world_size=world_size,
        timeout=timeout,
    )
    return lambda: WorkerGroup(broadcasts.Gloo, info, index=0, workers=1)


@contextmanager
def connected(timeout=30):
    listener = control.listen("127.0.0.1", 0)
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(join(listener, timeout=timeout))
        trainer, worker = TrainerGroup(listener, 2, timeout), joining.result()

        def receive(specs=SPECS, load=None):
            received = []
            return pool.submit(lambda: worker.receive(specs, load or received.extend) or received)

        try:
            yield trainer, receive
        finally:
            trainer.destroy()
    worker.close()


@pytest.mark.parametrize("buffer_size", [0, 16, 200, 1 << 20])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_broadcast_arrives_unchanged(buffer_size, kind):
    with connected() as (trainer, receive):
        received = receive()
        trainer.send(kind(WEIGHTS), buffer_size)
        assert_arrived(received.result())


@pytest.mark.parametrize("buffer_size", [0, 1 << 24])
def test_an_iterator_may_reuse_its_tensor(buffer_size):
    sent = [(str(n), torch.full((1 << 20,), float(n))) for n in range(12)]
    scratch = torch.empty(1 << 20)
    with connected() as (trainer, receive):
        received = receive([Spec.of(*weight) for weight in sent])
        trainer.send(((name, scratch.copy_(tensor)) for name, tensor in sent), buffer_size)
        assert_arrived(received.result(), sent)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (("large", torch.randn(300, 301)), r"as float32 \[300, 300\], but is float32 \[300, 301\]"),
        (("large", torch.randn(300, 300).half()), "but is float16"),
        (("flags", torch.randn(300, 300)), "large was announced next, but flags came"),
    ],
)
def test_a_tensor_that_was_not_announced_stops_both_ends_in_step(weight, message):
    with connected() as (trainer, receive):
        received = receive()
        with pytest.raises(WeightTransferError, match=message):
            trainer.send([*WEIGHTS[:6], weight], 200)
        with pytest.raises(WeightTransferError, match=message):
            received.result()
        received = receive()
        trainer.send(WEIGHTS)
        assert_arrived(received.result())


def test_a_trainer_that_stalls_inside_a_broadcast_is_given_up_on():
    with connected(timeout=2) as (trainer, receive):
        received = receive(SPECS[:2])
        trainer.broadcast(WEIGHTS[0][1])
        trainer._tell(count=1)
        with pytest.raises(WeightTransferError, match="did not finish a transfer within 2 s"):
            received.result()


def test_a_trainer_does_not_wait_for_ever_for_the_engine():
    with connected(timeout=2) as (trainer, _), pytest.raises(WeightTransferError, match="in 2 s"):
        trainer.send(WEIGHTS)


def test_a_trainer_learns_why_a_worker_left():
    sent = [(str(n), torch.empty(1 << 22)) for n in range(8)]
    with connected() as (trainer, receive):
        received = receive([Spec.of(*weight) for weight in sent], load=lambda _: 1 / 0)
        with pytest.raises(WeightTransferError, match="rank 1 gave up: ZeroDivisionError"):
            trainer.send(sent)
        assert isinstance(received.exception(), ZeroDivisionError)


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        ([(4, 1)], "world_size is 3 for the trainer, but 4 for the engine"),
        ([(3, 1), (3, 1)], "two workers have rank 1"),
        ([(3, 3)], "world_size is 3, but rank_offset 3"),
    ],
)
def test_both_ends_name_a_group_that_cannot_form(workers, message):
    listener = control.listen("127.0.0.1", 0)
    with ThreadPoolExecutor() as pool:
        joining = [pool.submit(join(listener, *worker)) for worker in workers]
        with pytest.raises(WeightTransferError, match=message):
            TrainerGroup(listener, 3, 30)
        assert all(message in str(worker.exception()) for worker in joining)


def share(buffer_size, edit=lambda update: update):
    reader, received = ipc.Reader([SharedMemory()]), []

    def deliver(update):
        reader.receive(IPCUpdateInfo(**edit(json.loads(json.dumps(update)))), received.extend)

    ipc.send(iter(WEIGHTS), deliver, buffer_size)
    assert not reader.inside_stream
    return received


@pytest.mark.parametrize("buffer_size", [0, 1001, 4096, 360_000, 1 << 30])
def test_shared_memory_arrives_unchanged(buffer_size):
    assert_arrived(share(buffer_size))


def test_the_packing_of_earlier_releases_is_read():
    data, received = torch.cat([as_bytes(tensor) for _, tensor in WEIGHTS]), []
    with SharedMemory().buffer(len(data)) as (buffer, handle):
        buffer.copy_(data)
        sizes = [spec.nbytes for spec in SPECS]
        info = IPCUpdateInfo(**columns(SPECS), ipc_handles=handle, tensor_sizes=sizes, packed=True)
        ipc.Reader([SharedMemory()]).receive(info, received.extend)
        buffer.zero_()
    assert_arrived(received)


@pytest.mark.parametrize(
    ("buffer_size", "change", "message"),
    [
        (4096, {"last": True}, "the last chunk ends inside large"),
        (4096, {"chunk_capacity": None}, "must start with its chunk_capacity"),
        (4096, {"chunk_capacity": 8192}, "large lies beyond the shared buffer"),
        (0, {"dtype_names": ["int8"] * len(WEIGHTS)}, "odd was announced as int8"),
    ],
)
def test_fields_that_disagree_with_the_memory_are_refused(buffer_size, change, message):
    with pytest.raises(WeightTransferError, match=message):
        share(buffer_size, lambda update: update | change)


def test_a_handle_opens_nothing_but_a_live_senders_buffer(tmp_path):
    memory = SharedMemory()
    with (tmp_path / "other").open("w+b") as other, memory.buffer(16) as (_, handle):
        os.ftruncate(other.fileno(), 16)
        forged = {memory.place(): memory.pick(handle) | {"file": other.fileno()}}
        with pytest.raises(WeightTransferError, match="not the buffer that the handle names"):
            attach(forged, [memory])
    with pytest.raises(WeightTransferError, match="the trainer has gone"):
        attach(handle, [memory])


def test_a_buffer_is_reused_only_when_no_view_of_it_is_left():
    buffers = Buffers(torch.device("cpu"))
    view = buffers.take(1 << 20)[:4].view(torch.float32)
    address = view.data_ptr()
    other = buffers.take(1 << 20)
    assert other.data_ptr() != address
    del view
    assert buffers.take(1 << 19).data_ptr() == address


@pytest.mark.parametrize("value", ["soon", "0", "-1", "inf", "nan"])
def test_the_time_limit_is_settable_and_checked(monkeypatch, value):
    monkeypatch.setenv(TRANSFER_TIMEOUT, "2.5")
    assert (time_limit(), time_limit(7)) == (2.5, 7)
    monkeypatch.setenv(TRANSFER_TIMEOUT, value)
    with pytest.raises(WeightTransferError, match=f"{TRANSFER_TIMEOUT} must be a positive"):
        time_limit()
