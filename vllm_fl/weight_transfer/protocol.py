"""What a trainer and an engine exchange: tensor descriptions, and the fields of each request.

Each class of fields takes those of every vLLM release since 0.16.
"""

from __future__ import annotations

import base64
import math
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from vllm_fl.weight_transfer.errors import TRAINER_REMEDY, WeightTransferError, time_limit

Weight = tuple[str, torch.Tensor]

ALIGNMENT = 16


class Spec(NamedTuple):
    """The name, dtype and shape of one tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Spec:
        return cls(name, tensor.dtype, tuple(tensor.shape))

    @classmethod
    def parse(cls, name: object, dtype_name: object, shape: object) -> Spec:
        if not isinstance(name, str) or not name:
            raise WeightTransferError(f"{name!r} is not the name of a weight")
        dtype = vars(torch).get(str(dtype_name).removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise WeightTransferError(f"{name} has the dtype {dtype_name!r}, which torch lacks")
        if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
            raise WeightTransferError(f"{name} has the shape {shape!r}, which is no list of sizes")
        return cls(name, dtype, tuple(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def form(self) -> str:
        return f"{self.dtype_name} {list(self.shape)}"

    def row(self) -> list[Any]:
        """Return the JSON form, which ``parse`` takes."""
        return [self.name, self.dtype_name, list(self.shape)]

    def check(self, tensor: torch.Tensor) -> None:
        if tensor.dtype != self.dtype or tensor.shape != self.shape:
            found = Spec.of(self.name, tensor).form
            raise WeightTransferError(f"{self.name} was announced as {self.form}, but is {found}")

    def view(self, buffer: torch.Tensor, offset: int = 0) -> torch.Tensor:
        return buffer[offset : offset + self.nbytes].view(self.dtype).view(self.shape)


def columns(specs: Sequence[Spec]) -> dict[str, Any]:
    """Return the three fields by which an update lists its tensors."""
    return {
        "names": [spec.name for spec in specs],
        "dtype_names": [spec.dtype_name for spec in specs],
        "shapes": [list(spec.shape) for spec in specs],
    }


def aligned(offset: int) -> int:
    """Round a byte offset up to ``ALIGNMENT``."""
    return -(-offset // ALIGNMENT) * ALIGNMENT


def layout(specs: Iterable[Spec]) -> tuple[list[int], int]:
    """Return where each tensor starts in a shared buffer, and where the last one ends."""
    offsets, end = [], 0
    for spec in specs:
        offsets.append(aligned(end))
        end = offsets[-1] + spec.nbytes
    return offsets, end


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's data as flat bytes."""
    flat = tensor.detach().contiguous().view(-1)
    # torch calls one element contiguous whatever its stride, but will not reinterpret it.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@dataclass(kw_only=True)
class InitInfo:
    """The fields of ``init_weight_transfer_engine`` that both backends take."""

    packed: bool = False
    """Whether tensors are packed. Only the sender uses it: its messages describe the layout."""

    timeout: float | None = None
    """Ours: overrides the environment's time limit for this connection."""

    def __post_init__(self) -> None:
        time_limit(self.timeout)


@dataclass(kw_only=True)
class CollectiveInitInfo(InitInfo):
    """The fields of ``init_weight_transfer_engine`` for a collective backend."""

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
    """The fields of ``update_weights`` that both backends take."""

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
    """The fields of ``update_weights`` for a collective backend."""

    packed_buffer_size_bytes: int | None = None
    packed_num_buffers: int | None = None
    src: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_first_rank(self.src)


@dataclass(kw_only=True)
class IPCUpdateInfo(UpdateInfo):
    """The fields of ``update_weights`` for an IPC backend."""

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
    """Raise ``WeightTransferError`` unless a field is an integer within the bounds."""
    if type(value) is not int or value < least or (most is not None and value > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        raise WeightTransferError(f"{name} must be a whole number, {span}, not {value!r}")


def require_first_rank(rank: int) -> None:
    """Raise ``WeightTransferError`` unless the sending rank is 0."""
    if rank != 0:
        raise WeightTransferError(f"only the trainer's rank 0 can send weights, not rank {rank}")


def _refuse_cuda_handles(handles: Any) -> None:
    """Refuse the CUDA IPC handles of vLLM's own trainer, which are tuples keyed by a GPU's UUID."""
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
