"""Reads ``operators.toml``."""

from pathlib import Path

import tomllib

CORE, CPU, ABSENT, UNLISTED = "core", "cpu", "absent", "unlisted"
CHIPS = {"Ascend310P3": "310P", "Ascend910B3": "A2", "Ascend910_9391": "A2"}
"""CANN builds the same kernels for the A3 as for the A2. No other chip has a column."""

ROWS = tomllib.loads(Path(__file__).with_name("operators.toml").read_text())


def unit(chip, inside, kernel, form):
    """``inside`` are torch's operators that led to the kernel, the outermost first."""
    if any(ROWS.get(name, {}).get(chip, {}).get(ABSENT) for name in inside):
        return ABSENT
    operator = inside[-1] if inside else ""
    row = ROWS.get(kernel, {})
    if chip and operator in row.get("for", ()):
        for name in (ABSENT, CPU, CORE):
            if {form, "*"} & {*row.get(name, ()), *row.get(chip, {}).get(name, ())}:
                return name
    return UNLISTED
