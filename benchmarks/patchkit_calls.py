"""What a patch adds to each call, beside the alternatives.

The contenders take turns, and each keeps its best round of CPU time, which resists a busy machine.
"""

import sys
import time
import timeit
from types import ModuleType

import wrapt

from patchkit import Engine, Patch, PatchSet, Replace, Wrap

ROUNDS, CALLS = 200, 10_000
SOURCE = """
def {name}(a, b=2): return a
class {name}_class:
    def method(self, a, b=2): return a
"""


def hook(original, *args, **kwargs):
    return original(*args, **kwargs)


def wrapt_hook(wrapped, instance, args, kwargs):
    return wrapped(*args, **kwargs)


def by_hand(original):
    def wrapper(*args, **kwargs):
        return hook(original, *args, **kwargs)

    return wrapper


def build_host():
    host = sys.modules["bench_host"] = ModuleType("bench_host")
    for name in ("plain", "spare", "replace", "wrap", "closure", "wrapt"):
        exec(SOURCE.format(name=name), vars(host))
    changes = {
        "replace": Replace(host.spare),
        "replace_class.method": Replace(host.spare_class.method),
        "wrap": Wrap(hook),
        "wrap_class.method": Wrap(hook),
    }
    patches = [
        Patch(id=name, target=f"bench_host:{name}", change=change, why="Measured.")
        for name, change in changes.items()
    ]
    report = Engine(PatchSet(name="bench", host="bench_host", patches=patches)).apply()
    assert all(outcome.status == "applied" for outcome in report), list(report)
    host.closure = by_hand(host.closure)
    host.closure_class.method = by_hand(host.closure_class.method)
    wrapt.wrap_function_wrapper(host, "wrapt", wrapt_hook)
    wrapt.wrap_function_wrapper(host, "wrapt_class.method", wrapt_hook)
    return host


def nanoseconds(host, statement):
    timers = {
        name: timeit.Timer(
            statement,
            timer=time.process_time,
            globals={"f": getattr(host, name), "thing": getattr(host, f"{name}_class")()},
        )
        for name in ("plain", "replace", "wrap", "closure", "wrapt")
    }
    rounds = [{name: timer.timeit(CALLS) for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) / CALLS * 1e9 for name in timers}


def main():
    host = build_host()
    print(f"Python {sys.version.split()[0]}, wrapt {wrapt.__version__}; ns per call")
    for statement in ("f(1, 2)", "f(1, b=2)", "thing.method(1, 2)", "thing.method(1, b=2)"):
        ns = nanoseconds(host, statement)
        print(f"{statement:21}", *(f"{name} {value:4.0f} " for name, value in ns.items()), end="")
        print(
            f" Replace/plain {ns['replace'] / ns['plain']:.2f}"
            f"  Wrap/closure {ns['wrap'] / ns['closure']:.2f}"
            f"  Wrap/wrapt {ns['wrap'] / ns['wrapt']:.2f}"
        )


if __name__ == "__main__":
    main()
