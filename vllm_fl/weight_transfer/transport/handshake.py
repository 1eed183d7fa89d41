"""How a trainer and its workers meet, and tell each other from whatever else is on the port.

A worker says hello. The trainer welcomes it at once, and names its store when all have come.
"""

from __future__ import annotations

import socket
import time
from typing import Any

from vllm_fl.weight_transfer.errors import (
    ENGINE_REMEDY,
    TRAINER_REMEDY,
    Disconnected,
    Stranger,
    some,
    within,
)
from vllm_fl.weight_transfer.fields import CollectiveInitInfo
from vllm_fl.weight_transfer.transport import control

_TCP_STORE = b"\x00\xce\xf7\x85\x3c"
"""What a client of torch's TCPStore opens with."""


def gather(
    listener: socket.socket, world_size: int, timeout: float, watch: control.Watch
) -> tuple[list[control.Link], str]:
    """Wait for every worker. Gives their links, and the collective backend that they use."""
    deadline = time.monotonic() + timeout
    links: list[control.Link] = []
    missing, backend = set(range(1, world_size)), ""
    try:
        while missing:
            if not control.wait(listener, deadline, watch):
                raise Disconnected(
                    f"world_size is {world_size}, but rank {some(missing)} did not join "
                    f"{within(timeout)}; it counts the trainer and every worker"
                )
            links.append(link := control.Link(listener.accept()[0], "a worker", timeout))
            if (start := link.peek(watch)) == b"":  # it only tried whether the port is open
                links.pop().close()
                continue
            hello = _opening(link, start)
            if "error" not in hello and not {"rank", "world_size", "backend"} <= hello.keys():
                raise Stranger(
                    "the peer that called the trainer's port does not speak vllm-fl's weight "
                    f"transfer ({_conduct(start, timeout)}): keep other programs off that port, "
                    f"and {ENGINE_REMEDY}"
                )
            if problem := _objection(hello, world_size, missing):
                raise Disconnected(problem)
            if hello.get("wants_welcome"):  # a worker of vllm-fl 0.1.0 expects none
                link.send(welcome=True)
            missing.remove(hello["rank"])
            link.peer, backend = f"the worker of rank {hello['rank']}", hello["backend"]
    except BaseException as error:
        listener.close()  # first, so that no worker takes a trainer that has left for a stranger
        for link in links:
            link.close(str(error))
        raise
    return links, backend


def introduce(link: control.Link, info: CollectiveInitInfo, rank: int, backend: str) -> int:
    """Join the trainer as a worker. Gives the port of its store, once all have joined."""
    place = info.master_address, info.master_port
    try:
        link.send(rank=rank, world_size=info.world_size, backend=backend, wants_welcome=True)
        start = link.peek()
    except Disconnected:
        start = b""
    if start == b"" and not _is_open(place, link.timeout):
        raise Disconnected("the trainer has gone before it answered")
    answer = _opening(link, start)
    if "welcome" in answer:
        answer = link.receive(f"word that all of world_size {info.world_size} have joined")
    if "error" in answer:
        raise Disconnected(f"the trainer gave up: {answer['error']}")
    if "store_port" not in answer:
        raise Stranger(
            f"the peer at {place[0]}:{place[1]} does not speak vllm-fl's weight transfer "
            f"({_conduct(start, link.timeout)}): check master_address and master_port, and "
            f"{TRAINER_REMEDY}"
        )
    return int(answer["store_port"])


def _opening(link: control.Link, start: bytes | None) -> dict[str, Any]:
    """The peer's first message, which is empty unless it has our form."""
    try:
        return link.receive("its first message") if start and control.is_message(start) else {}
    except Stranger:
        return {}


def _conduct(start: bytes | None, timeout: float) -> str:
    if start is None:
        return f"it said nothing {within(timeout)}"
    if not start:
        return "it hung up, as the TCPStore of vLLM's own NCCL trainer does"
    if start.startswith(_TCP_STORE):
        return "it asked for a TCPStore, as vLLM's own NCCL worker does"
    return f"it said {start!r}"


def _is_open(place: tuple[str, int], timeout: float) -> bool:
    try:
        socket.create_connection(place, timeout).close()
    except OSError:
        return False
    return True


def _objection(hello: dict[str, Any], world_size: int, missing: set[int]) -> str | None:
    if "error" in hello:
        return f"the engine cannot join: {hello['error']}"
    if (theirs := hello["world_size"]) != world_size:
        return f"world_size is {world_size} for the trainer, but {theirs} for the engine"
    if hello["rank"] not in missing:
        return f"two workers have rank {hello['rank']}; give each engine its own rank_offset"
    return None
