"""A peer that speaks another protocol is named as such, with the remedy."""

import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import torch

from vllm_fl.weight_transfer import CollectiveSender, WeightTransferError
from vllm_fl.weight_transfer.protocol import CollectiveInitInfo, IPCUpdateInfo
from vllm_fl.weight_transfer.transport import broadcasts, control
from vllm_fl.weight_transfer.transport.collective import TrainerGroup, WorkerGroup

pytestmark = pytest.mark.vllm

LONG = 60
FOREIGN = "does not speak vllm-fl's weight transfer"
FOR_TRAINER, FOR_ENGINE = "install vllm-fl where the trainer runs", "run the engine on vllm-fl"


@contextmanager
def refused_soon(message):
    start = time.monotonic()
    with pytest.raises(WeightTransferError, match=message):
        yield
    assert time.monotonic() - start < LONG / 4


def join(port, timeout=LONG):
    info = CollectiveInitInfo(
        master_address="127.0.0.1", master_port=port, rank_offset=1, world_size=2, timeout=timeout
    )
    return WorkerGroup(broadcasts.Gloo, info, index=0, workers=1)


def saying(words):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.wfile.write(self.request.recv(999) if words == "echo" else words)
                self.rfile.read()

    return Handler


@pytest.mark.parametrize(
    ("use_libuv", "conduct", "timeout"), [(False, "TCPStore", LONG), (True, "said nothing", 1)]
)
def test_a_worker_names_a_stock_trainer(use_libuv, conduct, timeout):
    """vLLM's trainer uses the store without libuv."""
    listener = control.listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=use_libuv
    )
    with refused_soon(f"{FOREIGN} .*{conduct}.*{FOR_TRAINER}"):
        join(store.port, timeout)


@pytest.mark.parametrize(
    ("handler", "conduct", "timeout"),
    [
        (BaseHTTPRequestHandler, "it said b'(HTTP|<!DOCTYPE)", LONG),
        (saying(b"SSH-2.0-toy\r\n"), "it said b'SSH", LONG),
        (saying(b"\0\0\1\0binary"), "it said", LONG),
        (saying(b"\0"), "it said", LONG),
        (saying("echo"), "it said", LONG),
        (saying(b""), "it said nothing within 1 s", 1),
    ],
    ids=["http", "banner", "binary", "one-byte", "echo", "silence"],
)
def test_a_worker_names_any_other_server(handler, conduct, timeout):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with refused_soon(rf"{FOREIGN} \({conduct}.*check master_address.*{FOR_TRAINER}"):
            join(server.server_address[1], timeout)


def test_a_trainer_that_has_left_is_no_stranger():
    listener = control.listen("127.0.0.1", 0)
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(join, listener.getsockname()[1])
        with listener.accept()[0]:
            listener.close()
        assert str(joining.exception()) == "the trainer has gone before it answered"


def test_a_sender_names_a_stock_worker():
    release = threading.Event()

    def call_as_vllm_does(info):
        with suppress(RuntimeError):
            limit = timedelta(seconds=1)
            torch.distributed.TCPStore("127.0.0.1", info["master_port"], 2, timeout=limit)
        release.wait(LONG)  # a real one keeps trying for five minutes

    engine = SimpleNamespace(init_weight_transfer_engine=call_as_vllm_does)
    with refused_soon(f"{FOREIGN} .*TCPStore.*{FOR_ENGINE}"):
        CollectiveSender(engine, timeout=LONG)
    release.set()


@pytest.mark.parametrize("words", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\2{}", b"\0\0\0\2{]", b""])
def test_a_trainer_names_any_other_caller(words):
    listener = control.listen("127.0.0.1", 0)
    with socket.create_connection(listener.getsockname()) as caller:
        caller.sendall(words)
        with refused_soon(f"{FOREIGN}.*{FOR_ENGINE}"):
            TrainerGroup(listener, 2, LONG if words else 1)


def test_a_look_at_the_port_does_not_keep_a_group_from_forming():
    listener = control.listen("127.0.0.1", 0)
    socket.create_connection(listener.getsockname()).close()
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(join, listener.getsockname()[1])
        TrainerGroup(listener, 2, LONG).destroy()
        joining.result().close()


@pytest.mark.releases(">=0.17")
def test_a_sender_names_a_stock_engine_that_refuses_its_fields():
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    stock = object.__new__(NCCLWeightTransferEngine)
    llm = SimpleNamespace(
        llm_engine=None,
        init_weight_transfer_engine=lambda request: stock.parse_init_info(request["init_info"]),
    )
    with refused_soon(f"{FOREIGN}: {FOR_ENGINE}"):
        CollectiveSender(llm, timeout=LONG)


@pytest.mark.parametrize("packed", [False, True])
def test_cuda_ipc_handles_are_named(packed):
    handle = {"GPU-0f1e2d3c": ["rebuild_cuda_tensor", []]}
    columns = dict(names=["w"], dtype_names=["float32"], shapes=[[1]])
    with pytest.raises(WeightTransferError, match=f"CUDA IPC.*{FOREIGN}: {FOR_TRAINER}"):
        IPCUpdateInfo(**columns, ipc_handles=handle if packed else [handle])
