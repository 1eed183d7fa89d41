"""A trainer of several ranks, each of which shares its own memory with the worker beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from vllm_fl.weight_transfer.errors import WeightTransferError, describe


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def together(call: Callable[[], object], speaks: bool) -> None:
    """One rank calls the engine. All wait for it, and all fail if it does."""
    failure: Exception | None = None
    try:
        if speaks:
            call()
    except Exception as error:
        failure = error
    reasons = _gather(failure and describe(failure))
    if failure is not None:
        raise failure
    if reason := next(filter(None, reasons), None):
        raise WeightTransferError(reason)


def merged(update: dict[str, Any]) -> dict[str, Any]:
    """The update with every rank's handles. All ranks have filled their memory by its return."""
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
