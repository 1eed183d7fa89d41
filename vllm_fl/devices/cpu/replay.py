"""Replays a dense model's small steps from CPU graphs.

In such a step, Python's overhead costs as much as the GEMMs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module
from torch.utils._pytree import tree_leaves
from vllm.forward_context import get_forward_context, override_forward_context

from vllm_fl._log import info_once
from vllm_fl.devices.cpu import graphs, jit
from vllm_fl.layers.attention import TorchAttention
from vllm_fl.models.change_detection import hooks, structure

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MOST_TOKENS = 64
_CAPTURE_AFTER = 16  # a capture costs as much as this many replays save
_TABLES = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = (module._global_forward_hooks, module._global_forward_pre_hooks)
_FORWARD = TorchAttention.forward
_ATTENTION = ("vllm::unified_attention_with_output", "vllm::unified_kv_cache_update")


def forward(model: Any, *args: Any, **inputs: Any) -> Any:
    """Hook for the runner's call of its model: uses the model's ``Replayer``, if it has one."""
    return vars(model).get("fl_replayer", model)(*args, **inputs)


def prepare(model: Module, vllm_config: VllmConfig) -> None:
    """Give a model a ``Replayer``, if that is safe.

    It must be harmless to run a step twice, and only attention may read the step's metadata.
    """
    settings = vllm_config.model_config
    layers = vllm_config.compilation_config.static_forward_context
    if (
        all(isinstance(getattr(layer, "impl", None), TorchAttention) for layer in layers.values())
        and settings.runner_type == "generate"
        and not (settings.enforce_eager or settings.is_multimodal_model)
        and not (vllm_config.lora_config or vllm_config.compilation_config.mode)
        and vllm_config.parallel_config.world_size == 1
    ):
        # A KV connector works inside vLLM's attention operator, so that must run.
        direct = {} if vllm_config.kv_transfer_config else layers
        vars(model)["fl_replayer"] = Replayer(model, direct)


class Replayer:
    """Captures a graph for each small input shape that recurs, and replays it.

    A graph runs no Python, so none is used while the model has a hook or a replaced layer.
    """

    def __init__(self, model: Module, attention_layers: Mapping[str, Any]) -> None:
        """``attention_layers`` are those whose kernels a graph may call without vLLM's operator."""
        self._forward = model
        self._attention_layers = attention_layers
        self._as_loaded = structure(model)
        self._has_given_up = False
        self._reset()

    def _reset(self) -> None:
        modules = list(self._forward.modules())
        self._is_as_loaded = structure(self._forward) == self._as_loaded
        self._is_as_loaded &= not any((*map(hooks, modules), *_GLOBAL_HOOKS))
        impls = [layer.impl for layer in self._attention_layers.values()]
        self._classes = [*{type(each) for each in (*modules, *impls)}]
        self._tables = [t for each in modules for t in (each._parameters, each._buffers) if t]
        self._watched: list[dict[Any, Any]] = [*_GLOBAL_HOOKS, *map(vars, (*modules, *impls))]
        self._watched += [vars(each)[name] for each in modules for name in _TABLES]
        self._state = self._snapshot()
        self._seen: Counter[Any] = Counter()
        self.graphs: dict[Any, graphs.CPUGraph] = {}

    def _snapshot(self) -> list[Any]:
        """Return what a graph assumes: weight addresses, ``forward`` functions and attributes."""
        with torch._C.DisableTorchFunctionSubclass():
            addresses = [x.data_ptr() for x in self._weights()]
        attributes = [*chain.from_iterable(each.values() for each in self._watched)]
        return [addresses, [each.forward for each in self._classes], attributes]

    def _has_changed(self) -> bool:
        try:
            return self._snapshot() != self._state
        except (RuntimeError, ValueError):  # a tensor was replaced, and `!=` compared the two
            return True

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if self._has_given_up or args or (kind := _kind(inputs)) is None:
            return self._forward(*args, **inputs)
        if self._has_changed():
            self._reset()
        if kind in self.graphs:
            try:
                return self.graphs[kind].replay(inputs)
            except graphs.CaptureError as error:
                self._give_up(error)
        result = self._forward(**inputs)
        self._seen[kind] += self._is_as_loaded
        if self._seen[kind] == _CAPTURE_AFTER:
            try:
                self.graphs[kind] = self._capture(inputs, result)
            except Exception as error:
                self._give_up(error)
        return result

    def _weights(self) -> list[Tensor]:
        return [x for table in self._tables for x in table.values() if x is not None]

    def _capture(self, inputs: dict[str, Any], expected: Any) -> graphs.CPUGraph:
        """Capture a graph and check it. Only attention sees the forward context meanwhile."""
        opaque = dict.fromkeys(_ATTENTION, partial(override_forward_context, get_forward_context()))
        with override_forward_context(None):
            recorded = graphs.capture(self._forward, inputs, self._weights(), opaque, self._fuse)
        for ours, theirs in zip(
            *map(tree_leaves, (recorded.replay(inputs), expected)), strict=True
        ):
            if not (ours is theirs or torch.equal(ours, theirs)):
                raise graphs.CaptureError("its replay gave another result")
        return recorded

    def _fuse(self, nodes: list[graphs.Node], uses: Counter[int]) -> Iterator[graphs.Node]:
        fuse_rope = jit.load("rope_fusion")
        for node in fuse_rope(nodes, uses) if fuse_rope else nodes:
            is_attention = node.name == "unified_attention_with_output"
            yield replace(node, prepare=partial(self._bind, node.prepare)) if is_attention else node

    def _bind(self, prepare: Callable[..., graphs.Call], args: Any, *rest: Any) -> graphs.Call:
        """Return a call of vLLM's attention operator that takes decodes straight to the kernels."""
        operator, name = prepare(args, *rest), getattr(args[4], "value", args[4])
        impl = getattr(self._attention_layers.get(name), "impl", None)
        is_ours = getattr(impl and impl.forward, "__func__", None) is _FORWARD
        if not (impl and is_ours and (direct := impl.bind(*args[:4]))):
            return operator
        return lambda: direct(get_forward_context().attn_metadata[name]) or operator()

    def _give_up(self, error: Exception) -> None:
        self._has_given_up, self.graphs = True, {}
        info_once(f"this model's steps are not replayed, and so take longer: {error}")


def _kind(inputs: dict[str, Any]) -> Any:
    """Return the graph's key for these inputs, or ``None`` for a large, unusual or warm-up step."""
    given = {name: x for name, x in inputs.items() if x is not None}
    if (
        "positions" in given
        and all(isinstance(x, Tensor) for x in given.values())
        and given["positions"].shape[-1] <= _MOST_TOKENS
        and isinstance(steps := get_forward_context().attn_metadata, dict)
        and steps
    ):
        return tuple((name, x.shape, x.dtype) for name, x in given.items())
    return None
