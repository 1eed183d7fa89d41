"""The chip's own patches. ``patchkit list`` and ``patchkit check`` cover them like any others."""

from collections.abc import Callable
from typing import Any

from patchkit import Patch, PatchSet, Wrap
from vllm_fl.guards import on_device


def dense_logits(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    logits = original(*args, **kwargs)
    return None if logits is None else logits.contiguous()


PATCHES = PatchSet(
    name="toy",
    host="vllm",
    version_variable="VLLM_VERSION",
    patches=[
        Patch(
            id="toy.dense-logits",
            target="vllm.model_executor.layers.logits_processor:LogitsProcessor.forward",
            change=Wrap(dense_logits),
            versions=">=0.13",
            phase="worker",
            guard=on_device("toy"),
            why="The chip reads only dense tensors, and vLLM slices the padding off its logits.",
            remove_when="The chip reads strides.",
        )
    ],
)
