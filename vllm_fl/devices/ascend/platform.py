"""The vLLM platform for Ascend NPUs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from vllm_fl import settings
from vllm_fl._errors import SetupError
from vllm_fl._log import info_once
from vllm_fl.devices.ascend import chips
from vllm_fl.devices.ascend.chips import VISIBLE
from vllm_fl.devices.ascend.device import NPU
from vllm_fl.platforms.portable import PortablePlatform
from vllm_fl.support import releases, unsupported
from vllm_fl.support.releases import setting

if TYPE_CHECKING:
    from vllm.config import CacheConfig, ModelConfig, VllmConfig


class NPUPlatform(PortablePlatform):
    """The platform for Ascend: it chooses the block size, and refuses what the chip cannot run."""

    fl_device = NPU()
    attention_backend = "vllm_fl.devices.ascend.graph_runner.AscendAttentionBackend"
    ray_device_key = "NPU"
    device_control_env_var = VISIBLE
    ray_noset_device_env_vars: ClassVar[list[str]] = [f"RAY_EXPERIMENTAL_NOSET_{VISIBLE}"]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:
            chips.current()  # without a usable NPU, stop here and say so
        super().pre_register_and_update(parser)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        is_eager = _why_eager(vllm_config) is not None
        compilation.cudagraph_mode = CUDAGraphMode["NONE" if is_eager else "FULL_DECODE_ONLY"]
        if getattr(compilation, "cudagraph_mm_encoder", False):
            compilation.cudagraph_mm_encoder = False
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return not releases.has_v1_runner()

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        choices = []
        if (model := vllm_config.model_config) is not None:
            cls.check_if_supports_dtype(model.dtype)
            if model.max_model_len > (longest := cls.check_max_model_len(model.max_model_len)):
                feature = f"positions past {longest}, whose rotary angles it gets wrong"
                advice = f"Leave out --max-model-len, or pass at most {longest}"
                unsupported.refuse([feature], f"Ascend {chips.P310.family}", advice)
            _choose_block_size(vllm_config.cache_config, model.get_head_size())
            choices = _describe(model, vllm_config.cache_config.block_size)
            if reason := _why_eager(vllm_config):
                choices.append(f"runs eagerly, without graphs: {reason}")
        if not _allows_async_scheduling():
            vllm_config.scheduler_config.async_scheduling = False
        super().check_and_update_config(vllm_config)
        if chips.current().fractal and setting(
            vllm_config.cache_config, "prefix_match_unit", ">=0.26"
        ):
            # This option makes vLLM copy blocks, but here its KV cache is only meta tensors.
            chip = f"Ascend {chips.current().family}"
            unsupported.refuse(["--prefix-match-unit"], chip, "Leave it out")
        if chips.current() is chips.P310 and vllm_config.parallel_config.pipeline_parallel_size > 1:
            advice = "Leave out --pipeline-parallel-size: its HCCL cannot send to one rank"
            unsupported.refuse(["pipeline parallelism"], f"Ascend {chips.P310.family}", advice)
        if chips.npu().is_initialized():  # a fork would hang; vLLM checks only for CUDA
            os.environ[settings.SPAWN.name] = settings.SPAWN.value
        # The engine's process checks the same configuration again.
        if choices and not vllm_config.additional_config.get(_LOGGED):
            vllm_config.additional_config[_LOGGED] = True
            for choice in choices:
                info_once(f"Ascend {chips.current().family}: {choice}")

    @classmethod
    def check_max_model_len(cls, max_model_len: int) -> int:
        """Return the default context length, which on the 310P is at most 65,504."""
        is_limited = chips.current() is chips.P310
        return min(max_model_len, _LAST_ANGLE) if is_limited else max_model_len

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Let vLLM raise our block size to a multiple, but not choose its own."""
        cache = vllm_config.cache_config
        asked = cache.user_specified_block_size  # patchkit: ignore[attribute] Called from 0.18.
        cache.user_specified_block_size = True
        try:
            super().update_block_size_for_backend(vllm_config)
        finally:
            cache.user_specified_block_size = asked

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        if dtype not in cls.fl_device.dtypes():
            raise SetupError(
                f"{cls.fl_device.name()} cannot compute in {str(dtype).removeprefix('torch.')}; "
                "pass --dtype float16, or leave --dtype out."
            )

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return chips.soc_name()

    @classmethod
    def get_device_uuid(cls, device_id: int = 0) -> str:
        return str(chips.npu().get_device_properties(device_id).uuid)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        if not chips.npu().is_initialized():
            # vLLM asks in the front end, to pick default batch sizes, and does without an answer.
            # Starting the runtime there would hold memory on the first NPU for good.
            raise NotImplementedError("an NPU's memory is known only to the process that uses it")
        # Ignore device_id: the NPUs are alike, and asking about another would initialize it too.
        return int(chips.npu().get_device_properties(chips.npu().current_device()).total_memory)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return int(getattr(chips.npu().get_device_properties(device_id), "cube_core_num", 1))

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return True


