"""Weight transfer on the CPU: its speed against a bare broadcast, and its extra memory.

    python benchmarks/weight_transfer.py [--model NAME] [--rounds N] [--no-engine]

The transport runs between two processes, with a receiver that drops what it gets. Each round
runs every variant once, and the best round of each counts. The engine part then updates a live
``vllm.LLM`` and reads the worker's peak memory from Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from vllm_fl.settings import LOOPBACK

os.environ.update(LOOPBACK)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
import torch.distributed as dist

from vllm_fl.weight_transfer import CollectiveSender, IPCSender
from vllm_fl.weight_transfer.protocol import CollectiveInitInfo, IPCUpdateInfo, Spec, Weight
from vllm_fl.weight_transfer.trainer.senders import DEFAULT_BUFFER_SIZE
from vllm_fl.weight_transfer.transport import broadcasts, control, ipc
from vllm_fl.weight_transfer.transport.collective import TrainerGroup, WorkerGroup
from vllm_fl.weight_transfer.transport.memory import SharedMemory

LOOPBACK = "127.0.0.1"
TIMEOUT = 120
MIB = 1 << 20
TARGET = 0.8
JUDGED = ("gloo, packed", "gloo, unpacked", "shared memory, packed")


def status(field: str, pid: int | str = "self") -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert match
    return int(match[1]) * 1024


def watch_memory(pid: int | str = "self") -> Callable[[], int]:
    """Gives a function that tells how far resident memory has risen since."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = status("VmRSS", pid)
    return lambda: status("VmHWM", pid) - before


def bare_group(store: Any, rank: int) -> Any:
    return dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=TIMEOUT))


def receiver(pipe: Any, port: int, specs: list[Spec]) -> None:
    torch.set_num_threads(1)
    info = CollectiveInitInfo(
        master_address=LOOPBACK, master_port=port, rank_offset=1, world_size=2
    )
    group = WorkerGroup(broadcasts.Gloo, info, index=0, workers=1)
    bare = bare_group(broadcasts.join_store(LOOPBACK, pipe.recv(), TIMEOUT), 1)
    flat = torch.zeros(sum(spec.nbytes for spec in specs), dtype=torch.uint8)
    reader = ipc.Reader([SharedMemory()])
    while request := pipe.recv():
        if request == "bare":
            bare.broadcast([flat]).wait()
        elif request == "bare, each":
            for part in flat.split([spec.nbytes for spec in specs]):
                bare.broadcast([part]).wait()
        elif request == "collective":
            group.receive(specs, len)
        else:
            reader.receive(IPCUpdateInfo(**request), len)
        pipe.send(None)


def measure_transport(weights: list[Weight], rounds: int) -> bool:
    specs = [Spec.of(*weight) for weight in weights]
    flat = torch.cat([tensor.flatten().view(torch.uint8) for _, tensor in weights])
    listener: socket.socket = control.listen(LOOPBACK, 0)
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=receiver, args=(theirs, listener.getsockname()[1], specs))
    process.daemon = True
    process.start()
    group = TrainerGroup(listener, 2, TIMEOUT)
    store, port = broadcasts.host_store(LOOPBACK, TIMEOUT)
    pipe.send(port)
    bare = bare_group(store, 0)

    def ask(request: object, send: Callable[[], object] = lambda: None) -> None:
        pipe.send(request)
        send()
        pipe.recv()

    def bare_each() -> None:
        for part in flat.split([spec.nbytes for spec in specs]):
            bare.broadcast([part]).wait()

    size = DEFAULT_BUFFER_SIZE
    variants: dict[str, Callable[[], None]] = {
        "bare broadcast": partial(ask, "bare", lambda: bare.broadcast([flat]).wait()),
        "gloo, packed": partial(ask, "collective", lambda: group.send(weights, size)),
        "gloo, unpacked": partial(ask, "collective", lambda: group.send(weights)),
        "shared memory, packed": partial(ipc.send, weights, ask, size),
        "gloo, from an iterator": partial(
            ask, "collective", lambda: group.send(iter(weights), size)
        ),
        "bare, tensor by tensor": partial(ask, "bare, each", bare_each),
    }
    best = dict.fromkeys(variants, float("inf"))
    for _ in range(rounds):
        for name, variant in variants.items():
            start = time.perf_counter()
            variant()
            best[name] = min(best[name], time.perf_counter() - start)
    pipe.send(None)
    process.join()
    group.destroy()

    print(f"\n{'transport':24}{'ms':>8}{'GB/s':>8}{'of bare':>9}")
    shares = {name: best["bare broadcast"] / seconds for name, seconds in best.items()}
    for name, seconds in best.items():
        print(f"{name:24}{seconds * 1e3:8.0f}{len(flat) / seconds / 1e9:8.2f}{shares[name]:9.0%}")
    return all(shares[name] >= TARGET for name in JUDGED)


class Pid:
    """A worker extension."""

    def benchmark_pid(self) -> int:
        return os.getpid()


def measure_engines(model: str, weights: list[Weight]) -> None:
    from vllm import LLM, __version__

    print(f"\n{'update, vLLM ' + __version__:24}{'ms':>8}{'worker +MiB':>13}{'trainer +MiB':>14}")
    for backend, kind in (("nccl", CollectiveSender), ("ipc", IPCSender)):
        llm = LLM(
            model,
            dtype="float32",
            max_model_len=128,
            weight_transfer_config={"backend": backend},
            worker_extension_cls=f"{Path(__file__).stem}.Pid",
        )
        (pid,) = llm.collective_rpc("benchmark_pid")
        # Once, because a worker keeps its buffers. The smaller size comes first.
        worker, trainer = watch_memory(pid), watch_memory()
        for size in (DEFAULT_BUFFER_SIZE, 64 * MIB):
            times = []
            with kind(llm, buffer_size=size) as sender:
                for _ in range(3):
                    start = time.perf_counter()
                    sender.send(weights)
                    times.append(time.perf_counter() - start)
            name = f"{backend}, {size // MIB} MiB buffer"
            print(f"{name:24}{min(times) * 1e3:8.0f}{worker() / MIB:13.0f}{trainer() / MIB:14.0f}")
        llm.llm_engine.engine_core.shutdown()


def main() -> int:
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description="Speed and memory of weight transfer on the CPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-engine", action="store_true", help="measure the transport only")
    args = parser.parse_args()

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    weights = [(name, parameter.detach()) for name, parameter in model.named_parameters()]
    sizes = [tensor.nbytes / MIB for _, tensor in weights]
    print(f"{len(sizes)} tensors, {sum(sizes):.0f} MiB; the largest has {max(sizes):.0f} MiB")
    reached = measure_transport(weights, args.rounds)
    if not args.no_engine:
        measure_engines(args.model, weights)
    if not reached:
        print(f"a transport stayed below {TARGET:.0%} of the bare broadcast")
    return 0 if reached else 1


if __name__ == "__main__":
    raise SystemExit(main())
