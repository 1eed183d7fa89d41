"""The features that need vLLM's own kernels. Each is refused by name, with what to do."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from vllm_fl._errors import UnsupportedFeatureError
from vllm_fl.support import releases
from vllm_fl.support.releases import setting

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.selector import AttentionSelectorConfig

OTHER_MODEL = "Take a model from docs/census.md, or vLLM's full CUDA wheel on an NVIDIA GPU"
OTHER_SCHEME = "Take a checkpoint in a scheme from docs/quantization.md, or an unquantized one"
_OFF = (None, False)


class _Feature(NamedTuple):
    name: str
    """The feature's name in a message. ``{}`` stands for the setting's value."""

    setting: str
    """Its path in vLLM's configuration."""

    flag: str | None
    """What turns it on; ``None`` where the model does."""

    releases: str = ""
    """The vLLM releases that have the setting."""

    off: tuple[object, ...] = _OFF


def _parallel(kind: str) -> _Feature:
    path = f"parallel_config.{kind.replace(' ', '_')}_parallel_size"
    return _flag(f"{kind} parallelism", path, off=(None, 1))


def _flag(name: str, path: str, releases: str = "", off: tuple[object, ...] = _OFF) -> _Feature:
    return _Feature(name, path, f"--{path.rpartition('.')[2].replace('_', '-')}", releases, off)


_TRANSPORT = "VLLM_PP_TRANSPORT"
_PLAIN_ALL2ALL = (None, "auto", "naive", "allgather_reducescatter")
_PLAIN_STATES = ("auto", "float32", "float16", "bfloat16")
_ROUTED, _QUANTIZED_CACHE = "returning routed experts", "a quantized KV cache"

FEATURES = (
    _Feature(
        "encoder-decoder models, as for speech to text", "model_config.is_encoder_decoder", None
    ),
    _flag("prompt embeddings", "model_config.enable_prompt_embeds"),
    _flag(_ROUTED, "model_config.enable_return_routed_experts", ">=0.14,<0.31"),
    _flag(_ROUTED, "aux_output_config.enable_return_routed_experts", ">=0.31"),
    _flag("returning the sampling mask", "model_config.return_sampling_mask", ">=0.28"),
    _flag("float64 Gumbel noise", "model_config.use_fp64_gumbel", ">=0.22"),
    _Feature("diffusion models", "diffusion_config", None, ">=0.24"),
    _flag("watermarking", "watermark_config", ">=0.30"),
    _Feature(_QUANTIZED_CACHE, "cache_config.cache_dtype", "--kv-cache-dtype", off=("auto",)),
    _Feature(
        _QUANTIZED_CACHE, "cache_config.sliding_window_cache_dtype", "--kv-cache-dtype", ">=0.36"
    ),
    _flag("a quantized recurrent state", "cache_config.mamba_ssm_cache_dtype", off=_PLAIN_STATES),
    _flag("KV offloading", "cache_config.kv_offloading_size"),
    _flag("fast prefill with shared KV", "cache_config.kv_sharing_fast_prefill"),
    _flag("replaying recurrent states", "cache_config.use_replayssm", ">=0.27"),
    _flag("weight offloading", "cache_config.cpu_offload_gb", "<0.18"),
    _flag("weight offloading", "offload_config.uva.cpu_offload_gb", ">=0.17"),
    _flag("weight offloading", "offload_config.prefetch.offload_group_size", ">=0.17"),
    _flag("KV transfer", "kv_transfer_config"),
    _flag("encoder cache transfer", "ec_transfer_config"),
    _flag("copying weights between engines", "model_share_config", ">=0.36"),
    *map(_parallel, ("decode context", "prefill context")),
    _flag("dual batch overlap", "parallel_config.enable_dbo"),
    _flag("microbatches", "parallel_config.ubatch_size", ">=0.14", (None, 0, 1)),
    _flag("expert load balancing (EPLB)", "parallel_config.enable_eplb"),
    _flag("elastic scaling", "parallel_config.enable_elastic_ep", ">=0.17"),
    _flag("fault tolerance", "parallel_config.enable_fault_tolerance", ">=0.27"),
    _flag("the all2all back end {}", "parallel_config.all2all_backend", off=_PLAIN_ALL2ALL),
    _flag("batch-sharded sampling", "parallel_config.enable_batch_sharded_sampling", ">=0.29"),
)

_ATTENTION_FEATURES = (
    ("non-causal decoder attention", "use_non_causal", ">=0.20"),
    ("reference sliding-window attention", "use_rswa", ">=0.30"),
)


def check_config(vllm_config: VllmConfig, device: str) -> None:
    """Raise ``UnsupportedFeatureError`` if the configuration turns on one of ``FEATURES``."""
    values = {each: setting(vllm_config, each.setting, each.releases) for each in FEATURES}
    _refuse_used(values, vllm_config.parallel_config.pipeline_parallel_size, device)
    _check_rotation(vllm_config, device)


def _check_rotation(vllm_config: VllmConfig, device: str) -> None:
    """Refuse what expects a model's own hidden states, if ModelSlim's QuaRot has rotated them."""
    model, drafts = vllm_config.model_config, vllm_config.speculative_config
    config = getattr(getattr(model, "hf_config", None), "quantization_config", None)
    if not isinstance(config, dict) or not (
        config.get("is_rotated") or config.get("rotates_for_mtp")
    ):
        return
    method = drafts.method if drafts else ""
    features = {
        "LoRA": vllm_config.lora_config,
        "pooling": model.runner_type == "pooling",
        "EAGLE": method.startswith("eagle"),
        "MTP": method == "mtp" and config.get("rotates_for_mtp"),
    }
    used = [
        f"{name} on a checkpoint that QuaRot has rotated" for name, on in features.items() if on
    ]
    refuse(used, device, "Take a checkpoint without a rotation")


