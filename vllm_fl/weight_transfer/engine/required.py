"""The patches that an engine must have if it takes weight updates, and may lack otherwise."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any

from patchkit import RequiredPatchError, Status
from vllm_fl import _patching
from vllm_fl._log import warning_once

_ALWAYS = ("coordinator", "hold-step", "hold-queued-step", "health", "health-calls", "router-bias")
_AMONG_ENGINES = ("relay", "halt", "halt-asleep")


def require_patches(vllm_config: Any) -> None:
    config = getattr(vllm_config, "weight_transfer_config", None)
    if config is None:
        return
    _patching.apply("global")
    engine = _patching.engine()
    names = [*_ALWAYS, f"{config.backend}-engine"]
    if vllm_config.parallel_config.data_parallel_size > 1:
        names += _AMONG_ENGINES
    ids = [f"weights.{name}" for name in names]
    for outcome in engine.report():
        if outcome.id in ids and outcome.status is Status.PENDING:
            with suppress(ImportError):
                importlib.import_module(engine.patch_set[outcome.id].targets[0].module)
    outcomes = [outcome for outcome in engine.report() if outcome.id in ids]
    if lacking := [o for o in outcomes if o.status in (Status.FAILED, Status.PENDING)]:
        raise RequiredPatchError(
            "".join(f"{outcome}. " for outcome in lacking)
            + "Weight transfer would be wrong without it: leave out --weight-transfer-config, or "
            f"to go on regardless, set PATCHKIT_DISABLE={','.join(o.id for o in lacking)}"
        )
    for outcome in outcomes:
        if outcome.status in (Status.DISABLED, Status.DISPLACED):
            warning_once(f"{outcome}; weight transfer needs it, so output may be wrong")
