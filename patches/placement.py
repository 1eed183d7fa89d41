"""Keeps everything that a worker owns on the device that it was assigned."""

from patchkit import Patch, Ref, Wrap
from vllm_fl.guards import without_vllm_kernels

PATCHES = [
    Patch(
        id="placement.process-groups",
        target="vllm.distributed.parallel_state:GroupCoordinator.__init__",
        change=Wrap(Ref("vllm_fl.shims.placement:build_group")),
        versions=">=0.24",
        phase="worker",
        guard=without_vllm_kernels,
        why="On a plugin's platform, vLLM's groups ignore what --device-ids or Ray assigned.",
        remove_when="vLLM maps a group's local rank to a device on every platform.",
    ),
]
