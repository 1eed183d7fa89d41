"""vLLM's worker and runner call CUDA by name. Other devices point those names at their own."""

from patchkit import Patch, Ref, Replace
from vllm_fl.guards import on_ascend, on_cpu, without_own_stand_ins

CLEAN_UP = "vLLM's clean-up calls this, also in processes that have no worker."

# For each prefix of ids: its guard, and its counterpart of torch.cuda.
_DEVICES = {
    "cpu": (on_cpu, "vllm_fl.devices.cpu.torch_module"),
    "npu": (on_ascend, "vllm_fl.shims.device_module"),
    "device": (without_own_stand_ins, "vllm_fl.shims.device_module"),
}
# These hand streams to each other, and none of them takes CUDA's.
_STREAM_GROUPS = {
    "torch.cuda:Stream": "cuda-streams",
    "torch.cuda:current_stream": "cuda-streams",
    "torch.cuda:set_stream": "cuda-streams",
    "torch.cuda:stream": "cuda-streams",
    "torch:Stream": "accelerator-streams",
    "torch.accelerator:set_stream": "accelerator-streams",
}


def redirect(
    device: str, target: str, why: str, *, to: str = "", versions: str = "", phase: str = "worker"
) -> Patch:
    """``to`` is another name in the device's module, or a whole reference."""
    guard, counterpart = _DEVICES[device]
    module, name = target.split(":")
    suffix = "-class" if name.istitle() else ""  # torch.cuda has both Stream and stream
    return Patch(
        id=f"{device}.{module.rpartition('.')[2]}-{name.lower().replace('_', '-')}{suffix}",
        target=target,
        change=Replace(Ref(to if ":" in to else f"{counterpart}:{to or name}")),
        versions=versions,
        phase=phase,
        guard=guard,
        group=f"{device}.{_STREAM_GROUPS[target]}" if target in _STREAM_GROUPS else None,
        aliases=False,  # torch's own copies must stay what they are
        why=why,
        remove_when="vLLM's runner reaches the device through the platform.",
    )
