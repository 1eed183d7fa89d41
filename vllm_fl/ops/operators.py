"""The operators, and what torch.compile needs to know about each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_fl.ops import backends


@dataclass(frozen=True)
class Operator:
    """An operator's schema and properties."""

    arguments: str | None
    """Its schema; ``None`` where vLLM already hides the call from the compiler."""

    results: int
    fake: Callable[..., Any]
    """The meta kernel: returns empty, contiguous results of the right shape."""

    overwrites: tuple[int, ...] = ()
    """The arguments in which a kernel may leave its results."""

    inlined: bool = True
    """Whether vLLM compiles it with the model. MoE layers are opaque to the compiler."""

    also_called: tuple[str, ...] = ()
    """Names under which vllm-plugin-FL's variables cover it."""

    for_layer: bool = False
    """Whether it takes a whole layer's weights or cache. Such kernels are tested but not timed."""


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _halved(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _routes(logits: Tensor, bias: Any, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], top_k)
    return weights, torch.empty_like(weights, dtype=torch.int32)


_NORM = "Tensor x, Tensor weight, float eps"
_QUANTIZED = "Tensor weight, Tensor scales, Tensor? offsets"
_ROUTING = "Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, float scale"

OPERATORS = {
    "rms_norm": Operator(_NORM, 1, _like),
    "fused_add_rms_norm": Operator(
        "Tensor x, Tensor residual, Tensor weight, float eps",
        2,
        lambda x, residual, *_: (_like(x), _like(residual)),
        overwrites=(0, 1),
        also_called=("rms_norm",),
    ),
    "gemma_rms_norm": Operator(_NORM, 1, _like),
    "silu_and_mul": Operator("Tensor x", 1, _halved),
    "gelu_and_mul": Operator("Tensor x, str approximate", 1, _halved),
    "rotary_embedding": Operator(
        "Tensor positions, Tensor query, Tensor key, Tensor cos_sin, bool neox",
        2,
        lambda positions, query, key, *_: (_like(query), _like(key)),
        overwrites=(1, 2),
    ),
    "topk_routing": Operator(_ROUTING, 2, _routes, inlined=False, also_called=("topk_softmax",)),
    "grouped_topk": Operator(f"{_ROUTING}, int groups, int top_groups", 2, _routes, inlined=False),
    "fused_experts": Operator(
        "Tensor x, Tensor w13, Tensor w2, Tensor weights, Tensor ids, str activation",
        1,
        _like,
        inlined=False,
        also_called=("fused_moe",),
    ),
    "grouped_linear": Operator(
        "Tensor rows, Tensor weights, Tensor ends",
        1,
        lambda rows, weights, _: rows.new_empty(len(rows), weights.shape[1]),
        inlined=False,
    ),
    "moe_dispatch": Operator(None, 1, _like, inlined=False, for_layer=True),
    # vLLM hides the core of a recurrent layer from the compiler.
    "causal_conv1d": Operator(None, 2, _like, inlined=False),
    "gated_delta_rule": Operator(None, 2, _like, inlined=False),
    "state_space_scan": Operator(None, 2, _like, inlined=False),
    "linear": Operator(
        "Tensor x, Tensor weight, Tensor? bias",
        1,
        lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)),
        for_layer=True,
    ),
    "quantized_linear": Operator(
        f"Tensor x, {_QUANTIZED}, Tensor? bias, bool round_inputs",
        1,
        lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
        inlined=False,
        for_layer=True,
    ),
    "quantized_grouped_linear": Operator(
        f"Tensor rows, {_QUANTIZED}, Tensor ends, bool round_inputs",
        1,
        lambda rows, weights, *_: rows.new_empty(len(rows), weights.shape[1]),
        inlined=False,
        for_layer=True,
    ),
    "dequantize": Operator(None, 1, _like, inlined=False, for_layer=True),
    # Its kernels take a layer's cache and a device, and give ``attention.pages.Pages``.
    "attention": Operator(
        None, 1, _like, inlined=False, also_called=("attention_backend",), for_layer=True
    ),
    # Its kernels take the same, and give ``attention.mla.MLAPages``.
    "latent_attention": Operator(None, 1, _like, inlined=False, for_layer=True),
}


_LIBRARY = torch.library.Library("vllm_fl", "FRAGMENT")


class Operation:
    """A chosen kernel as a callable.

    torch.compile inlines a reference kernel, and sees any other as one opaque custom op.
    """

    def __init__(self, op: str, module: str) -> None:
        kernel, operator = backends.kernels(module)[op], OPERATORS[op]
        self._function = kernel.function
        self._module = module
        self._overwrites = operator.overwrites if kernel.in_place else ()
        self._transparent = backends.is_reference(module) and operator.inlined
        self._transparent |= operator.arguments is None
        if not self._transparent:
            self._opaque = getattr(torch.ops.vllm_fl, f"{op}_" if self._overwrites else op).default

    def __call__(self, *args: Any) -> Any:
        if self._transparent or not torch.compiler.is_compiling():
            return self._function(*args)
        results = self._opaque(self._module, *args)
        return tuple(args[index] for index in self._overwrites) if self._overwrites else results


def _run(op: str, module: str, *args: Any) -> Any:
    results = backends.kernels(module)[op].function(*args)
    if isinstance(results, torch.Tensor):
        return results.contiguous()
    return tuple(result.contiguous() for result in results)


def _run_in_place(op: str, module: str, *args: Any) -> None:
    results = backends.kernels(module)[op].function(*args)
    for index, result in zip(OPERATORS[op].overwrites, results, strict=True):
        if result is not args[index]:  # a kernel may have worked on a contiguous copy
            args[index].copy_(result)


def _define(op: str, operator: Operator) -> None:
    if operator.arguments is None:
        return
    results = "Tensor" if operator.results == 1 else "(Tensor, Tensor)"
    _LIBRARY.define(f"{op}(str module, {operator.arguments}) -> {results}")
    _LIBRARY.impl(op, partial(_run, op), "CompositeExplicitAutograd")
    _LIBRARY.impl(op, lambda module, *args: operator.fake(*args), "Meta")
    if operator.overwrites:
        arguments = operator.arguments.split(", ")
        for index in operator.overwrites:
            arguments[index] = arguments[index].replace("Tensor", f"Tensor(a{index}!)")
        _LIBRARY.define(f"{op}_(str module, {', '.join(arguments)}) -> ()")
        _LIBRARY.impl(f"{op}_", partial(_run_in_place, op), "CompositeExplicitAutograd")
        _LIBRARY.impl(f"{op}_", lambda *args: None, "Meta")


for _op, _operator in OPERATORS.items():
    _define(_op, _operator)
