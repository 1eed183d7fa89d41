"""``flag_gems.enable``: FlagGems in place of torch's own operators."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from vllm_fl._errors import SetupError
from vllm_fl._log import info_once
from vllm_fl.ops.backends import flagos
from vllm_fl.ops.kernel import UnavailableError
from vllm_fl.ops.policy import ALLOW, DENY, OPERATOR_NAMES, Policy, report_unknown

_RECORD = "FLAGGEMS_ENABLE_OPLIST_PATH"


def override_torch(policy: Policy, record: bool = True) -> torch.library.Library | None:
    """The overrides last as long as the library that is returned."""
    if not policy.overrides_torch:
        return None
    try:
        gems = flagos.gems()
    except UnavailableError as error:
        info_once(f"{error}; running on without it")
        return None
    known = set(gems.FULL_CONFIG_BY_FUNC)
    report_unknown(ALLOW, policy.allow, known | OPERATOR_NAMES)
    report_unknown(DENY, policy.deny, known | OPERATOR_NAMES)
    allowed = [name for name in policy.allow if name in known]
    if policy.allow and not allowed:
        return None
    library = torch.library.Library("aten", "IMPL")
    recording = _recording() if record else {}
    if allowed:
        gems.only_enable(lib=library, include=allowed, **recording)
    else:
        gems.enable(lib=library, unused=list(policy.deny), **recording)
    info_once(f"FlagGems replaces {len(gems.all_registered_keys())} of torch's operators")
    return library


def _recording() -> dict[str, Any]:
    path = os.environ.get(_RECORD)
    if not path:
        return {}
    try:  # FlagGems would raise only after it has registered its operators
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).open("a").close()
    except OSError as error:
        raise SetupError(f"{_RECORD}={path} cannot be written: {error.strerror}.") from None
    return dict(record=True, once=True, path=path)
