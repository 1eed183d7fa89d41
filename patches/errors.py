"""Failures for which vLLM alone would not name the cause, or would stop the engine."""

from patchkit import Patch, Ref, Wrap, WrapCall
from vllm_fl.guards import active
from vllm_fl.support.releases import FIRST_UNKNOWN

_SERVE = ("vllm.entrypoints.launchers.launcher:serve_http", "vllm.entrypoints.launcher:serve_http")
_EXITS = "`vllm serve` exits with a status other than 0 when its engine has died."
_POOLING = "vLLM passes a failed pooling request's cause on to its caller."

PATCHES = [
    Patch(
        id="errors.unknown-release",
        target="vllm.v1.engine.core:EngineCore.__init__",
        change=Wrap(Ref("vllm_fl.support.releases:start_unknown")),
        versions=f">={FIRST_UNKNOWN}",
        guard=active,
        why="Where a release that we do not know fails to start, the error names those that we do.",
        remove_when="Never; its range starts after the newest supported release.",
    ),
    Patch(
        id="errors.killed-core",
        target="vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
        change=Wrap(Ref("vllm_fl.support.error_reporting:monitor")),
        versions=">=0.20",
        guard=active,
        why="Names the signal that killed the engine core; vLLM points to a trace that is absent.",
        remove_when="vLLM logs how the process ended.",
    ),
    Patch(
        id="errors.exit-status",
        target=_SERVE,
        change=Wrap(Ref("vllm_fl.support.error_reporting:serve_http")),
        versions=">=0.13",
        guard=active,
        group="errors.exit",
        why="The server would exit with 0 after its engine has died, so nothing would restart it.",
        remove_when=_EXITS,
    ),
    Patch(
        id="errors.stop-signals",
        target=_SERVE,
        change=WrapCall(
            "loop.add_signal_handler", Ref("vllm_fl.support.error_reporting:on_signal"), 2
        ),
        versions=">=0.13",
        guard=active,
        group="errors.exit",
        why="Tells an engine that was asked to stop from one that has died.",
        remove_when=_EXITS,
    ),
    Patch(
        id="errors.request-limits",
        target="vllm.v1.engine.input_processor:InputProcessor.process_inputs",
        change=Wrap(Ref("vllm_fl.support.request_limits:process_inputs")),
        versions=">=0.13",
        guard=active,
        why="Turns away a request whose options would raise in a step, which ends the engine.",
        remove_when="vLLM checks each of the runner's limits in the front end.",
    ),
    Patch(
        id="errors.pooling-cause",
        target="vllm.v1.engine.output_processor:RequestState.make_request_output",
        change=Wrap(Ref("vllm_fl.support.request_errors:make_request_output")),
        versions=">=0.13",
        guard=active,
        group="errors.pooling",
        needed_for=("sleep mode", "weight transfer"),
        why="A pooling request that the engine has failed would get an empty embedding.",
        remove_when=_POOLING,
    ),
    Patch(
        id="errors.pooling-raises",
        target="vllm.v1.engine.llm_engine:LLMEngine.step",
        change=Wrap(Ref("vllm_fl.support.request_errors:step")),
        versions=">=0.13",
        guard=active,
        group="errors.pooling",
        needed_for=("sleep mode", "weight transfer"),
        why="`LLM.embed` and its like raise with that cause.",
        remove_when=_POOLING,
    ),
    Patch(
        id="errors.workers-refusal",
        target="vllm.v1.engine.core_client:MPClient.__init__",
        change=Wrap(Ref("vllm_fl.support.error_reporting:start_engine")),
        versions=">=0.13",
        guard=active,
        why="Where a worker refuses to start, the front end's error gives its reason.",
        remove_when="vLLM passes the engine's error on to the front end.",
    ),
    Patch(
        id="errors.last-line",
        target="vllm.entrypoints.cli.serve:ServeSubcommand.cmd",
        change=Wrap(Ref("vllm_fl.support.error_reporting:serve")),
        versions=">=0.13",
        guard=active,
        why="`vllm serve` ends with a refusal itself, and not with a traceback around it.",
        remove_when="vLLM lets a platform stop the start with a message.",
    ),
]
