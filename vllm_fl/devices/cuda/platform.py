"""The platform for NVIDIA GPUs without vLLM's kernels, and the base of both CUDA platforms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.platforms.interface import DeviceCapability, Platform

from vllm_fl._errors import SetupError
from vllm_fl.devices.cuda import VISIBLE
from vllm_fl.devices.cuda import device as cuda
from vllm_fl.devices.cuda.device import card, physical_card
from vllm_fl.platforms.base import FLPlatform
from vllm_fl.platforms.portable import PortablePlatform
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class BaseCUDAPlatform(FLPlatform):
    """What both CUDA platforms share: the device, and UUIDs in ``CUDA_VISIBLE_DEVICES``."""

    fl_device = cuda.CUDA()

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id: str) -> int:
        return cuda.physical_id(device_id)

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        if hasattr(Platform, "device_control_id_to_physical_device_id"):
            return int(super().device_id_to_physical_device_id(device_id))
        return cuda.card(device_id).id  # before 0.24, vLLM reads only numbers there


class CUDAPlatform(BaseCUDAPlatform, PortablePlatform):
    """The platform for NVIDIA GPUs with a vLLM that was built without its kernels."""

    ray_device_key = "GPU"
    device_control_env_var = VISIBLE
    ray_noset_device_env_vars: ClassVar[list[str]] = [f"RAY_EXPERIMENTAL_NOSET_{VISIBLE}"]
    simple_compile_backend = "inductor"
    attention_backend = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    attention_backend_name = "TRITON_ATTN"
    latent_attention_backend = None  # ours plans on the host, which a CUDA graph cannot replay

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        # vLLM would add the data-parallel offset to the GPU index twice: once for a plugin's
        # platform, and once for CUDA.
        if vllm_config.parallel_config.data_parallel_size > 1:
            advice = "Leave out --data-parallel-size, or take vLLM's full CUDA wheel"
            unsupported.refuse(["data parallelism"], cls.device_name, advice)
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"  # it needs only Triton

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Keep vLLM's defaults: torch.compile and CUDA graphs suit this device."""

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*card(device_id).capability)

    # As in vLLM, the next three take a logical device id, and get_device_capability a visible one.
    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return physical_card(cls.device_id_to_physical_device_id(device_id)).name

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        return physical_card(cls.device_id_to_physical_device_id(device_id)).uuid

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return physical_card(cls.device_id_to_physical_device_id(device_id)).memory

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        if dtype not in cls.fl_device.dtypes():
            raise SetupError(f"{card().name} cannot compute in {dtype}; pass --dtype float16.")

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return int(torch.cuda.get_device_properties(device_id).multi_processor_count)

    @classmethod
    def current_stream(cls, device: Any = None) -> Any:
        """Return the current stream, never the default one, since vLLM captures graphs on it."""
        if torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.default_stream(device))
            torch.cuda.set_stream(stream)
        return torch.cuda.current_stream(device)

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True
