"""The fields of a request. Each class takes those of every vLLM release since 0.16."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vllm_fl.weight_transfer.errors import TRAINER_REMEDY, WeightTransferError, time_limit
from vllm_fl.weight_transfer.specs import Spec


@dataclass(kw_only=True)
class InitInfo:
    packed: bool = False
    """Only the sender acts on this: what it sends says how it is laid out."""

    timeout: float | None = None
    """Ours: overrides the environment's time limit for this connection."""

    def __post_init__(self) -> None:
        time_limit(self.timeout)


@dataclass(kw_only=True)
class CollectiveInitInfo(InitInfo):
    master_address: str = ""
    master_port: int = 0
    rank_offset: int
    world_size: int
    nccl_unique_id_b64: str | None = field(default=None, repr=False)
    packed_buffer_size_bytes: int | None = None
    packed_num_buffers: int | None = None
    use_load_plan: bool = False
    metadata: list[Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nccl_unique_id_b64 or not self.master_address:
            raise WeightTransferError(
                "give master_address and master_port; an NCCL unique id needs CUDA, and a trainer "
                f"that sends one does not speak vllm-fl's weight transfer: {TRAINER_REMEDY}"
            )
        require_number("master_port", self.master_port, 1, 65_535)
        require_number("rank_offset", self.rank_offset, 1)
        require_number("world_size", self.world_size, 1)


@dataclass(kw_only=True)
class UpdateInfo:
    names: list[str] = field(default_factory=list)
    dtype_names: list[str] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)
    packed: bool = False
    is_checkpoint_format: bool = True
    update_kind: str = "dense"
    num_updates_list: list[int] | None = None

    manifest: list[Sequence[Any]] | None = None
    """Ours: name, dtype and shape of every tensor of the update, sent with its first part."""

    def __post_init__(self) -> None:
        if self.update_kind != "dense":
            raise WeightTransferError(f"update_kind is {self.update_kind!r}; only 'dense' works")
        for name in ("names", "dtype_names", "shapes"):
            self._require_one_each(name)

    @cached_property
    def specs(self) -> list[Spec]:
        return list(map(Spec.parse, self.names, self.dtype_names, self.shapes))

    def _require_one_each(self, name: str) -> None:
        values = getattr(self, name)
        if not isinstance(values, list | tuple):
            raise WeightTransferError(f"{name} must be a list, not {type(values).__name__}")
        if len(values) != len(self.names):
            raise WeightTransferError(
                f"the update has {len(self.names)} names, but {len(values)} {name}"
            )


@dataclass(kw_only=True)
class CollectiveUpdateInfo(UpdateInfo):
    packed_buffer_size_bytes: int | None = None
    packed_num_buffers: int | None = None
    src: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_first_rank(self.src)


@dataclass(kw_only=True)
class IPCUpdateInfo(UpdateInfo):
    ipc_handles: list[dict[str, Any]] | dict[str, Any] | None = None
    """One for each tensor, or one for the buffer that they share."""

    ipc_handles_pickled: str | None = field(default=None, repr=False)
    tensor_sizes: list[int] | None = None
    chunk_capacity: int | None = None
    last: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.ipc_handles is None) == (self.ipc_handles_pickled is None):
            raise WeightTransferError("give either ipc_handles or ipc_handles_pickled")
        if self.ipc_handles_pickled is not None:
            self.ipc_handles, self.ipc_handles_pickled = _unpickle(self.ipc_handles_pickled), None
        if not isinstance(self.ipc_handles, dict):
            self._require_one_each("ipc_handles")
        _refuse_cuda_handles(self.ipc_handles)


def require_number(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise WeightTransferError(f"{name} must be a whole number, {span}, not {value!r}")


def require_first_rank(rank: int) -> None:
    if rank != 0:
        raise WeightTransferError(f"only the trainer's rank 0 can send weights, not rank {rank}")


def _refuse_cuda_handles(handles: Any) -> None:
    """vLLM's own trainer gives a GPU's UUID a tuple, for torch to rebuild a tensor from."""
    for handle in [handles] if isinstance(handles, dict) else handles:
        for place, entry in handle.items() if isinstance(handle, dict) else ():
            if "/" not in str(place) and isinstance(entry, list | tuple):
                raise WeightTransferError(
                    "the trainer sent CUDA IPC handles, and does not speak vllm-fl's weight "
                    f"transfer: {TRAINER_REMEDY}"
                )


def _unpickle(text: str) -> Any:
    from vllm import envs

    if not envs.VLLM_ALLOW_INSECURE_SERIALIZATION:
        raise WeightTransferError(
            "ipc_handles_pickled needs VLLM_ALLOW_INSECURE_SERIALIZATION=1 on the engine; "
            "IPCSender sends plain ipc_handles, which do not"
        )
    return pickle.loads(base64.b64decode(text))
