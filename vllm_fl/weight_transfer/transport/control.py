"""Short JSON messages between the trainer and each worker.

A collective cannot be taken back, and one whose sizes disagree may abort the process. So the
two sides agree here on every broadcast before either enters it, and say here why they stop.
"""

from __future__ import annotations

import json
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm_fl._errors import some
from vllm_fl.weight_transfer.errors import (
    ENGINE_REMEDY,
    TRAINER_REMEDY,
    Disconnected,
    ProtocolMismatchError,
    within,
)
from vllm_fl.weight_transfer.protocol import CollectiveInitInfo

Watch = Callable[[], BaseException | None]
"""Polled during a wait. It returns the failure that makes further waiting pointless, if any."""

_TICK = 0.05
_HEADER = 4
_LONGEST_MESSAGE = 1 << 28


def unwatched() -> None:
    """The ``Watch`` that never reports a failure."""
    return None


class Link:
    """A TCP connection that carries length-prefixed JSON messages."""

    def __init__(self, connection: socket.socket, peer: str, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.peer = peer
        self._connection = connection
        self.timeout = timeout

    def send(self, **message: Any) -> None:
        # A server that reads lines, as one for HTTP does, would otherwise wait for more.
        body = json.dumps(message).encode() + b"\r\n\r\n"
        try:
            self._connection.sendall(len(body).to_bytes(_HEADER, "big") + body)
        except OSError as error:
            raise Disconnected(f"{self.peer} has gone: {error}") from None

    def receive(self, wanted: str, watch: Watch = unwatched) -> dict[str, Any]:
        if not wait(self._connection, time.monotonic() + self.timeout, watch):
            raise Disconnected(f"{self.peer} did not send {wanted} {within(self.timeout)}")
        try:
            size = int.from_bytes(self._read(_HEADER), "big")
            message = json.loads(self._read(size)) if size <= _LONGEST_MESSAGE else None
        except OSError as error:
            raise Disconnected(f"{self.peer} has gone before it sent {wanted}: {error}") from None
        except ValueError:
            message = None
        if not isinstance(message, dict):
            raise ProtocolMismatchError(f"{self.peer} does not speak vllm-fl's weight transfer")
        return message

    def peek(self, watch: Watch = unwatched) -> bytes | None:
        """The first bytes, left unread: empty if the peer has gone, ``None`` if it is silent."""
        if not wait(self._connection, time.monotonic() + self.timeout, watch):
            return None
        deadline = time.monotonic() + min(self.timeout, 1)
        try:
            while 0 < len(start := self._connection.recv(16, socket.MSG_PEEK)) <= _HEADER:
                if time.monotonic() > deadline:
                    break
                time.sleep(_TICK)
        except OSError:
            return b""
        return start

    def has_message(self, seconds: float = 0) -> bool:
        return _readable(self._connection, seconds)

    def parting_error(self) -> str | None:
        """Return the reason that the peer gave for leaving, if it gave one."""
        with suppress(Disconnected):
            while self.has_message():
                if error := self.receive("its reason").get("error"):
                    return f"{self.peer} gave up: {error}"
        return None

    def close(self, reason: str | None = None) -> None:
        if reason is not None:
            with suppress(Disconnected):
                self.send(error=reason)
        # A forked child, such as a data loader, would keep a merely closed connection alive.
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._connection.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError("the connection was closed")
            data += piece
        return data


def is_message(start: bytes) -> bool:
    """Whether these first bytes look like one of our messages."""
    size = int.from_bytes(start[:_HEADER], "big")
    return size <= _LONGEST_MESSAGE and start[_HEADER:].startswith(b"{")


def listen(address: str, port: int) -> socket.socket:
    """Open the trainer's listening socket."""
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise Disconnected(f"the trainer cannot listen on {address}:{port}: {error}") from None


def call(address: str, port: int, timeout: float) -> Link:
    """Connect to a trainer, which may not be listening yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            left = max(deadline - time.monotonic(), _TICK)
            return Link(socket.create_connection((address, port), left), "the trainer", timeout)
        except OSError as error:
            if time.monotonic() > deadline:
                raise Disconnected(
                    f"no trainer answered at {address}:{port} {within(timeout)}: {error}"
                ) from None
            time.sleep(_TICK)


def wait(connection: socket.socket, deadline: float, watch: Watch) -> bool:
    """Wait until a socket is readable. Returns false at the deadline."""
    while not _readable(connection, _TICK):
        # Read a pending message first: it explains more than the failure, and keeps both in step.
        if (failure := watch()) and not _readable(connection, 0):
            raise Disconnected(str(failure)) from failure
        if time.monotonic() > deadline:
            return False
    return True


def _readable(connection: socket.socket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


_TCP_STORE = b"\x00\xce\xf7\x85\x3c"
"""What a client of torch's TCPStore opens with."""


def accept_workers(
    listener: socket.socket, world_size: int, timeout: float, watch: Watch
) -> tuple[list[Link], str]:
    """The trainer's handshake: wait for every worker's hello.

    Returns their links and their backend.
    """
    deadline = time.monotonic() + timeout
    links: list[Link] = []
    missing, backend = set(range(1, world_size)), ""
    try:
        while missing:
            if not wait(listener, deadline, watch):
                raise Disconnected(
                    f"world_size is {world_size}, but rank {some(missing)} did not join "
                    f"{within(timeout)}; it counts the trainer and every worker"
                )
            links.append(link := Link(listener.accept()[0], "a worker", timeout))
            if (start := link.peek(watch)) == b"":  # it only tried whether the port is open
                links.pop().close()
                continue
            hello = _opening(link, start)
            if "error" not in hello and not {"rank", "world_size", "backend"} <= hello.keys():
                raise ProtocolMismatchError(
                    "the peer that called the trainer's port does not speak vllm-fl's weight "
                    f"transfer ({_conduct(start, timeout)}): keep other programs off that port, "
                    f"and {ENGINE_REMEDY}"
                )
            if problem := _objection(hello, world_size, missing):
                raise Disconnected(problem)
            link.send(welcome=True)
            missing.remove(hello["rank"])
            link.peer, backend = f"the worker of rank {hello['rank']}", hello["backend"]
    except BaseException as error:
        listener.close()  # first, so that a worker can tell that the trainer has left
        for link in links:
            link.close(str(error))
        raise
    return links, backend


def join_trainer(link: Link, info: CollectiveInitInfo, rank: int, backend: str) -> int:
    """A worker's handshake. Returns the trainer's store port once all workers have joined."""
    place = info.master_address, info.master_port
    try:
        link.send(rank=rank, world_size=info.world_size, backend=backend)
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
        raise ProtocolMismatchError(
            f"the peer at {place[0]}:{place[1]} does not speak vllm-fl's weight transfer "
            f"({_conduct(start, link.timeout)}): check master_address and master_port, and "
            f"{TRAINER_REMEDY}"
        )
    return int(answer["store_port"])


def _opening(link: Link, start: bytes | None) -> dict[str, Any]:
    """The peer's first message, which is empty unless it has our form."""
    try:
        return link.receive("its first message") if start and is_message(start) else {}
    except ProtocolMismatchError:
        return {}


def _conduct(start: bytes | None, timeout: float) -> str:
    """Describe what a foreign peer did, for the error message."""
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
