"""A machine with four GPUs that answers questions and computes nothing.

The stand-in is the driver's management library, so vLLM's and torch's own code reads the cards and
``CUDA_VISIBLE_DEVICES``. Tensors stay on the CPU. Call ``install`` before vLLM is imported.
"""

import ctypes
import importlib.machinery
import sys
from typing import NamedTuple

from vllm_fl import _machine
from vllm_fl.devices import cuda


class Card(NamedTuple):
    name: str
    uuid: str
    capability: tuple[int, int]
    memory: int


# All different, so that an answer about the wrong one shows.
CARDS = [
    Card("NVIDIA H100 80GB HBM3", "GPU-a0c1e7f2-0000-4000-8000-000000000000", (9, 0), 80 << 30),
    Card("NVIDIA A100-SXM4-40GB", "GPU-a15b93d4-1111-4000-8000-000000000001", (8, 0), 40 << 30),
    Card("NVIDIA L40S", "GPU-b27e0c66-2222-4000-8000-000000000002", (8, 9), 48 << 30),
    Card("NVIDIA A10", "GPU-c3d4f8a9-3333-4000-8000-000000000003", (8, 6), 24 << 30),
]
MIG = "MIG-5e1f0a7b-2222-4000-8000-00000000000f"
"""A part of card 2."""

selected = []
"""Each index that this process made its current device."""

_FOUND, _INVALID, _NOT_FOUND = 0, 2, 6
_MIG_HANDLE = 100


def _index(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 1


def _give(reference, value):
    reference._obj.value = value
    return _FOUND


def _give_handle(reference, index):
    ctypes.c_void_p.from_buffer(reference._obj).value = index + 1
    return _FOUND


class _NVML:
    """The C interface: a status comes back, and answers go through pointers."""

    def nvmlInit(self, *flags):
        return _FOUND

    nvmlInitWithFlags = nvmlShutdown = nvmlInit

    def nvmlDeviceGetCount_v2(self, count):
        return _give(count, len(CARDS))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        index = getattr(index, "value", index)
        return _give_handle(handle, index) if index < len(CARDS) else _INVALID

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        known = {card.uuid: index for index, card in enumerate(CARDS)} | {MIG: _MIG_HANDLE}
        index = known.get(uuid.value.decode())
        return _NOT_FOUND if index is None else _give_handle(handle, index)

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, part, handle):
        return _give_handle(handle, 2) if _index(part) == _MIG_HANDLE else _INVALID

    def nvmlDeviceGetIndex(self, handle, index):
        return _give(index, _index(handle)) if _index(handle) < len(CARDS) else _INVALID

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = CARDS[_index(handle)].name.encode()
        return _FOUND

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = CARDS[_index(handle)].uuid.encode()
        return _FOUND

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = CARDS[_index(handle)].capability
        return _FOUND

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory._obj.total = memory._obj.free = CARDS[_index(handle)].memory
        return _FOUND


class _Library(ctypes.CDLL):
    def __new__(cls, name, *args, **kwargs):
        return _NVML() if name == "libnvidia-ml.so.1" else super().__new__(cls)


class _Extensions:
    """vLLM's compiled modules need the real driver, so they are empty or missing."""

    def __init__(self, present):
        self._present = present
        folder = _machine.package_folder("vllm")
        self._names = {
            ".".join(path.relative_to(folder.parent).parts).partition(".abi3")[0]
            for path in folder.rglob("*.abi3.so")
        }

    def find_spec(self, name, path, target=None):
        if name not in self._names:
            return None
        if not self._present:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        pass


class Stream:
    def __init__(self, *args, **kwargs): ...
    def wait_stream(self, other): ...


def install(kernels):
    """``kernels`` chooses between vLLM's full wheel and one built without them."""
    assert "vllm" not in sys.modules
    ctypes.CDLL = _Library
    sys.meta_path.insert(0, _Extensions(kernels))
    cuda.has_gpu = lambda: True
    _machine.vllm_has_kernels = lambda: kernels

    import torch
    import triton.backends

    def select(device):
        selected.append(torch.cuda._get_device_index(device))

    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    torch.cuda.set_device = torch.accelerator.set_device_index = select
    # From vLLM 0.36 a worker moves to a stream of its own as it starts.
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = Stream
    torch.cuda.set_stream = lambda stream: None
    torch.accelerator.device_count = torch.cuda.device_count
    if kernels:  # vLLM asks these as it imports its quantized layers
        for name in ("block_fp8", "fp8", "fp4"):
            setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: False)
        torch.ops._C.cutlass_group_gemm_supported = lambda capability: False
