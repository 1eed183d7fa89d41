"""Failures for which vLLM alone would not name the cause."""

from patchkit import Patch, Ref, Wrap
from vllm_fl.compat.release import FIRST_UNKNOWN
from vllm_fl.guards import active

PATCHES = [
    Patch(
        id="errors.unknown-release",
        target="vllm.v1.engine.core:EngineCore.__init__",
        change=Wrap(Ref("vllm_fl.compat.release:start_unknown")),
        versions=f">={FIRST_UNKNOWN}",
        guard=active,
        why="Where a release that we do not know fails to start, the error names those that we do.",
        remove_when="Never; its range starts after the newest supported release.",
    ),
    Patch(
        id="errors.killed-core",
        target="vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
        change=Wrap(Ref("vllm_fl.shims.liveness:monitor")),
        versions=">=0.20",
        guard=active,
        why="Names the signal that killed the engine core; vLLM points to a trace that is absent.",
        remove_when="vLLM logs how the process ended.",
    ),
    Patch(
        id="errors.workers-refusal",
        target="vllm.v1.engine.core_client:MPClient.__init__",
        change=Wrap(Ref("vllm_fl.shims.refusals:start_engine")),
        versions=">=0.13",
        guard=active,
        why="Where a worker refuses to start, the front end's error gives its reason.",
        remove_when="vLLM passes the engine's error on to the front end.",
    ),
    Patch(
        id="errors.last-line",
        target="vllm.entrypoints.cli.serve:ServeSubcommand.cmd",
        change=Wrap(Ref("vllm_fl.shims.refusals:serve")),
        versions=">=0.13",
        guard=active,
        why="`vllm serve` ends with a refusal itself, and not with a traceback around it.",
        remove_when="vLLM lets a platform stop the start with a message.",
    ),
]
