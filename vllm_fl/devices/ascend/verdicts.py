"""Trials of what the dispatcher does not choose: attention, weight formats and integers."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

from vllm.platforms import current_platform

from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.policy import Policy
from vllm_fl.ops.store import VerdictStore
from vllm_fl.ops.trial import Trial


def problem(spec: Spec, module: str) -> str | None:
    """What the module's ``disagreement`` finds in the child, now or at an earlier start."""
    if not Policy.read().trial:
        return None
    device = current_platform.fl_device
    trial = Trial(spec, module, device.type, None)
    verdict = _store().get(trial)
    if verdict is None:
        verdict = device.run_trial(trial)
        _store().put(trial, verdict)
    return verdict.problem


def passes(spec: Spec, module: str, name: str) -> bool:
    """For something that the engine can do without."""
    if (found := problem(spec, module)) is None:
        return True
    message = f"{name} is dropped for {spec}: it {found}"
    if Policy.read().strict:
        raise SetupError(f"{message}, and VLLM_FL_STRICT is on.")
    warning_once(message)
    return False


@cache
def _store() -> VerdictStore:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return VerdictStore(
        f"{current_platform.fl_device.name()} {hashlib.sha256(sources).hexdigest()}"
    )
