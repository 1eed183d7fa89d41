"""The child process of ``vllm-fl doctor``. It imports what an engine would.

Each fact is written at once, since any import may abort the process.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from patchkit import RequiredPatchError, Status
from vllm_fl import _patching, _selection, _vendors, settings
from vllm_fl._errors import SetupError


def _facts() -> Iterator[dict[str, Any]]:
    yield {"stage": "import torch"}
    torch = importlib.import_module("torch")
    faults: dict[str, str] = {}
    for vendor in _vendors.working().values():
        try:
            yield {"stage": f"probe the device {vendor.name}"}
            yield from vendor.probe()
        except Exception as error:
            if vendor is _selection.current().vendor:
                raise
            fault = f"the probe of the device {vendor.name!r} failed: {_with_causes(error)}"
            faults[vendor.name] = fault
            yield {"faults": faults, "error": _with_causes(error)}

    yield {"stage": "resolve vLLM's platform"}
    from vllm.platforms import current_platform

    platform, selection = type(current_platform), _selection.current()
    yield {"platform": f"{platform.__module__}.{platform.__name__}", "reason": selection.reason}
    yield {"refused": selection.refused}
    if (device := getattr(platform, "fl_device", None)) is not None:
        yield {"ours": True, "stage": "list the operators"}
        yield {"device": device.name()}
        yield {"dtypes": [str(dtype).removeprefix("torch.") for dtype in device.dtypes()]}
        yield {"operators": _operators(device, torch.device(device.type))}
        yield {"stage": "apply the patches"}
        yield {"missing_patches": _missing_patches()}
        with suppress(RequiredPatchError, SetupError):  # the checks report both
            platform.pre_register_and_update()
        names = (default.name for default in settings.DEFAULTS)
        yield {"applied_defaults": {name: os.environ[name] for name in names if name in os.environ}}
    yield {"stage": None}


def _missing_patches() -> list[str]:
    """Apply a worker's patches. Returns a message for each that failed or that a feature lacks."""
    from vllm_fl.triton_fallbacks import interpreter

    importlib.import_module("vllm_fl.worker")
    with suppress(RequiredPatchError):  # left_out() reports it below
        _patching.apply("worker")
    found = []
    for feature in _patching.features():
        try:
            _patching.require(feature)
        except RequiredPatchError as error:
            if not feature.endswith(" without Triton") or interpreter.why_unavailable():
                found.append(str(error))
    failed = (each for each in _patching.left_out() if each.status is not Status.DISABLED)
    return found + [str(each) for each in failed if not any(each.reason in text for text in found)]


def _operators(device: Any, place: Any) -> dict[str, str]:
    """Return the first back end that accepts each operator. No kernel runs."""
    from dataclasses import replace

    from vllm_fl.ops import OpManager
    from vllm_fl.ops.policy import Policy
    from vllm_fl.ops.samples import layer_specs, typical_specs

    manager = OpManager(device, place, policy=replace(Policy.read(), trial=False))
    dtype = device.dtypes()[0]
    for spec in [*typical_specs(dtype), *layer_specs(device, dtype)]:
        manager.resolve(spec)
    return {choice.spec.op: choice.backend for choice in manager.choices}


def main(path: str) -> None:
    """Write the facts to ``path``, one JSON object a line."""
    with open(path, "w", buffering=1) as file:
        try:
            for fact in _facts():
                print(json.dumps(fact), file=file)
        except Exception as error:
            print(json.dumps({"error": _with_causes(error)}), file=file)


def _with_causes(error: BaseException) -> str:
    text = " ".join(traceback.format_exception_only(error)[-1].split())
    return f"{text} Caused by {_with_causes(error.__cause__)}" if error.__cause__ else text


if __name__ == "__main__":
    main(sys.argv[1])
