"""The trainer's clients for an engine. They have the interface of vLLM's weight sync clients."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch.distributed as dist

from vllm_fl.weight_transfer.errors import ENGINE_REMEDY, WeightTransferError, describe

_FRAMING = ("start_weight_update", "finish_weight_update")
"""These calls exist from vLLM 0.21, and are left out before that."""


def client_for(engine: Any, timeout: float | None) -> Any:
    """Return a client for a server's URL or an ``LLM``.

    One of vLLM's clients is returned as it is.
    """
    if isinstance(engine, str):
        return HTTPClient(engine, timeout)
    return _LLMClient(engine) if hasattr(engine, "llm_engine") else engine


class _Client:
    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._call("start_weight_update", {})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._call("finish_weight_update", {})

    def _call(self, name: str, body: dict[str, Any]) -> None:
        raise NotImplementedError


class _LLMClient(_Client):
    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def _call(self, name: str, body: dict[str, Any]) -> None:
        if name in _FRAMING and not hasattr(self._llm, name):
            return
        if not hasattr(self._llm, name):
            raise WeightTransferError("weight transfer needs vLLM 0.16 or later")
        try:
            getattr(self._llm, name)(*([body] if body else []))
        except Exception as error:  # vLLM raises the engine core's errors as a bare Exception
            raise WeightTransferError(_explained(str(error))) from error


class HTTPClient(_Client):
    """Calls a server's weight transfer routes."""

    def __init__(self, url: str, timeout: float | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise WeightTransferError(f"{url!r} is not the http:// or https:// URL of a server")
        self._url = url.rstrip("/")
        self._timeout = timeout

    def _call(self, name: str, body: dict[str, Any]) -> None:
        url = f"{self._url}/{name}"
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            urlopen(request, timeout=self._timeout).close()
        except HTTPError as error:
            with error:
                if error.code != HTTPStatus.NOT_FOUND:
                    message = _explained(_message(error))
                    raise WeightTransferError(f"{url} answered: {message}") from None
            if name not in _FRAMING:
                raise WeightTransferError(
                    f"{url} does not exist; it needs vLLM 0.16 and VLLM_SERVER_DEV_MODE=1"
                ) from None
        except (OSError, HTTPException) as error:
            raise WeightTransferError(f"{url} did not answer: {error}") from error


def _explained(message: str) -> str:
    """Add a remedy to the error with which vLLM's own engines reject our fields."""
    if re.search(r"Invalid \w+_info for (NCCL|IPC)WeightTransferEngine", message):
        cause = "that engine is vLLM's own, and does not speak vllm-fl's weight transfer"
        return f"{message}; {cause}: {ENGINE_REMEDY}"
    return message


def _message(error: HTTPError) -> str:
    text = error.read().decode(errors="replace")
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{error.code} {text}"


def is_rank_zero() -> bool:
    """Whether this is the trainer's rank 0."""
    return not dist.is_initialized() or dist.get_rank() == 0


def call_on_one_rank(call: Callable[[], object], is_sender: bool) -> None:
    """Run ``call`` on the sending rank. All ranks wait for it, and all fail if it does."""
    failure: Exception | None = None
    try:
        if is_sender:
            call()
    except Exception as error:
        failure = error
    reasons = _gather(failure and describe(failure))
    if failure is not None:
        raise failure
    if reason := next(filter(None, reasons), None):
        raise WeightTransferError(reason)


def gather_handles(update: dict[str, Any]) -> dict[str, Any]:
    """Return the update with every rank's IPC handles.

    All ranks have filled their memory by then.
    """
    each = _gather(update["ipc_handles"])
    if isinstance(each[0], dict):
        return update | {"ipc_handles": _union(each)}
    return update | {"ipc_handles": [_union(handles) for handles in zip(*each, strict=True)]}


def _union(handles: Any) -> dict[str, Any]:
    return {place: entry for handle in handles for place, entry in handle.items()}


def _gather(value: Any) -> list[Any]:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
