"""What can be said of a kind of device without importing torch or vLLM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vllm_fl.device._checkup import Facts, Finding


@dataclass(frozen=True)
class Transport:
    """A device's own way to carry new weights. Both classes are given as ``module:Class``."""

    stands_for: Literal["nccl", "ipc"]
    """vLLM's backend that means this one on the device."""

    name: str
    """A backend name of its own."""

    engine: str
    carrier: str
    """Moves the bytes. The trainer loads it too, so its module must not need vLLM."""


class Vendor(ABC):
    """Every vLLM process loads every installed one, so keep its module's imports light."""

    priority: ClassVar[int] = 10
    """Of the devices that are present, the highest is chosen. Ours have 2, 1 and 0."""

    cuda_compatible: ClassVar[bool] = False
    """Whether ``torch.cuda``, CUDA graphs, NCCL and Triton work on it as vLLM calls them."""

    stock_platform: ClassVar[str | None] = None
    """vLLM's own platform for this hardware, if that needs vLLM's compiled kernels."""

    patch_set: ClassVar[str | None] = None
    """An entry point in ``patchkit.sets``, applied after our set when this device is chosen."""

    own_stand_ins: ClassVar[bool] = False
    """Whether it declares its own stand-ins for ``torch.cuda``, and so gets no ``device.*``."""

    variables: ClassVar[tuple[str, ...]] = ()
    """Environment variables for ``doctor`` to show. Name none that holds a secret."""

    transports: ClassVar[tuple[Transport, ...]] = ()
    """Without any, new weights arrive through the host's memory."""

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
        """Why it cannot run here even when it is asked for by name."""
        return None

    def hidden(self) -> str | None:
        """A warning for when the hardware is here, but this process may not use it."""
        return None

    def has_vllm_kernels(self) -> bool:
        """Whether the installed vLLM's compiled kernels run on it."""
        return False

    def versions(self) -> Mapping[str, str | None]:
        """Of its software, for ``doctor``. A change makes kernels stand trial again."""
        return {}

    def probe(self) -> Iterator[dict[str, Any]]:
        """Facts for ``doctor``. It runs in a child process, after torch is imported."""
        return iter(())

    def traps(self, facts: Facts) -> Iterator[Finding]:
        """What is wrong with the installation, whether or not this device was chosen."""
        return iter(())
