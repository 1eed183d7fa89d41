"""Features that need vLLM's own kernels, refused by name before any weight loads."""

from __future__ import annotations

from typing import Any

from vllm_fl._errors import UnsupportedFeatureError

# A feature is in use when its setting is none of these. A release may lack the setting.
_OFF = (None, False)
_SINGLE = (None, 1)

_CONFIG_FEATURES: tuple[tuple[str, str, tuple[object, ...]], ...] = (
    ("speculative decoding", "speculative_config", _OFF),
    ("quantization", "model_config.quantization", _OFF),
    ("sleep mode (--enable-sleep-mode)", "model_config.enable_sleep_mode", _OFF),
    ("encoder-decoder models", "model_config.is_encoder_decoder", _OFF),
    ("prompt embeddings (--enable-prompt-embeds)", "model_config.enable_prompt_embeds", _OFF),
    ("returning routed experts", "model_config.enable_return_routed_experts", _OFF),
    ("returning the sampling mask", "model_config.return_sampling_mask", _OFF),
    ("float64 Gumbel noise (--use-fp64-gumbel)", "model_config.use_fp64_gumbel", _OFF),
    ("diffusion models", "diffusion_config", _OFF),
    ("watermarking", "watermark_config", _OFF),
    ("a quantized KV cache (--kv-cache-dtype)", "cache_config.cache_dtype", ("auto",)),
    ("KV offloading (--kv-offloading-size)", "cache_config.kv_offloading_size", _OFF),
    ("fast prefill with shared KV", "cache_config.kv_sharing_fast_prefill", _OFF),
    ("weight offloading (--cpu-offload-gb)", "cache_config.cpu_offload_gb", _OFF),
    ("weight offloading (--cpu-offload-gb)", "offload_config.uva.cpu_offload_gb", _OFF),
    ("weight offloading", "offload_config.prefetch.offload_group_size", _OFF),
    ("KV transfer (--kv-transfer-config)", "kv_transfer_config", _OFF),
    ("encoder cache transfer (--ec-transfer-config)", "ec_transfer_config", _OFF),
    ("pipeline parallelism", "parallel_config.pipeline_parallel_size", _SINGLE),
    ("data parallelism", "parallel_config.data_parallel_size", _SINGLE),
    ("decode context parallelism", "parallel_config.decode_context_parallel_size", _SINGLE),
    ("prefill context parallelism", "parallel_config.prefill_context_parallel_size", _SINGLE),
    ("expert parallelism", "parallel_config.enable_expert_parallel", _OFF),
    ("dual batch overlap (--enable-dbo)", "parallel_config.enable_dbo", _OFF),
    ("batch-sharded sampling", "parallel_config.enable_batch_sharded_sampling", _OFF),
)

_ATTENTION_FEATURES = (
    ("sparse attention", "use_sparse"),
    ("non-causal decoder attention", "use_non_causal"),
    ("reference sliding-window attention", "use_rswa"),
    ("batch invariance (VLLM_BATCH_INVARIANT)", "use_batch_invariant"),
)


def check_config(vllm_config: Any, device: str) -> None:
    used = [name for name, path, off in _CONFIG_FEATURES if _setting(vllm_config, path) not in off]
    refuse(used, device)


def check_attention(selector: Any, device: str) -> None:
    used = [name for name, flag in _ATTENTION_FEATURES if getattr(selector, flag, False)]
    refuse(used, device)


def refuse(features: list[str], device: str) -> None:
    if features:
        names = "; ".join(dict.fromkeys(features))
        raise UnsupportedFeatureError(f"vllm-fl cannot run this on {device} yet: {names}.")


def _setting(config: Any, path: str) -> object:
    for name in path.split("."):
        config = getattr(config, name, None)
    return config
