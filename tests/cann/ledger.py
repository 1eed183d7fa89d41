"""What the device was asked to do.

``recent`` is this process's. Every process also appends each new kind of use to the file that
``CANN_LEDGER`` names, so that a test sees those of workers and trials too.
"""

import json
import math
import os
import sys
import threading
from collections import Counter
from functools import cache
from typing import NamedTuple

from cann import table
from cann.operands import require


class Use(NamedTuple):
    operator: str
    """torch's name for the operator whose adapter asked."""

    kernel: str
    form: str
    """The operands' different dtypes and formats, in order."""

    unit: str
    """What the table says."""

    shapes: tuple
    caller: str
    sizes: tuple = ()
    """The bytes of each operand."""


recent = Counter()
launches = Counter()
"""How often the host has asked for work, by C name. A replay counts once, and not its kernels."""

thread = threading.local()


def admit(kernel, operands, trait=""):
    names = (str(x.dtype).removeprefix("torch.") + ":NZ" * x.fractal for x in operands)
    form = ",".join(dict.fromkeys(names)) + trait
    unit = table.unit(chip(), thread.inside, kernel, form)
    sizes = tuple(math.prod(x.shape) * x.dtype.itemsize for x in operands)
    _note(kernel, form, unit, tuple(x.shape for x in operands), sizes)
    require(unit != table.ABSENT, f"the {chip()} has no such kernel for {form}")


def in_context(function, arguments):
    """A task that is noted under today's operator and caller, even when a graph replays it."""
    context = thread.inside, _caller()

    def task():
        thread.inside, thread.caller = context
        try:
            function(*arguments)
        finally:
            thread.caller = None

    return task


def note_unknown(kernel):
    _note(kernel, "", table.UNLISTED)


def wait():
    """The host waits for the device: for a value, or because torch_npu computes on the host."""
    if "aten::_to_cpu" in thread.inside:
        del thread.inside[thread.inside.index("aten::_to_cpu") :]
        _note("the host", "", table.ABSENT)
    else:
        recent[Use(thread.inside[0], "wait", "", "host", (), _caller())] += 1


def chip():
    return table.CHIPS.get(os.environ["CANN_SOC"])


def _operator():
    return thread.inside[-1] if thread.inside else ""


def _note(kernel, form, unit, shapes=(), sizes=()):
    caller = getattr(thread, "caller", None) or _caller()
    use = Use(_operator(), kernel, form, unit, shapes, caller, sizes)
    recent[use] += 1
    _publish(os.environ.get("CANN_LEDGER"), use._replace(shapes=(), sizes=()))


@cache
def _publish(path, use):
    if path:
        with open(path, "a") as file:
            file.write(json.dumps(use) + "\n")


def _caller():
    frame = sys._getframe()
    while frame.f_back and _module(frame).partition(".")[0] in ("cann", "torch", "torch_npu"):
        frame = frame.f_back
    return f"{_module(frame)}:{frame.f_code.co_name}"


def _module(frame):
    return frame.f_globals.get("__name__", "")
