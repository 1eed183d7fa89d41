"""A barrier that halts the data-parallel engines of a MoE model after the same step.

They share their experts, so none can step without the others, and an idle one runs dummy batches.
One that waited for the trainer would block the rest, for which the trainer waits in turn.
"""

from __future__ import annotations

import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from vllm_fl.compat import weight_transfer as compat
from vllm_fl.weight_transfer.engine.coordinator import Coordinator

if TYPE_CHECKING:
    from vllm.v1.engine.core import DPEngineCoreProc

_STEPS_BETWEEN_VOTES = 8
_TIMEOUT = 0.05


@dataclass
class _Halt:
    coordinator: Coordinator
    calls: set[str] = field(default_factory=set)
    reached: bool = False

    @property
    def wanted(self) -> bool:
        return bool(self.calls) or self.coordinator.loading


_halts: WeakKeyDictionary[Any, _Halt] = WeakKeyDictionary()


def halt(core: DPEngineCoreProc, coordinator: Coordinator, call: str) -> bool:
    """Ask for a halt, and return whether it has been reached."""
    if not hasattr(core, "dp_group"):
        return True
    state = _halts.setdefault(core, _Halt(coordinator))
    state.calls.add(call)
    core.engines_running = True  # only a running engine votes
    return state.reached


def release(core: DPEngineCoreProc, call: str) -> None:
    """Withdraw a call's request for a halt."""
    if core in _halts:
        _halts[core].calls.discard(call)


def after_step(
    original: Callable[[Any, bool], bool], core: DPEngineCoreProc, local_unfinished: bool
) -> bool:
    """Hook for ``_has_global_unfinished_reqs``: the engines vote on a halt, and wait in it."""
    if getattr(core.vllm_config, "weight_transfer_config", None) is None:
        return original(core, local_unfinished)
    wanted = core in _halts and _halts[core].wanted
    running = original(core, local_unfinished or wanted)
    if not running or core.step_counter % _STEPS_BETWEEN_VOTES != 1:
        return running
    if core.vllm_config.parallel_config.has_unfinished_dp(core.dp_group, not wanted):
        return running
    _stand_still(core, _halts[core])
    # Skip ahead to vLLM's next sync of DP ranks, so that idle engines run no more dummy batches.
    core.step_counter += -(core.step_counter + 1) % getattr(core, "dp_sync_interval", 32)
    return original(core, core.scheduler.has_unfinished_requests())


def dummy_batch(original: Callable[[Any], None], core: DPEngineCoreProc) -> None:
    """Hook for ``execute_dummy_batch``: skips the model if a sleeping engine runs only to vote."""
    if not (core in _halts and _halts[core].wanted and core.model_executor.is_sleeping):
        original(core)


def _stand_still(core: DPEngineCoreProc, state: _Halt) -> None:
    state.reached = True
    while state.wanted and getattr(core, "is_running", lambda: True)():
        if state.coordinator.refusal() and core.scheduler.has_unfinished_requests():
            core._process_engine_step()  # which fails them, and runs no model
        with suppress(queue.Empty):
            core._handle_client_request(*compat.next_input(core, _TIMEOUT))
    state.reached = False
