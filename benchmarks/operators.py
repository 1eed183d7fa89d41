"""Each operator under each back end, beside the dispatcher's choice. It needs a GPU.

    python benchmarks/operators.py [eager] [graphs] [compiled+graphs]

The dispatcher chooses first. Everything is then timed afresh, in alternating rounds, so a wrong
choice shows as a ratio above 1. Times are geometric means over 2, 32 and 512 tokens.
"""

import statistics
import sys

import torch

from vllm_fl.cli.device import current_device
from vllm_fl.ops import Mode, OpManager, backends
from vllm_fl.ops.samples import typical_specs
from vllm_fl.ops.trial import Trial, timings

ROUNDS = 2


def measure(mode: Mode) -> None:
    device = current_device()
    manager = OpManager(device, torch.device(device.type), mode, remeasure=True)
    print(f"\n{device.name()}, {mode}, bfloat16, microseconds per call\n")
    print("| Operator | vendor | flagos | reference | ours | choice | ours / best |")
    print("|---|---|---|---|---|---|---|")
    for spec in typical_specs(torch.bfloat16):
        operation, choice = manager.resolve(spec), manager.choices[-1]
        usable = [name for name, note in choice.notes.items() if note.endswith(" us")]
        entrants = {name: (name, None) for name in usable} | {"ours": (choice.backend, operation)}
        rounds: dict[str, list[list[float]]] = {name: [] for name in entrants}
        for _ in range(ROUNDS):
            for name, (backend, eager) in entrants.items():
                trial = Trial(spec, backends.module_of(backend, device), device.type, mode)
                with torch.inference_mode():
                    rounds[name].append(timings(trial, eager))
        times = {n: statistics.geometric_mean(map(min, *found)) for n, found in rounds.items()}
        cells = [f"{times[n]:.1f}" if n in times else "-" for n in (*backends.NAMES, "ours")]
        ratio = times["ours"] / min((times[name] for name in usable), default=times["ours"])
        print(f"| `{spec.op}` | {' | '.join(cells)} | {choice.backend} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["eager", "graphs", "compiled+graphs"]:
        measure(Mode(compiled="compiled" in name, graphs="graphs" in name))