def check_arguments(arguments: EngineArgs, device: str) -> None:
    """The same check on the parallel options of ``EngineArgs``, before vLLM validates them."""
    names = {each: each.setting.removeprefix("parallel_config.") for each in FEATURES}
    values = {e: getattr(arguments, name, None) for e, name in names.items() if name != e.setting}
    _refuse_used(values, arguments.pipeline_parallel_size, device)


def _refuse_used(values: dict[_Feature, object], stages: int, device: str) -> None:
    used = [each for each, value in values.items() if value not in each.off]
    refuse([each.name for each in used if not each.flag], device)
    flags = " and ".join(dict.fromkeys(str(each.flag) for each in used))
    refuse([each.name.format(values[each]) for each in used], device, f"Leave out {flags}")
    if stages > 1 and os.environ.get(_TRANSPORT) == "copy_engine":
        refuse(["copy engines between pipeline stages"], device, f"Unset {_TRANSPORT}")


def check_attention(selector: AttentionSelectorConfig, device: str) -> None:
    """Refuse the kinds of attention that our backend lacks."""
    used = [name for name, *where in _ATTENTION_FEATURES if setting(selector, *where)]
    if selector.use_sparse and not releases.is_in(">=0.35"):
        used.append("sparse attention")
    refuse(used, device)


def refuse(features: list[str], device: str, advice: str = OTHER_MODEL) -> None:
    """Raise ``UnsupportedFeatureError`` for these features, unless the list is empty."""
    if features:
        raise refusal(features, device, advice)


def refusal(features: list[str], device: str, advice: str = OTHER_MODEL) -> UnsupportedFeatureError:
    """Return the error that names unsupported features and says what to do."""
    names = "; ".join(dict.fromkeys(features))
    return UnsupportedFeatureError(f"vllm-fl cannot run this on {device} yet: {names}. {advice}.")


MOST_DRAFTS = 32
"""The most speculative tokens. The Triton fallbacks look this far back for a row's drafts."""

_METHODS = ("ngram", "eagle", "eagle3", "mtp")
_SPECULATORS = ("NgramGPUSpeculator", "EagleSpeculator", "MTPSpeculator")
# For each setting: the releases that have it, and the values beside None that we serve.
_USUAL: dict[str, tuple[str, tuple[object, ...]]] = {
    "rejection_sample_method": (">=0.18", ("standard", "strict")),
    "draft_sample_method": (">=0.21", ("greedy",)),
    "draft_temperature_scale": (">=0.36", (0,)),
    "parallel_drafting": (">=0.16", (False,)),
    "enable_adaptive_verification": (">=0.28", (False,)),
    "draft_lm_head_quantization": (">=0.33", ()),
    "attention_backend": (">=0.21", ()),
    "kv_cache_dtype": (">=0.26", ("auto",)),
}


def check_speculative_config(vllm_config: VllmConfig, device: str) -> None:
    """Refuse the forms of speculative decoding that need vLLM's own kernels."""
    if (drafts := vllm_config.speculative_config) is None:
        return
    if not _is_covered(drafts):
        advice = f"Take one of the methods {', '.join(_METHODS)}, with a head of one module"
        refuse([f"speculative decoding by {drafts.method}"], device, advice)
    if drafts.num_speculative_tokens > MOST_DRAFTS:
        advice = f"Set num_speculative_tokens to {MOST_DRAFTS} or less"
        refuse([f"{drafts.num_speculative_tokens} drafts a step"], device, advice)
    unusual = [
        name
        for name, (where, usual) in _USUAL.items()
        if setting(drafts, name, where) not in (None, *usual)
    ]
    if _branches(str(setting(drafts, "speculative_token_tree", "<0.21"))):
        unusual.append("speculative_token_tree")
    refuse(
        [f"speculative decoding with {name}={getattr(drafts, name)}" for name in unusual],
        device,
        f"Leave {' and '.join(unusual)} out of --speculative-config",
    )
    model = vllm_config.model_config
    is_recurrent = model.is_hybrid or model.is_attention_free
    beside = {
        "recurrent layers on this vLLM": is_recurrent and releases.has_v1_runner(),
        "a pipeline on this vLLM": releases.is_v1_pipeline(vllm_config),  # it would hang
        "--enable-trace-replay": setting(model, "enable_trace_replay", ">=0.29"),
    }
    used = [f"speculative decoding for {name}" for name, is_on in beside.items() if is_on]
    refuse(used, device, "Leave out --speculative-config")


def _is_covered(drafts: SpeculativeConfig) -> bool:
    if releases.has_v1_runner():
        return bool(drafts.method in _METHODS or drafts.method.endswith("_mtp"))
    speculator = drafts.speculator_config.speculator_class  # patchkit: ignore[attribute]
    return str(speculator).rpartition(".")[2] in _SPECULATORS


def _branches(tree: str) -> bool:
    """Whether a speculative token tree branches. vLLM writes a plain chain with only zeros."""
    return any(character in "123456789" for character in tree)
