"""Mamba and linear attention layers, on devices where vLLM's Triton kernels for them cannot run."""

from dataclasses import replace

from patchkit import Edit, Patch, Ref, Replace
from vllm_fl.guards import off_cuda

from .waivers import ANSWER_IS_OURS, NEVER_RUNS

_MAMBA = "vllm.model_executor.layers.mamba"
_STATE = "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState"
_QWEN = f"{_MAMBA}.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
_ZAYA, _OLD_ZAYA = "vllm.models.zaya.nvidia", "vllm.model_executor.models.zaya:ZayaCCA"
_CORE = "in torch and through our operators, instead of Triton."
_ANY_LAYER = "layer:MambaBase"

_Places = str | tuple[str, ...]


def _patch(
    name: str, target: _Places, change: str | Edit, versions: str, probe: str | None, why: str
) -> Patch:
    """Declare a patch that is needed for any model with a layer of the target's class."""
    places = (target,) if isinstance(target, str) else target
    classes = dict.fromkeys(place.partition(":")[2].partition(".")[0] for place in places)
    return Patch(
        id=f"recurrent.{name}",
        target=target,
        change=change
        if isinstance(change, Edit)
        else Replace(Ref(f"vllm_fl.layers.mamba.{change}")),
        versions=versions,
        phase="worker",
        guard=off_cuda,
        aliases=False,
        needed_for=[f"layer:{each}" for each in classes],
        probe=Ref(f"vllm_fl.probes.models:{probe}") if probe else None,
        why=why,
        remove_when="vLLM lets a platform supply the kernels of recurrent layers.",
    )


def _backend(name: str, layer: str, versions: str, probe: str | None) -> Patch:
    why = "Plans each step from the host's values, and refuses a kind of layer that we lack."
    patch = _patch(name, f"{layer}.get_attn_backend", "backend:backend_of", versions, probe, why)
    return replace(patch, waive=ANSWER_IS_OURS)


def _no_checkpoints(name: str, probe: str, *layers: str) -> Patch:
    places = tuple(f"{layer}.get_cache_checkpoint_alignment" for layer in layers)
    why = "Our layers store no state from the middle of a chunk."
    patch = _patch(f"{name}-checkpoints", places, "backend:no_checkpoints", ">=0.35", probe, why)
    return replace(patch, waive=ANSWER_IS_OURS)


def _no_copy(name: str, target: str, versions: str) -> Patch:
    why = "vLLM copies states between blocks in Triton. Our layers read them where they lie."
    patch = _patch(name, target, "backend:leave_states", versions, "gated_delta_net", why)
    return replace(patch, needed_for=_ANY_LAYER)


PATCHES = [
    _backend("backend", f"{_MAMBA}.abstract:MambaBase", ">=0.13", "mamba2"),
    _backend("qwen-backend", _QWEN, ">=0.36", "gated_delta_net"),
    _backend(
        "olmo-backend",
        f"{_MAMBA}.gdn.olmo_gdn_linear_attn:OlmoHybridGatedDeltaNetAttention",
        ">=0.36",
        None,
    ),
    _patch(
        "gated-delta-net",
        (
            f"{_QWEN}._forward_core",
            f"{_MAMBA}.gdn_linear_attn:GatedDeltaNetAttention._forward_core",
            "vllm.model_executor.models.qwen3_next:Qwen3NextGatedDeltaNet._forward_core",
        ),
        "mixers:gated_delta_net",
        ">=0.13",
        "gated_delta_net",
        f"The linear attention of Qwen3-Next and Qwen3.5, {_CORE}",
    ),
    _patch(
        "mamba2",
        f"{_MAMBA}.mamba_mixer2:MambaMixer2.conv_ssm_forward",
        "mixers:mamba2",
        ">=0.13",
        "mamba2",
        f"Mamba 2's convolution and scan, {_CORE}",
    ),
    _patch(
        "short-convolution",
        f"{_MAMBA}.short_conv:ShortConv.forward_cuda",
        "mixers:short_convolution",
        ">=0.13",
        "short_convolution",
        f"LFM2's gated convolution, {_CORE}",
    ),
    replace(
        _patch(
            "zaya",
            f"{_ZAYA}.cca:ZayaCCA.mix",
            "mixers:zaya_mix",
            ">=0.36",
            "zaya",
            "Zaya's convolutions, delayed values, QK norm and RoPE, in torch instead of Triton.",
        ),
        uses=[f"{_ZAYA}.cca_ops:_cca_qkv_kernel"],
    ),
    replace(
        _patch(
            "zaya-norm",
            f"{_ZAYA}.norm:ZayaResidualScaling.forward",
            "mixers:zaya_scale_and_norm",
            ">=0.36",
            "zaya",
            "Zaya's scaled residual and its RMS norm, in torch instead of Triton.",
        ),
        uses=[f"{_ZAYA}.norm:_scaled_residual_rms_norm_kernel"],
    ),
    replace(
        _patch(
            "zaya-router",
            f"{_ZAYA}.router:ZayaRouter.forward",
            Edit("self.top_k == 1 and router_hidden.dtype != torch.float32", "False"),
            ">=0.36",
            None,
            "In half precision the router would take a Triton kernel, and not its path in torch.",
        ),
        needed_for="layer:ZayaRouter in half precision",
    ),
    _patch(
        "zaya-0-35",
        f"{_OLD_ZAYA}._mix_with_state",
        "mixers:zaya_mix_with_state",
        ">=0.35,<0.36",
        "zaya",
        "Zaya's convolutions and delayed values, on our plan of the step.",
    ),
    _patch(
        "zaya-plan",
        f"{_OLD_ZAYA}.project",
        Edit("isinstance(metadata, ShortConvAttentionMetadata)", "True"),
        ">=0.35,<0.36",
        "zaya",
        "The layer insists on vLLM's plan of the step.",
    ),
    _no_checkpoints("zaya", "zaya", f"{_ZAYA}.cca:ZayaCCA", _OLD_ZAYA),
    _no_checkpoints("mamba2", "mamba2", f"{_MAMBA}.mamba_mixer2:MambaMixer2"),
    _patch(
        "mamba2-checkpoints-0-32",
        f"{_MAMBA}.mamba_mixer2:MambaMixer2.get_kv_cache_spec",
        Edit("isinstance(spec, MambaSpec)", "False"),
        ">=0.32,<0.35",
        "mamba2",
        "Our layers store no state from the middle of a chunk, so the cache must not expect one.",
    ),
    _no_checkpoints("short-convolution", "short_convolution", f"{_MAMBA}.short_conv:ShortConv"),
    _no_copy("no-copies", "vllm.v1.worker.mamba_utils:collect_mamba_copy_meta", ">=0.15,<0.34"),
    _no_copy("no-copy-before", f"{_STATE}.preprocess_state", ">=0.34"),
    _no_copy("no-copy-after", f"{_STATE}.postprocess_state", ">=0.34"),
    replace(
        _patch(
            "no-zeroing",
            "vllm.v1.worker.utils:KVBlockZeroer.zero_block_ids",
            "backend:leave_states",
            ">=0.17.1",
            "gated_delta_net",
            "vLLM clears old states out of attention's blocks in Triton. Our attention reads no "
            "stale slot, or clears its blocks itself.",
        ),
        needed_for=_ANY_LAYER,
        waive=NEVER_RUNS,
    ),
]
