"""Redirects of ``torch.cuda`` and ``torch.accelerator`` to the device's own ``Device.module``.

vLLM's GPU worker and model runner call these by name, from dozens of places that move with each
release. So the redirects hold for the whole process.
"""

from __future__ import annotations

from collections.abc import Callable

from patchkit import Context, Patch, Ref, Replace, Skip
from vllm_fl.guards import on_ascend, on_cpu, without_own_stand_ins

_STREAMS = "The runner orders its copies with CUDA's streams and events, by name."
_MEMORY = "The runner asks CUDA or torch.accelerator for the device's memory statistics."
_CLEAN_UP = "vLLM's clean-up calls this, also in processes that have no worker."

# A group applies as a whole: its functions exchange streams, and ours take no CUDA stream.
_STREAM_GROUPS = {
    "torch.cuda:Stream": "device.cuda-streams",
    "torch.cuda:current_stream": "device.cuda-streams",
    "torch.cuda:set_stream": "device.cuda-streams",
    "torch.cuda:stream": "device.cuda-streams",
    "torch:Stream": "device.accelerator-streams",
    "torch.accelerator:set_stream": "device.accelerator-streams",
}


def _redirect(target: str, why: str, versions: str = "", *, to: str = "") -> Patch:
    """Declare a redirect. ``to`` is the name in the device's module, if not the target's."""
    module, name = target.split(":")
    suffix = "-class" if name.istitle() else ""  # torch.cuda has both Stream and stream
    return Patch(
        id=f"device.{module.rpartition('.')[2]}-{name.lower().replace('_', '-')}{suffix}",
        target=target,
        change=Replace(Ref(f"vllm_fl.runner.torch_cuda:{to or name}")),
        versions=versions,
        phase="global" if why is _CLEAN_UP else "worker",
        guard=without_own_stand_ins,
        group=_STREAM_GROUPS.get(target),
        aliases=False,  # torch's own copies must stay what they are
        why=why,
        remove_when="vLLM's runner reaches the device through the platform.",
    )


def matmul(prefix: str, guard: Callable[[Context], bool | Skip]) -> Patch:
    """Return the patch that sends vLLM's unquantized matmul through the dispatcher."""
    return Patch(
        id=f"{prefix}.matrix-product",
        target="vllm.model_executor.layers.utils:default_unquantized_gemm",
        change=Replace(Ref("vllm_fl.layers.linear:gemm")),
        versions=">=0.13",
        phase="worker",
        guard=guard,
        aliases=False,  # no release imports it by name, and the search visits every module
        waive={"refused": "The CPU's guard and that of other devices exclude each other."},
        probe=Ref("vllm_fl.probes.models:linear"),
        why="Multiplies with the kernel that the dispatcher chose for each layer.",
        remove_when="vLLM lets a platform supply its matmul.",
    )


def on_another_device(context: Context) -> bool | Skip:
    """Guard: the device comes from another package, and lacks ``torch.cuda``."""
    if on_cpu(context) or on_ascend(context):
        return Skip("it is for devices from other packages")
    return without_own_stand_ins(context)


PATCHES = [
    _redirect("torch.cuda:Stream", _STREAMS),
    _redirect("torch.cuda:Event", _STREAMS),
    _redirect("torch.cuda:current_stream", _STREAMS),
    _redirect("torch.cuda:set_stream", _STREAMS),
    _redirect("torch.cuda:stream", _STREAMS),
    _redirect("torch.cuda:synchronize", _STREAMS, "<0.19"),
    _redirect("torch:Event", _STREAMS),
    _redirect("torch:Stream", _STREAMS, ">=0.33"),
    _redirect("torch.accelerator:set_stream", _STREAMS, ">=0.33"),
    _redirect("torch.accelerator:current_stream", _STREAMS),
    _redirect("torch.cuda:empty_cache", _MEMORY, "<0.19"),
    _redirect("torch.cuda:mem_get_info", _MEMORY, "<0.33"),
    _redirect("torch.cuda:memory_stats", _MEMORY, "<0.19"),
    _redirect("torch.cuda:memory_reserved", _MEMORY, "<0.19"),
    _redirect("torch.cuda:reset_peak_memory_stats", _MEMORY, "<0.19"),
    _redirect("torch.accelerator:get_memory_info", _MEMORY, ">=0.20", to="mem_get_info"),
    _redirect("torch.accelerator:memory_stats", _MEMORY),
    _redirect("torch.accelerator:memory_allocated", _MEMORY),
    _redirect("torch.accelerator:memory_reserved", _MEMORY),
    _redirect("torch.accelerator:reset_peak_memory_stats", _MEMORY),
    _redirect("torch.accelerator:synchronize", _CLEAN_UP),
    _redirect("torch.accelerator:empty_cache", _CLEAN_UP),
    _redirect("torch.accelerator:empty_host_cache", _CLEAN_UP, ">=0.28"),
    matmul("device", on_another_device),
]
