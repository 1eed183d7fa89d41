"""Our ``QuantizationConfig``: which layers of a checkpoint are quantized, and by which method."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.platforms import current_platform

from vllm_fl.layers.quantization import schemes
from vllm_fl.layers.quantization.schemes import Scheme
from vllm_fl.ops.kernel import FLOATS
from vllm_fl.support import unsupported


def refuse(feature: str, advice: str = unsupported.OTHER_SCHEME) -> NoReturn:
    """Raise ``UnsupportedFeatureError`` for a quantization feature."""
    raise unsupported.refusal([feature], current_platform.device_name, advice) from None


class CheckpointConfig(QuantizationConfig):
    """The ``QuantizationConfig`` for every format that ``schemes`` reads."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._method = str(config.get("quant_method")).lower()
        self._plan = _read(config)
        self.biased: list[str] = list(config.get("biased", ()))
        """The layers that have a bias in the checkpoint, even if the model gives them none."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CheckpointConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> None:
        """Refuse an unsupported scheme. This is vLLM's first call with a checkpoint's config."""
        _read(hf_quant_cfg)

    @staticmethod
    def get_config_filenames() -> list[str]:
        """Refuse: vLLM calls this only where ``config.json`` has no quantization config."""
        refuse_flag()

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Return an empty mapper. vLLM's would drop ``g_idx``, which we have to check."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def get_name(self) -> str:
        # Given the plain name, older releases pad the experts for their own kernels.
        return "gpt_oss_mxfp4" if self._method == "mxfp4" else self._method

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOATS)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Add each layer that the checkpoint stores in floats to the ignored layers.

        Quantization tools skip MoE routers without listing them as ignored.
        """
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        self._plan.ignored += [
            name.removesuffix(".weight")
            for name, tensor in get_safetensors_params_metadata(
                model_name, revision=revision
            ).items()
            if name.endswith((".weight", "_proj")) and tensor.get("dtype") in ("F32", "F16", "BF16")
        ]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def renamed(name: str) -> str:
            if name == "Linear" or name.startswith("re:"):
                return name
            # A model's mapper may match a layer's name only with the dot after it.
            return str(next(iter(hf_to_vllm_mapper.apply_list([f"{name}."])), name)).rstrip(".")

        plan = self._plan
        plan.ignored, self.biased = (
            list(map(renamed, plan.ignored)),
            list(map(renamed, self.biased)),
        )
        plan.targets = {renamed(name): scheme for name, scheme in plan.targets.items()}

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers import linear
        from vllm.model_executor.layers import vocab_parallel_embedding as vocabulary

        from vllm_fl.layers.quantization.fused_moe import QuantizedExperts
        from vllm_fl.layers.quantization.linear import QuantizedLinear

        if isinstance(layer, linear.LinearBase):
            scheme = self._common(prefix, self.parts(prefix))
            return QuantizedLinear(scheme, prefix) if scheme else linear.UnquantizedLinearMethod()
        if isinstance(layer, vocabulary.VocabParallelEmbedding):
            scheme = None if self._is_ignored(prefix) else self._named(prefix)
            if scheme and not isinstance(layer, vocabulary.ParallelLMHead):
                refuse(f"a quantized embedding ({prefix})")
            return scheme and QuantizedLinear(scheme, prefix)
        if hasattr(layer, "moe_config"):
            first = f"{prefix}.0.", f"{prefix}.down_proj"  # or all experts in one tensor
            is_named = any(name.startswith(first) for name in self._plan.targets)
            if not is_named and any(name.startswith(first) for name in self._plan.ignored):
                return None
            names = (getattr(layer, f"ckpt_{n}_name", n) for n in _PROJECTIONS)
            parts = [f"{prefix}.0.{name}" for name in names if name]
            up, down = self._common(prefix, parts[:-1]), self._common(prefix, parts[-1:])
            if up and down:
                return QuantizedExperts(layer.moe_config, (up, down), prefix)
            if up or down:
                refuse(f"experts with both plain and quantized projections ({prefix})")
        return None

    def parts(self, layer: str) -> list[str]:
        """Return the layers of the checkpoint that vLLM fuses into this one."""
        stem, dot, last = layer.rpartition(".")
        return [stem + dot + part for part in self.packed_modules_mapping.get(last, [last])]

    def _common(self, layer: str, parts: list[str]) -> Scheme | None:
        """Return the scheme of a fused layer, which all its parts in the checkpoint must share."""
        if self._is_ignored(layer):
            return None
        default = self._named(layer) or self._plan.targets.get("Linear")
        found = {None if self._is_ignored(part) else self._named(part) or default for part in parts}
        if len(found) > 1:
            refuse(f"different schemes for the parts of {layer}, which vLLM fuses")
        return found.pop()

    def _named(self, layer: str) -> Scheme | None:
        targets = self._plan.targets
        return targets.get(layer) or next(
            (targets[name] for name in targets if _matches(name, layer)), None
        )

    def _is_ignored(self, layer: str) -> bool:
        plan = self._plan
        return any(
            _matches(name, layer) or (plan.ignores_parts and f".{name}." in f".{layer}.")
            for name in plan.ignored
        )


_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def refuse_flag() -> NoReturn:
    """Refuse ``--quantization`` for a checkpoint that is not quantized."""
    advice = "Leave out --quantization, and take a checkpoint with a quantization_config"
    refuse("quantization of weights as they load", advice)


def _matches(name: str, layer: str) -> bool:
    return bool(re.match(name[3:], layer)) if name.startswith("re:") else name == layer


def _read(config: dict[str, Any]) -> schemes.Plan:
    try:
        return schemes.read(config)
    except schemes.UnsupportedSchemeError as lack:
        refuse(str(lack))
