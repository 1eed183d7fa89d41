"""vLLM's trainer-side functions, with their arguments, over our transports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from vllm_fl.weight_transfer.errors import WeightTransferError, time_limit
from vllm_fl.weight_transfer.protocol import (
    ALIGNMENT,
    IPCUpdateInfo,
    Weight,
    require_first_rank,
    require_number,
)
from vllm_fl.weight_transfer.trainer import clients
from vllm_fl.weight_transfer.trainer.clients import HTTPClient
from vllm_fl.weight_transfer.trainer.senders import DEFAULT_BUFFER_SIZE
from vllm_fl.weight_transfer.transport import control, ipc
from vllm_fl.weight_transfer.transport.collective import TrainerGroup


def open_group(init_info: Any, rank: int = 0) -> TrainerGroup:
    """Replaces ``trainer_init``. Returns once the engine's workers have joined."""
    require_first_rank(rank)
    info = _as_dict(init_info)
    require_number("world_size", info["world_size"], 2)
    timeout = time_limit(info.get("timeout"))
    listener = control.listen(info["master_address"], info["master_port"])
    return TrainerGroup(listener, info["world_size"], timeout)


def broadcast_weights(iterator: Iterable[Weight], trainer_args: Any) -> None:
    """Replaces NCCL's ``trainer_send_weights``, from vLLM 0.17."""
    broadcast(iterator, **_as_dict(trainer_args))


def broadcast(
    iterator: Iterable[Weight],
    group: TrainerGroup,
    src: int = 0,
    post_iter_func: Callable[[Weight], torch.Tensor] | None = None,
    packed: bool = False,
    stream: Any = None,
    packed_buffer_size_bytes: int = DEFAULT_BUFFER_SIZE,
    packed_num_buffers: int = 1,
) -> None:
    """Replaces NCCL's ``trainer_send_weights`` of vLLM 0.16."""
    require_first_rank(src)
    if post_iter_func is not None:
        iterator = ((item[0], post_iter_func(item)) for item in iterator)
    group.send(iterator, _buffer_size(packed, packed_buffer_size_bytes))


def broadcast_packed(
    original: Callable[..., None],
    iterator: Iterable[Weight],
    group: Any,
    src: int,
    post_iter_func: Callable[[Weight], torch.Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Hook for vLLM's packed broadcast, which TRL calls directly.

    NCCL's buffer sizes are ignored.
    """
    if isinstance(group, TrainerGroup):
        broadcast(iterator, group, src, post_iter_func, packed=True)
    else:
        original(iterator, group, src, post_iter_func, *args, **kwargs)


def share_weights(iterator: Iterable[Weight], trainer_args: Any) -> None:
    """Replaces IPC's ``trainer_send_weights``."""
    args = _as_dict(trainer_args)
    deliver = _delivery(args.get("send_mode", args.get("mode")), args)
    size = args.get("packed_buffer_size_bytes", DEFAULT_BUFFER_SIZE)

    def deliver_for_all(update: dict[str, Any]) -> None:
        clients.call_on_one_rank(
            partial(deliver, clients.gather_handles(update)), clients.is_rank_zero()
        )

    # With `mode`, as it is called up to 0.21, each of the trainer's ranks sends for itself.
    send = deliver if "mode" in args else deliver_for_all
    ipc.send(iterator, send, _buffer_size(args.get("packed", False), size))


def _delivery(mode: Any, args: dict[str, Any]) -> ipc.Deliver:
    if callable(mode):
        return lambda update: mode(IPCUpdateInfo(**update))
    if mode == "http" and args.get("url"):
        return HTTPClient(args["url"], time_limit()).update_weights
    if mode == "ray" and (handles := args.get("llm_handle")) is not None:
        return partial(_through_ray, handles if isinstance(handles, list) else [handles])
    raise WeightTransferError(
        f"the mode {mode!r} is neither 'http' with a url, 'ray' with an llm_handle, nor a function"
    )


def _through_ray(actors: list[Any], update: dict[str, Any]) -> None:
    import ray

    calls = [actor.update_weights.remote({"update_info": update}) for actor in actors]
    ray.get(calls, timeout=time_limit())


def _buffer_size(packed: bool, size: int) -> int:
    require_number("packed_buffer_size_bytes", size, ALIGNMENT)
    return size if packed else 0


def _as_dict(fields: Any) -> dict[str, Any]:
    return dict(fields if isinstance(fields, Mapping) else vars(fields))
