"""Sleep mode, for builds and devices without vLLM's kernels, and so without its allocator."""

from patchkit import Edit, Patch, Ref, Replace, Wrap
from vllm_fl.guards import without_vllm_kernels

from .waivers import ANSWER_IS_OURS

_OURS = "vllm_fl.sleep"
_OWN_ALLOCATOR = "vLLM lets a platform supply the allocator for sleep mode."


def _in_core(name: str, method: str, hook: str, why: str) -> Patch:
    return Patch(
        id=f"sleep.{name}",
        target=f"vllm.v1.engine.core:EngineCore.{method}",
        change=Wrap(Ref(f"{_OURS}.core:{hook}")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        group="sleep.core",
        needed_for="sleep mode",
        why=why,
        remove_when="vLLM's engine core knows what its workers can do around a sleep.",
    )


PATCHES = [
    Patch(
        id="sleep.available",
        target="vllm.platforms.interface:Platform.is_sleep_mode_available",
        change=Replace(Ref(f"{_OURS}.config:is_available")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        group="sleep.config",
        needed_for="sleep mode",
        waive=ANSWER_IS_OURS,
        why="Our worker releases memory through torch, on any device.",
        remove_when=_OWN_ALLOCATOR,
    ),
    Patch(
        id="sleep.config",
        target="vllm.config.vllm:VllmConfig.__post_init__",
        change=Wrap(Ref(f"{_OURS}.config:check")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        group="sleep.config",
        needed_for="sleep mode",
        why="Turns off or refuses what would keep the addresses of released memory.",
        remove_when=_OWN_ALLOCATOR,
    ),
    Patch(
        id="sleep.no-allocator",
        target="vllm.config.model:ModelConfig.__post_init__",
        change=Edit("not self.enable_cumem_allocator", "False"),
        versions=">=0.22,<0.23",
        guard=without_vllm_kernels,
        needed_for="sleep mode",
        why="This release asks for its CUDA allocator on every device.",
        remove_when="vLLM 0.22 is no longer supported.",
    ),
    Patch(
        id="sleep.no-cache-pool",
        target="vllm.v1.worker.gpu_worker:Worker.initialize_from_config",
        change=Edit("self.vllm_config.model_config.enable_sleep_mode", "False"),
        versions=">=0.13,<0.22",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="a sleeping worker",
        why="The worker would allocate the KV cache from its CUDA allocator.",
        remove_when="vLLM 0.21 is no longer supported.",
    ),
    Patch(
        id="sleep.kept-requests",
        target="vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache",
        change=Edit(
            "request.num_output_placeholders = 0\nrequest.discard_latest_async_tokens = True",
            "request.discard_latest_async_tokens = request.num_output_placeholders > 0\n"
            "request.num_output_placeholders = 0",
        ),
        versions=">=0.13,<0.22",
        guard=without_vllm_kernels,
        needed_for="sleep mode",
        why="With no token under way, a request would lose its next one and go on wrongly.",
        remove_when="vLLM 0.21 is no longer supported.",
    ),
    _in_core("fall-asleep", "sleep", "sleep", "Refuses a sleep that the workers cannot take."),
    _in_core("wake-up", "wake_up", "invalidating", "Has the next step ask the workers again."),
]
