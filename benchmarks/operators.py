"""Each operator under each back end, beside the dispatcher's choice. It needs a GPU.

    python benchmarks/operators.py [eager] [graphs] [compiled+graphs] [--json FILE]

The dispatcher chooses first. Everything is then timed afresh, in alternating rounds, so a wrong
choice shows as a ratio above 1. Times are geometric means over 2, 32 and 512 tokens. A kernel that
stalls at each new token count is timed too, marked *, and does not count as the best.
"""

import argparse
import os
import statistics
from pathlib import Path

import _rows
import torch

from vllm_fl.cli.ops import current_device
from vllm_fl.devices import cuda
from vllm_fl.ops import Mode, OpManager, backends
from vllm_fl.ops.samples import typical_specs
from vllm_fl.ops.trial import Trial, timings
from vllm_fl.settings import LOOPBACK

ROUNDS = 2
MODES = ("eager", "graphs", "compiled", "compiled+graphs")


def measure(mode: Mode, size: int, rows: Path | None) -> None:
    device = current_device()
    manager = OpManager(device, torch.device(device.type), mode, remeasure=True)
    print(f"\n{device.name()}, {mode}, bfloat16, microseconds per call\n")
    print("| Operator | vendor | flagos | reference | ours | choice | ours / best |")
    print("|---|---|---|---|---|---|---|")
    for spec in typical_specs(torch.bfloat16, size):
        operation, choice = manager.resolve(spec), manager.choices[-1]
        passed = set(choice.passed)
        steady = {name for name in passed if not choice.passed[name].stall} or passed
        entrants = {name: (name, None) for name in choice.passed}
        entrants["ours"] = (choice.backend, operation)
        rounds: dict[str, list[list[float]]] = {name: [] for name in entrants}
        for _ in range(ROUNDS):
            for name, (backend, eager) in entrants.items():
                trial = Trial(spec, backends.module_of(backend, device), device.type, mode)
                with torch.inference_mode():
                    rounds[name].append(timings(trial, eager))
        times = {n: statistics.geometric_mean(map(min, *found)) for n, found in rounds.items()}
        cells = [
            f"{times[name]:.1f}{'*' * (name in passed - steady)}" if name in times else "-"
            for name in (*backends.NAMES, "ours")
        ]
        ratio = times["ours"] / min((times[name] for name in steady), default=times["ours"])
        print(f"| `{spec.op}` | {' | '.join(cells)} | {choice.backend} | {ratio:.2f} |", flush=True)
        _rows.append(
            rows,
            op=spec.op,
            mode=str(mode),
            microseconds={name: times[name] for name in times if name in steady | {"ours"}},
            choice=choice.backend,
            ratio=ratio,
            left_out={name: note for name, note in choice.notes.items() if name not in steady},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=["eager", "graphs", "compiled+graphs"])
    parser.add_argument("--hidden-size", type=int, default=2048)
    parser.add_argument("--json", type=Path, metavar="FILE", help="append each row to this file")
    args = parser.parse_args()
    if unknown := [name for name in args.modes if not set(name.split("+")) <= set(MODES)]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(MODES)}")
    if args.hidden_size < 64 or args.hidden_size % 64:
        parser.error(f"--hidden-size must be a multiple of 64, not {args.hidden_size}")
    os.environ.update(LOOPBACK)
    if cuda.has_gpu():  # beside the full wheel, we would stay inactive
        os.environ.setdefault("VLLM_FL_PLATFORM", "cuda")
    for name in args.modes:
        mode = Mode(compiled="compiled" in name, graphs="graphs" in name)
        measure(mode, args.hidden_size, args.json)


if __name__ == "__main__":
    main()