_LOGGED = "fl_ascend_logged"
_LAST_ANGLE = 65_504  # the 310P promises no sine or cosine beyond it


def resolve_auto_dtype(
    original: Callable[..., torch.dtype], model_type: str, *args: Any, **kwargs: Any
) -> torch.dtype:
    """Hook for ``_resolve_auto_dtype``: on the 310P, refuses a model that overflows float16.

    Those are the models for which vLLM picks float32.
    """
    dtype = original(model_type, *args, **kwargs)
    if dtype is torch.float32 and chips.current() is chips.P310:
        feature = f"{model_type}, which overflows the float16 that this chip multiplies in"
        unsupported.refuse([feature], f"Ascend {chips.P310.family}", "Take another model or chip")
    return dtype


def _allows_async_scheduling() -> bool:
    """Whether async scheduling is safe.

    Model Runner V1's device copies have gone wrong on a 310P.
    """
    return chips.current() is not chips.P310 or not releases.has_v1_runner()


def _why_eager(vllm_config: VllmConfig) -> str | None:
    """Return why this configuration has no decode graphs, or ``None``."""
    from vllm.config import CUDAGraphMode

    model, parallel, chip = vllm_config.model_config, vllm_config.parallel_config, chips.current()
    if model is None or model.enforce_eager or vllm_config.optimization_level == 0:
        return "as was asked"
    variable = os.environ.get
    reasons = {
        "they need Model Runner V2, from vLLM 0.34": releases.has_v1_runner(),
        "this profile has no vendor operators": chip is chips.CAREFUL,
        "this chip needs CANN 9.0 for them": chip is chips.P310 and not chips.has_cann(9),
        "a pooling model has no decode steps": model.runner_type == "pooling",
        "recurrent layers are planned on the host": model.is_hybrid or model.is_attention_free,
        "MLA is planned on the host": model.use_mla,
        "LoRA is planned on the host": vllm_config.lora_config,
        "drafts make the host wait for the device": vllm_config.speculative_config,
        "they do not cover pipeline or data parallelism": (
            parallel.pipeline_parallel_size * parallel.data_parallel_size > 1
        ),
        "TASK_QUEUE_ENABLE=2 rules them out": variable("TASK_QUEUE_ENABLE") == "2",
        "ASCEND_LAUNCH_BLOCKING=1 rules them out": variable("ASCEND_LAUNCH_BLOCKING") == "1",
        "as was asked": vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _choose_block_size(cache: CacheConfig, head_size: int) -> None:
    chip = chips.current()
    pages = chip.page_sizes(head_size)
    if not getattr(cache, "user_specified_block_size", cache.block_size is not None):
        if not cache.block_size or cache.block_size % pages[0]:  # vLLM may have raised it since
            cache.block_size = pages[0]
    elif not chip.page_size(head_size, cache.block_size):
        raise SetupError(
            f"Ascend {chip.family} cannot use --block-size {cache.block_size} with a head size of "
            f"{head_size}; pass a multiple of {min(pages)}, or leave it out."
        )


def _describe(model: ModelConfig, block_size: int) -> list[str]:
    chip = chips.current()
    name = str(model.dtype).removeprefix("torch.")
    or_more = ", or a multiple that holds a recurrent state" if model.is_hybrid else ""
    has_plain_cache = model.is_hybrid or model.is_attention_free or model.use_mla
    fractal = "weights" if has_plain_cache else "weights, masks and the KV cache"
    choices = {
        f"computes in {name}, since it has no bfloat16": not chip.bfloat16,
        f"keeps the KV cache in blocks of {block_size} tokens{or_more}": True,
        f"keeps {fractal} in FRACTAL_NZ": chip.fractal and name == "float16",
        "emulates broadcast and int64 all-reduce with all-gather": not chip.every_collective,
        "keeps half of the free memory out of the KV cache, for workspace": chip.cache_share < 1,
        "has no async scheduling, so token ids come from the host": not _allows_async_scheduling(),
        "multiplies float32 matrices as float16": chip is chips.P310 and name == "float32",
        f"serves at most {_LAST_ANGLE} positions": (
            chip is chips.P310 and model.max_model_len == _LAST_ANGLE
        ),
    }
    return [choice for choice, applies in choices.items() if applies]
