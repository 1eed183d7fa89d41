"""The platform for a device on which none of vLLM's compiled kernels exist."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import PlatformEnum

from vllm_fl import settings
from vllm_fl._log import info_once
from vllm_fl.compat.engine import is_unset
from vllm_fl.layers import quantization
from vllm_fl.platforms.base import FLPlatform
from vllm_fl.support import releases, unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig


class PortablePlatform(FLPlatform):
    """A platform for a device without vLLM's kernels.

    A subclass needs to set only ``fl_device``.
    """

    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    attention_backend = "vllm_fl.layers.attention.TorchAttentionBackend"
    attention_backend_name = "CUSTOM"
    latent_attention_backend: str | None = "vllm_fl.layers.mla.MLABackend"
    """With ``None``, a model with MLA runs on plain attention."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if device := getattr(cls, "fl_device", None):
            cls.device_name = cls.device_type = device.type
            cls.dispatch_key, cls.dist_backend = device.dispatch_key, device.collectives

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return self.fl_device.dtypes()

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if cls.latent_attention_backend is None:
            settings.NO_MLA.apply()
        settings.NO_DLPACK_BUILD.apply()
        releases.prefer_v1_runner()
        super().pre_register_and_update(parser)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if releases.is_v1_pipeline(vllm_config):
            # With async scheduling, Model Runner V1's earlier pipeline stages can lose the rest of
            # a partly prefilled prompt.
            vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.cache_config.block_size is None:
            vllm_config.cache_config.block_size = 16
        if vllm_config.compilation_config.compile_sizes is None:
            # vLLM sets this only along with CUDA graph sizes, but compiled code needs a list.
            vllm_config.compilation_config.compile_sizes = []
        passes = vllm_config.compilation_config.pass_config
        for name in _KERNEL_FUSIONS:
            if hasattr(passes, name):
                setattr(passes, name, False)
        if (model := vllm_config.model_config) is None:
            return
        unsupported.check_config(vllm_config, cls.device_name)
        quantization.refuse_online(model)
        unsupported.check_speculative_config(vllm_config, cls.device_name)
        if vllm_config.compilation_config.mode:
            # These features plan each step on the host, outside a custom op, so torch.compile would
            # bake one step's plan into the graph.
            planned = {
                "LoRA": vllm_config.lora_config and cls.get_punica_wrapper() == _PUNICA_WRAPPER,
                "sparse attention": hasattr(model.hf_text_config, "index_topk"),
            }
            used = [f"{name} with torch.compile" for name, is_on in planned.items() if is_on]
            unsupported.refuse(used, cls.device_name, "Leave out --compilation-config and -O")
        if hasattr(model, "disable_cascade_attn"):
            model.disable_cascade_attn = True  # gone from 0.35
        cache, scheduler = vllm_config.cache_config, vllm_config.scheduler_config
        if scheduler.is_multimodal_model and model.is_mm_prefix_lm:
            scheduler.disable_chunked_mm_input = True  # an image's tokens all see each other
        if cache.enable_prefix_caching and cache.mamba_block_size == model.max_model_len:
            # Older releases copy block_size before we have set it, and so use max_model_len.
            cache.mamba_block_size = cache.block_size
        if model.is_deepseek_mla and not model.use_mla:
            info_once(
                f"{settings.NO_MLA.name} is on, so this model runs on plain attention; "
                "its KV cache takes more memory per token"
            )

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        if selected_backend is not None and selected_backend.name != cls.attention_backend_name:
            backend = f"the attention backend {selected_backend.name}"
            unsupported.refuse([backend], cls.device_name, "Leave out --attention-backend")
        unsupported.check_attention(attn_selector_config, cls.device_name)
        if not attn_selector_config.use_mla:
            return cls.attention_backend
        if cls.latent_attention_backend is None:
            unsupported.refuse(["MLA"], cls.device_name, f"Unset {settings.NO_MLA.name}")
        return str(cls.latent_attention_backend)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return _PUNICA_WRAPPER

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_fl.distributed.communicator.Communicator"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Allow attention layers to share a layer index, since KV caches are bound by name."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.fl_device.name(device_id)

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        cls.fl_device.module.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        cls.fl_device.module.manual_seed_all(seed)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        # Host memory needs no pinning.
        return cls.fl_device.type != "cpu" and bool(super().is_pin_memory_available())

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        module = cls.fl_device.module
        module.reset_peak_memory_stats(device)
        return float(module.max_memory_allocated(device))

    @classmethod
    def mem_get_info(cls, device: Any = None) -> tuple[int, int]:
        free, total = cls.fl_device.module.mem_get_info(device)
        return free, total

    @classmethod
    def current_stream(cls, device: Any = None) -> Any:
        return cls.fl_device.module.current_stream(device)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        """Run eagerly unless compilation was asked for: it adds minutes to the start."""
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        if is_unset(compilation.mode) and vllm_config.optimization_level == _DEFAULT_LEVEL:
            compilation.mode = CompilationMode.NONE
        if is_unset(compilation.cudagraph_mode) and not cls.support_static_graph_mode():
            compilation.cudagraph_mode = CUDAGraphMode.NONE
        if hasattr(getattr(vllm_config, "kernel_config", None), "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False


_PUNICA_WRAPPER = "vllm_fl.layers.lora.TorchPunicaWrapper"
_DEFAULT_LEVEL = 2
# Some compile options turn these passes on, but vLLM imports them only beside its own kernels.
_KERNEL_FUSIONS = ("fuse_norm_quant", "fuse_act_quant", "fuse_rope_kvcache_cat_mla")
