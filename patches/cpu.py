"""vLLM's GPU worker and runner call CUDA by name. On the CPU those calls get stand-ins."""

from patchkit import Patch, Ref, Replace
from vllm_fl.guards import on_cpu

_STREAMS = "The runner orders its copies with streams and events, which the CPU lacks."
_MEMORY = "The runner asks for the accelerator's memory statistics."
_CLEAN_UP = "vLLM's clean-up calls this, also in processes that have no worker."


def _redirect(
    target: str, why: str, *, to: str = "", versions: str = "", phase: str = "worker"
) -> Patch:
    module, name = target.split(":")
    suffix = "-class" if name.istitle() else ""  # torch.cuda has both Stream and stream
    return Patch(
        id=f"cpu.{module.rpartition('.')[2]}-{name.lower().replace('_', '-')}{suffix}",
        target=target,
        change=Replace(Ref(f"vllm_fl.devices.cpu_module:{to or name}")),
        versions=versions,
        phase=phase,
        guard=on_cpu,
        aliases=False,  # torch's own copies must stay what they are
        why=why,
        remove_when="vLLM's runner reaches the device through the platform.",
    )


PATCHES = [
    _redirect("torch.cuda:Stream", _STREAMS),
    _redirect("torch.cuda:Event", _STREAMS),
    _redirect("torch.cuda:current_stream", _STREAMS),
    _redirect("torch.cuda:set_stream", _STREAMS),
    _redirect("torch.cuda:stream", _STREAMS),
    _redirect("torch.cuda:synchronize", _STREAMS, versions="<0.19"),
    _redirect("torch:Event", _STREAMS),
    _redirect("torch:Stream", _STREAMS, versions=">=0.33"),
    _redirect("torch.accelerator:set_stream", _STREAMS, versions=">=0.33"),
    _redirect("torch.accelerator:synchronize", _CLEAN_UP, phase="global"),
    _redirect("torch.accelerator:empty_cache", _CLEAN_UP, phase="global"),
    _redirect("torch.accelerator:empty_host_cache", _CLEAN_UP, versions=">=0.28", phase="global"),
    _redirect("torch.accelerator:get_memory_info", _MEMORY, to="mem_get_info", versions=">=0.20"),
    _redirect("torch.accelerator:memory_stats", _MEMORY),
    _redirect("torch.accelerator:memory_reserved", _MEMORY),
    _redirect("torch.accelerator:reset_peak_memory_stats", _MEMORY),
]
