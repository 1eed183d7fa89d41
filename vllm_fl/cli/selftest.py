"""``vllm-fl selftest``: compares every kernel with the reference on this device."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_fl._errors import SetupError
from vllm_fl.cli import engine_selftest
from vllm_fl.cli.ops import current_device

if TYPE_CHECKING:
    import torch

    from vllm_fl.device import Device
    from vllm_fl.ops import Spec


class Result(NamedTuple):
    """The outcome of testing one kernel on one ``Spec``."""

    status: str
    backend: str
    spec: str
    note: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add = parser.add_argument
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: all of the device's")
    add("--hidden-size", type=int, default=1024, help="of the samples (default 1024)")
    add("--engine", action="store_true", help="serve tiny models instead, and write a report")
    add("--model", action="append", choices=engine_selftest.MODELS, help="with --engine: only this")
    add("--report", type=Path, default="vllm-fl-selftest.json", help="with --engine: its file")


def run(args: argparse.Namespace) -> int:
    """Print a line for each kernel. Returns 1 if one failed."""
    if args.hidden_size < 64 or args.hidden_size % 64:
        raise SetupError(f"--hidden-size must be a multiple of 64, not {args.hidden_size}")
    if args.model and not args.engine:
        raise SetupError("--model needs --engine")
    device = current_device()
    dtypes = [dtype for dtype in device.dtypes() if args.dtype in (None, _name(dtype))]
    if not dtypes:
        names = ", ".join(map(_name, device.dtypes()))
        raise SetupError(f"{device.name()} computes in {names}, not in {args.dtype}")
    if args.engine:
        return engine_selftest.run(args, device.name(), _name(dtypes[0]))

    results = []
    for result in _results(device, dtypes, args.hidden_size):
        results.append(result)
        if not args.json:
            note = f": {result.note}" if result.note else ""
            print(f"{result.status:<8}{result.backend:<8}{result.spec}{note}", flush=True)
    counts = Counter(result.status for result in results)
    if args.json:
        rows = [result._asdict() for result in results]
        print(json.dumps({"schema": 1, "device": device.name(), "results": rows}, indent=2))
    elif counts["passed"] or counts["failed"]:
        summary = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))
        print(f"\n{device.name()}: {summary}")
    else:
        print(f"\n{device.name()}: only the reference runs here, so nothing was compared")
    return 1 if counts["failed"] else 0


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _results(device: Device, dtypes: list[torch.dtype], size: int) -> Iterator[Result]:
    from vllm_fl.ops import backends
    from vllm_fl.ops.kernel import UnavailableError

    specs = dict.fromkeys(
        spec for dtype in dtypes for spec in (*_specs(dtype, size), *_layer_specs(device, dtype))
    )
    for backend in backends.NAMES:
        if backend == "reference":
            continue
        try:
            if backend == "flagos" and not device.runs_triton():
                raise UnavailableError(f"its Triton kernels do not run on {device.type}")
            module = backends.module_of(backend, device)
            kernels = backends.kernels(module)
        except UnavailableError as error:
            yield Result("skipped", backend, "every operator", str(error))
            continue
        for spec in specs:
            if spec.op in kernels:
                yield _try(device, backend, module, spec, kernels[spec.op].refusal(spec))
    for spec, module in device.self_tests():
        yield _try(device, "vendor", module, spec, None)


def _specs(dtype: torch.dtype, size: int) -> list[Spec]:
    import torch

    from vllm_fl.ops import Spec
    from vllm_fl.ops.samples import quantized_specs, typical_specs

    routing = dict(experts=64, top_k=6, scaled=True)
    sigmoid = dict(scoring="sigmoid", biased=True, renormalize=True)
    softmax = dict(scoring="softmax", biased=False, renormalize=False)
    return [
        *typical_specs(dtype, size),
        *quantized_specs(dtype, size),
        Spec.of("rotary_embedding", dtype, head_size=128, rotary_dim=64, neox=True),
        Spec.of("rotary_embedding", dtype, head_size=64, rotary_dim=64, neox=False),
        Spec.of("moe_dispatch", dtype, size=size, experts=64, top_k=6),
        Spec.of("topk_routing", torch.float32, **routing, **sigmoid),
        Spec.of("grouped_topk", torch.float32, groups=8, top_groups=3, **routing, **softmax),
    ]


def _layer_specs(device: Device, dtype: torch.dtype) -> Iterator[Spec]:
    from vllm_fl.ops import Spec
    from vllm_fl.ops.samples import layer_specs

    if "attention" in device.layer_operators():
        for heads, kv_heads, size in ((14, 2, 64), (8, 8, 128), (4, 1, 256)):
            shape = dict(heads=heads, kv_heads=kv_heads, head_size=size, adjusted=False)
            yield Spec.of("attention", dtype, block_size=device.block_size(size), **shape)
    yield from (spec for spec in layer_specs(device, dtype) if spec.op == "latent_attention")
    if "linear" in device.layer_operators():
        for bias in (False, True):
            yield Spec.of("linear", dtype, rows=1152, columns=896, bias=bias)


def _try(device: Device, backend: str, module: str, spec: Spec, refusal: str | None) -> Result:
    from vllm_fl.ops.trial import Trial

    if refusal is not None:
        return Result("skipped", backend, str(spec), refusal)
    problem = device.run_trial(Trial(spec, module, device.type, None)).problem
    return Result("failed" if problem else "passed", backend, str(spec), problem or "")
