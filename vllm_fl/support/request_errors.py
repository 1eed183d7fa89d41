"""Ends requests with an error while the engine keeps serving.

Every vLLM process imports this at start-up, so each function imports what it needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from patchkit import get_logger

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class Failure(NamedTuple):
    """Why a request is ended with an error."""

    reason: str
    code: str
    """The ``code`` of vLLM's ``RequestError``, on releases that have one."""


Obstacle = Failure | Literal["wait"]
"""What keeps the running requests from the next step: they fail, or they wait."""


def fail_all(scheduler: Scheduler, reason: str, code: str) -> dict[int, Any]:
    """Finish every running request with an error, and return the step's outputs by client."""
    from vllm.v1.request import RequestStatus

    requests = [request for request in scheduler.requests.values() if not request.is_finished()]
    scheduler.finish_requests([r.request_id for r in requests], RequestStatus.FINISHED_ERROR)
    return outputs(requests, reason, code)


def outputs(requests: list[Any], reason: str, code: str) -> dict[int, Any]:
    """Return error outputs for these requests, by client, as a step returns them."""
    from vllm.v1.engine import EngineCoreOutputs

    get_logger("vllm_fl").error(f"{len(requests)} request(s) failed: {reason}")
    by_client = defaultdict(list)
    for request in requests:
        by_client[request.client_index].append(request)
    return {
        client: EngineCoreOutputs(
            outputs=[_output(request, reason, code) for request in some],
            finished_requests={request.request_id for request in some},
        )
        for client, some in by_client.items()
    }


def _output(request: Request, reason: str, code: str) -> Any:
    import torch
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    extra = {}
    if "error" in EngineCoreOutput.__struct_fields__:
        from vllm.outputs import RequestError

        extra["error"] = RequestError(code=code, message=reason, retryable=True)
    if request.pooling_params is not None:  # or the front end takes it for text, and stops
        extra["pooling_output"] = torch.empty(0, device="cpu")
    return EngineCoreOutput(
        request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=reason, **extra
    )


def make_request_output(
    original: Callable[..., Any],
    self: Any,
    new_token_ids: list[int],
    pooling_output: Any,
    finish_reason: Any,
    stop_reason: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hook for ``RequestState.make_request_output``: an exception for a failed pooling request."""
    if pooling_output is not None and isinstance(stop_reason, str):
        return RuntimeError(stop_reason)
    return original(
        self, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
    )


def step(original: Callable[[Any], list[Any]], engine: Any) -> list[Any]:
    """Hook for ``LLMEngine.step``: raises a failed pooling request's error once the others end."""
    outputs = original(engine)
    for output in outputs:
        if isinstance(output, Exception):
            while engine.has_unfinished_requests():
                original(engine)
            raise output
    return outputs
