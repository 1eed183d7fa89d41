"""The device protocol: what a chip vendor's package implements. It loads neither torch nor vLLM.

A ``Vendor`` is what the entry point ``vllm_fl.devices`` names, and says whether the chip is here.
Its platform holds a ``Device``, which computes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from vllm_fl._errors import SetupError

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

__all__ = ["Device", "Facts", "Finding", "SetupError", "Transport", "Vendor"]


@dataclass
class Facts:
    """What ``vllm-fl doctor`` has found out about an installation."""

    versions: dict[str, str | None]
    variables: dict[str, str]
    defaults: list[dict[str, Any]]
    """The variables of other programs that we set."""

    devices: dict[str, str]
    """For each installed device package: whether its hardware is here, or how it is broken."""

    other_platform_plugins: list[str]
    patches: list[dict[str, Any]]
    reason: str
    """Why we drive vLLM, or do not."""

    refused: bool
    # The child process fills in the remaining fields, as far as it gets.
    stage: str | None = "start Python"
    """What the probe was doing when it failed; ``None`` if it finished."""

    error: str = ""
    hardware: dict[str, Any] = field(default_factory=dict)
    """What the vendors' own probes found."""

    platform: str | None = None
    ours: bool = False
    """Whether that platform is one of vllm-fl's."""

    device: str | None = None
    dtypes: list[str] = field(default_factory=list)
    """The dtypes that ``--dtype auto`` may pick on the device, the preferred one first."""
    applied_defaults: dict[str, str] = field(default_factory=dict)
    """Those of ``defaults`` that are in effect here once the platform is set up."""
    operators: dict[str, str] = field(default_factory=dict)
    missing_patches: list[str] = field(default_factory=list)
    """A message for each failed patch, and for each feature that lacks a patch that it needs."""


class Finding(NamedTuple):
    """An installation problem that ``vllm-fl doctor`` reports, with its remedy."""

    kind: str
    problem: str
    remedy: str


