"""Where vLLM 0.35.0 itself departs from transformers, on any platform, and how to prove it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Crash:
    cause: str
    symptom: str
    """A pattern for the error, followed by the function that raises it."""
    repair: Callable[[], None]
    """Removes the cause from vLLM. The model must then follow transformers."""


@dataclass(frozen=True)
class Difference:
    cause: str
    reading: Callable[[Any], None]
    """Makes transformers' model compute what vLLM does. The two must then agree."""


def _widen_the_window(model: Any) -> None:
    model.config.sliding_window += 1


def _narrow_the_window(model: Any) -> None:
    model.config.sliding_window -= 1


def _drop_the_embeddings_of_each_layer(model: Any) -> None:
    model.model.get_per_layer_inputs = lambda input_ids: None


def _drop_the_query_scale(model: Any) -> None:
    model.config.rope_parameters["llama_4_scaling_beta"] = 0.0


def _drop_the_output_bias(model: Any) -> None:
    model.lm_head.bias = None


def _round_the_activations_parameters(model: Any) -> None:
    for layer in model.model.layers:
        layer.mlp.act_fn.bfloat16()


def _drop_the_least_time_step(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, math.inf)


def _load_the_routers_bias() -> None:
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    load = MoERunner.load_weights

    def load_with_bias(runner: Any, weights: Iterable[tuple[str, Any]]) -> Iterator[str]:
        others = dict(weights)
        if (bias := others.pop("e_score_correction_bias", None)) is not None:
            runner.router.e_score_correction_bias.data.copy_(bias)
            yield "router.e_score_correction_bias"
        yield from load(runner, others.items())

    MoERunner.load_weights = load_with_bias


def _spare_subclasses_of_linear() -> None:
    from vllm.model_executor.models.transformers import base

    replace = base.replace_linear_class
    base.replace_linear_class = lambda layer, *args, **kwargs: (
        replace(layer, *args, **kwargs) if type(layer) is nn.Linear else layer
    )


def _keep_transformers_configuration() -> None:
    from vllm.transformers_utils import config

    del config._CONFIG_REGISTRY["minicpm5_moe"]


FAULTS: dict[str, Crash | Difference] = {
    "ApertusForCausalLM": Difference(
        "`ApertusMLP` in `models/apertus.py` builds `XIELU` without a dtype, so its parameters are "
        "bfloat16 in a float32 model.",
        _round_the_activations_parameters,
    ),
    "Cohere2ForCausalLM": Difference(
        "`CohereAttention` in `models/commandr.py` widens the window by one token, on purpose.",
        _widen_the_window,
    ),
    "Cohere2MoeForCausalLM": Difference(
        "`Cohere2MoeAttention` in `models/cohere2_moe.py` widens the window by one token.",
        _widen_the_window,
    ),
    "Gemma3nForCausalLM": Difference(
        "`Gemma3nForCausalLM` in `models/gemma3n.py` never calls `get_per_layer_input_embeddings`, "
        "so the layers get no embeddings of their own.",
        _drop_the_embeddings_of_each_layer,
    ),
    "LagunaForCausalLM": Crash(
        "`MoERunner.load_weights` passes the checkpoint's `experts.e_score_correction_bias` to "
        "`RoutedExperts`, which skips it, and the loader then finds the router's bias missing.",
        r"not initialized from checkpoint: .*router\.e_score_correction_bias",
        _load_the_routers_bias,
    ),
    "MiMoV2FlashForCausalLM": Difference(
        "`models/mimo_v2.py` counts the query's own token in `sliding_window_size`, and "
        "transformers does not.",
        _narrow_the_window,
    ),
    "MiniCPM5MoeForCausalLM": Crash(
        "vLLM's registry lacks this spelling, so it falls back to the Transformers backend, but "
        "with its own configuration class, which `AutoModel` rejects.",
        r"Unrecognized configuration class .*MiniCPM5MoEConfig",
        _keep_transformers_configuration,
    ),
    "Ministral3ForCausalLM": Difference(
        "`MistralAttention` in `models/mistral.py` reads `llama_4_scaling`, from Mistral's own "
        "format, and not `llama_4_scaling_beta`, so it leaves far queries unscaled.",
        _drop_the_query_scale,
    ),
    "PhiMoEForCausalLM": Difference(
        "`compute_logits` in `models/phimoe.py` leaves out the bias of `lm_head`.",
        _drop_the_output_bias,
    ),
    "PhimoeForCausalLM": Crash(
        "vLLM's registry lacks this spelling, so it falls back to the Transformers backend, whose "
        "`recursive_replace` takes `PhimoeTopKRouter`, a subclass of `nn.Linear`, for a plain "
        "layer.",
        r"values to unpack .*modeling_phimoe\.forward",
        _spare_subclasses_of_linear,
    ),
    "Zamba2ForCausalLM": Difference(
        "`Zamba2MambaDecoderLayer` in `models/zamba2.py` does not hold the time step above "
        "`time_step_min`, as transformers does.",
        _drop_the_least_time_step,
    ),
}
