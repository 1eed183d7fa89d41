"""``vllm-fl ops``"""

from __future__ import annotations

import argparse
import json
from typing import Any

from vllm_fl import _selection
from vllm_fl._errors import SetupError
from vllm_fl.cli.device import current_device

_MODES = ("eager", "graphs", "compiled", "compiled+graphs")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--last", action="store_true", help="show what the engine that started last chose")
    add("--mode", choices=_MODES, help="default: the one that an engine on this device runs in")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: the device's")
    add("--hidden-size", type=int, default=2048, help="of the model to choose for (default 2048)")
    add("--remeasure", action="store_true", help="ignore the cached trials and timings")


def run(args: argparse.Namespace) -> int:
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