class Device(ABC):
    """A kind of device as the platform and the worker use it: dtypes, streams, memory, kernels."""

    type: str
    """torch's device type, such as ``"npu"``."""

    dispatch_key: str
    collectives: str
    """The ``torch.distributed`` backend."""

    vendor_kernels: str | None = None
    """The module of its ``vendor`` back end, whose ``load()`` lists the kernels."""

    reference_kernels: str | None = None
    """A module named ``reference`` with faster torch versions of some operators, if it has one."""

    one_per_worker = True
    """Whether each worker needs a device of its own. False where a machine's workers share it."""

    memory_is_profiled = True
    """Whether vLLM sizes the KV cache from what its profiling run leaves free."""

    recaptures = False
    """Whether it captures its graphs again after memory has moved, as it does in a sleep."""

    expands_weights = False
    """Whether a quantized weight that only the reference takes is dequantized once, as it loads."""

    @property
    @abstractmethod
    def module(self) -> Any:
        """The device's counterpart of ``torch.cuda``: streams, events and memory statistics."""

    @abstractmethod
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes that ``dtype=auto`` may pick, the preferred one first."""

    @abstractmethod
    def name(self, index: int = 0) -> str:
        """The chip's model name. Kernel trials are cached under it."""

    @abstractmethod
    def activate(self, index: int, vllm_config: VllmConfig) -> torch.device:
        """Bind this process to the device that torch numbers ``index``."""

    def after_loading(self, model: torch.nn.Module, vllm_config: VllmConfig) -> None:  # noqa: B027
        """Called once the weights are loaded and the kernels are chosen."""

    def has_graphs(self, model: torch.nn.Module, vllm_config: VllmConfig) -> bool:
        """Whether an engine that has served some requests replays its decode steps from graphs."""
        return bool(vllm_config.compilation_config.cudagraph_mode.name != "NONE")

    def running_model(self) -> AbstractContextManager[None]:
        """A context manager that is entered while the worker loads the model, or runs it."""
        return nullcontext()

    def writing_weights(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        """A context manager that is entered around each later change to the weights."""
        return nullcontext()

    def release(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Free the storage of these tensors for sleep mode. No two of them share a storage.

        Returns a function that allocates it again, for all their views, with undefined contents.
        That function may be called again after it has failed.
        """
        shapes = [_dense_shape(tensor) for tensor in tensors]
        for tensor in tensors:
            tensor.untyped_storage().resize_(0)
        self.module.empty_cache()

        def take_again() -> None:
            # Resize the tensor, not its storage: some devices pick a format by the shape.
            for tensor, shape in zip(tensors, shapes, strict=True):
                tensor.as_strided((0,), (1,), 0).resize_(shape)

        return take_again

    def cache_share(self) -> float:
        """The fraction of the memory that profiling leaves free which goes to the KV cache."""
        return 1.0

    def kv_cache_bytes(self, vllm_config: VllmConfig) -> int:
        """The size of the KV cache, where memory is not profiled."""
        raise NotImplementedError(f"{type(self).__name__} must say how large its KV cache is")

    def block_size(self, head_size: int) -> int:
        """The platform's KV cache block size, for the commands that test attention."""
        return 16

    def layer_operators(self) -> tuple[str, ...]:
        """Which of ``attention``, ``latent_attention`` and ``linear`` go through the dispatcher."""
        return ("attention", "linear")

    def runs_triton(self) -> bool:
        """Whether FlagGems' kernels can run on it."""
        return False

    def run_trial(self, trial: Callable[[], Any]) -> Any:
        """Run a kernel trial.

        Override it to use another process, if a faulty kernel could end this one.
        """
        return trial()

    def self_tests(self) -> Iterator[tuple[Any, str]]:
        """Extra checks for ``selftest``.

        Each is a ``Spec``, and the name of the module whose ``disagreement`` runs it.
        """
        return iter(())


def _dense_shape(tensor: torch.Tensor) -> list[int]:
    """Return the shape of a contiguous tensor that fills this tensor's whole storage."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return [tensor.shape[dim] for dim in by_stride] if tensor.numel() == count else [count]


@dataclass(frozen=True)
class Transport:
    """A device's own weight transfer backend. Both classes are given as ``module:Class``."""

    stands_for: Literal["nccl", "ipc"]
    """The backend of vLLM's that selects this one on the device."""

    name: str
    """The backend's own name, such as ``hccl``."""

    engine: str
    carrier: str
    """The class that moves the bytes.

    The trainer loads it too, so its module must not need vLLM.
    """


class Vendor(ABC):
    """A kind of device, described without importing torch or vLLM.

    Every vLLM process loads every installed vendor, so keep its module's imports light.
    """

    priority: ClassVar[int] = 10
    """Of the devices that are present, the highest is chosen. Ours have 2, 1 and 0."""

    cuda_compatible: ClassVar[bool] = False
    """Whether ``torch.cuda``, CUDA graphs, NCCL and Triton work on it as vLLM calls them."""

    stock_platform: ClassVar[str | None] = None
    """vLLM's own platform for this hardware, if that needs vLLM's compiled kernels."""

    patch_set: ClassVar[str | None] = None
    """An entry point in ``patchkit.sets``, applied after our set when this device is chosen."""

    own_stand_ins: ClassVar[bool] = False
    """Whether its own patch set redirects ``torch.cuda``, instead of the ``device.*`` patches."""

    variables: ClassVar[tuple[str, ...]] = ()
    """Environment variables for ``doctor`` to show. Name none that holds a secret."""

    transports: ClassVar[tuple[Transport, ...]] = ()
    """Its weight transfer backends. Without any, new weights arrive through host memory."""

    facts: ClassVar[Mapping[str, Any]] = {}
    """What ``probe`` may report, with the value that means "not found"."""

    def __init__(self, name: str) -> None:
        self.name = name
        """The entry point's name, which ``VLLM_FL_PLATFORM`` takes."""

    @abstractmethod
    def platform(self) -> str:
        """The dotted path of its vLLM platform class."""

    @abstractmethod
    def present(self) -> str | None:
        """A clause such as "a Toy chip is present", or ``None`` where it is not."""

    def lack(self) -> str | None:
        """Why the device cannot run here even when it is asked for by name, or ``None``."""
        return None

    def hidden(self) -> str | None:
        """A warning for when the hardware is here, but this process may not use it."""
        return None

    def has_vllm_kernels(self) -> bool:
        """Whether the installed vLLM's compiled kernels run on it."""
        return False

    def versions(self) -> Mapping[str, str | None]:
        """The versions of its software, for ``doctor``.

        When one changes, kernel trials run again.
        """
        return {}

    def probe(self) -> Iterator[dict[str, Any]]:
        """Facts for ``doctor``. It runs in a child process, after torch is imported."""
        return iter(())

    def traps(self, facts: Facts) -> Iterator[Finding]:
        """Installation problems for ``doctor`` to report, whether or not this device was chosen."""
        return iter(())
