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

from vllm_fl.weight_transfer.errors import Disconnected, some, within

Watch = Callable[[], BaseException | None]
"""Asked while waiting: gives the failure that makes further waiting pointless."""

_TICK = 0.05
_LONGEST_MESSAGE = 1 << 28


def unwatched() -> None:
    return None


class Link:
    def __init__(self, connection: socket.socket, peer: str, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.peer = peer
        self._connection = connection
        self._timeout = timeout

    def send(self, **message: Any) -> None:
        body = json.dumps(message).encode()
        try:
            self._connection.sendall(len(body).to_bytes(4, "big") + body)
        except OSError as error:
            raise Disconnected(f"{self.peer} has gone: {error}") from None

    def receive(self, wanted: str, watch: Watch = unwatched) -> dict[str, Any]:
        if not _wait(self._connection, time.monotonic() + self._timeout, watch):
            raise Disconnected(f"{self.peer} did not send {wanted} {within(self._timeout)}")
        try:
            size = int.from_bytes(self._read(4), "big")
            message = json.loads(self._read(size)) if size <= _LONGEST_MESSAGE else None
        except OSError as error:
            raise Disconnected(f"{self.peer} has gone before it sent {wanted}: {error}") from None
        except ValueError:
            message = None
        if not isinstance(message, dict):
            raise Disconnected(f"{self.peer} does not speak vllm-fl's weight transfer")
        return message

    def has_message(self, seconds: float = 0) -> bool:
        return _readable(self._connection, seconds)

    def last_words(self) -> str | None:
        """The reason that the peer gave for leaving, if it gave one."""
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


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise Disconnected(f"the trainer cannot listen on {address}:{port}: {error}") from None


def gather(
    listener: socket.socket, world_size: int, timeout: float, watch: Watch
) -> tuple[list[Link], str]:
    """Wait for every worker. Gives their links, and the collective backend that they use."""
    deadline = time.monotonic() + timeout
    links: list[Link] = []
    missing, backend = set(range(1, world_size)), ""
    try:
        while missing:
            if not _wait(listener, deadline, watch):
                raise Disconnected(
                    f"world_size is {world_size}, but rank {some(missing)} did not join "
                    f"{within(timeout)}; it counts the trainer and every worker"
                )
            links.append(Link(listener.accept()[0], "a worker", timeout))
            hello = links[-1].receive("its rank", watch)
            if problem := _objection(hello, world_size, missing):
                raise Disconnected(problem)
            missing.remove(hello["rank"])
            links[-1].peer, backend = f"the worker of rank {hello['rank']}", hello["backend"]
    except BaseException as error:
        for link in links:
            link.close(str(error))
        raise
    return links, backend


def call(address: str, port: int, timeout: float) -> Link:
    """Reach a trainer, which may not be listening yet."""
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


def _objection(hello: dict[str, Any], world_size: int, missing: set[int]) -> str | None:
    if "error" in hello:
        return f"the engine cannot join: {hello['error']}"
    if (theirs := hello.get("world_size")) != world_size:
        return f"world_size is {world_size} for the trainer, but {theirs} for the engine"
    if hello["rank"] not in missing:
        return f"two workers have rank {hello['rank']}; give each engine its own rank_offset"
    return None


def _wait(connection: socket.socket, deadline: float, watch: Watch) -> bool:
    while not _readable(connection, _TICK):
        # What the peer said before its call failed explains more, and keeps both in step.
        if (failure := watch()) and not _readable(connection, 0):
            raise Disconnected(str(failure)) from failure
        if time.monotonic() > deadline:
            return False
    return True


def _readable(connection: socket.socket, seconds: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
