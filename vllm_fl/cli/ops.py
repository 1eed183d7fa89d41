"""``vllm-fl ops``: shows which kernel each operator gets, and why."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

from vllm_fl import _selection, settings
from vllm_fl._errors import SetupError

if TYPE_CHECKING:
    from vllm_fl.device import Device

_MODES = ("eager", "graphs", "compiled", "compiled+graphs")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add = parser.add_argument
    add("--last", action="store_true", help="show what the engine that started last chose")
    add("--mode", choices=_MODES, help="default: the one that an engine on this device runs in")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: the device's")
    add("--hidden-size", type=int, default=2048, help="of the model to choose for (default 2048)")
    add("--remeasure", action="store_true", help="ignore the cached trials and timings")


def run(args: argparse.Namespace) -> int:
    """Print the choices, and return the exit status."""
    report = _last_engine() if args.last else _choose_now(args)
    print(json.dumps({"schema": 1, **report}, indent=2) if args.json else _text(report))
    return 0


def _last_engine() -> dict[str, Any]:
    try:
        from vllm_fl.ops import store
    except ImportError as error:
        raise SetupError(f"this needs torch, which cannot be imported: {error}") from None
    report = store.read(store.LAST_ENGINE)
    if not isinstance(report, dict) or not {"device", "mode", "operators"} <= set(report):
        raise SetupError(f"no engine has recorded its choices in {store.folder()}")
    return report


def _choose_now(args: argparse.Namespace) -> dict[str, Any]:
    if args.hidden_size < 64 or args.hidden_size % 64:
        raise SetupError(f"--hidden-size must be a multiple of 64, not {args.hidden_size}")
    device = current_device()
    import torch

    from vllm_fl.ops import Mode, OpManager
    from vllm_fl.ops.samples import layer_specs, typical_specs

    has_graphs = _selection.current().cuda_compatible
    name = args.mode or ("compiled+graphs" if has_graphs else "eager")
    if "graphs" in name and not has_graphs:
        raise SetupError(f"--mode {name} needs CUDA, and the device is {device.type}")
    mode = Mode(compiled="compiled" in name, graphs="graphs" in name)
    manager = OpManager(device, torch.device(device.type), mode, remeasure=args.remeasure)
    dtype = getattr(torch, args.dtype) if args.dtype else device.dtypes()[0]
    size = args.hidden_size
    for spec in [*typical_specs(dtype, size), *layer_specs(device, dtype, size)]:
        manager.resolve(spec)
    return manager.as_json()


def _text(report: dict[str, Any]) -> str:
    lines = [f"{report['device']}, {report['mode']} mode"]
    for choice in report["operators"]:
        lines += ["", f"{choice['spec']}: {choice['backend']}, {choice['reason']}"]
        lines += [f"  {backend:<10} {note}" for backend, note in choice["backends"].items()]
    return "\n".join(lines)


def current_device() -> Device:
    """Return the device that a worker would get. Raises ``SetupError`` if vllm-fl is inactive."""
    settings.LOG_TO_STDERR.apply()
    try:
        from vllm.platforms import current_platform
    except ImportError as error:
        raise SetupError(f"this needs vLLM and torch, which cannot be imported: {error}") from None
    device: Device | None = getattr(type(current_platform), "fl_device", None)
    if device is None:
        raise SetupError(f"vllm-fl is not the active platform: {_selection.current().reason}")
    return device
