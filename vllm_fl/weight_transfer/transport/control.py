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

from vllm_fl.weight_transfer.errors import Disconnected, Stranger, within

Watch = Callable[[], BaseException | None]
"""Asked while waiting: gives the failure that makes further waiting pointless."""

_TICK = 0.05
_HEADER = 4
_LONGEST_MESSAGE = 1 << 28


def unwatched() -> None:
    return None


class Link:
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
            raise Stranger(f"{self.peer} does not speak vllm-fl's weight transfer")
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


def is_message(start: bytes) -> bool:
    size = int.from_bytes(start[:_HEADER], "big")
    return size <= _LONGEST_MESSAGE and start[_HEADER:].startswith(b"{")


def listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise Disconnected(f"the trainer cannot listen on {address}:{port}: {error}") from None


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


def wait(connection: socket.socket, deadline: float, watch: Watch) -> bool:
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
