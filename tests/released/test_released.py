"""Everything released keeps working. ``scripts/record-release`` wrote the folders beside this."""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from support.released import broken_promises, names

RECORDS = sorted(path.parent for path in Path(__file__).parent.glob("*/plain.json"))
MARKS = {"plain": [], "vllm": [pytest.mark.vllm, pytest.mark.releases(">=0.35")]}


def released(record, half):
    return json.loads((record / f"{half}.json").read_text())


@cache
def today(record, half):
    with tempfile.NamedTemporaryFile("r") as out:
        command = [sys.executable, "-m", "support.released", half, record, out.name]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.load(out)


@pytest.mark.parametrize(
    ("record", "half", "part"),
    [
        pytest.param(record, half, part, marks=marks, id=f"{record.name}-{half}-{part}")
        for record in RECORDS
        for half, marks in MARKS.items()
        for part in released(record, half)
    ],
)
def test_what_was_released_still_holds(record, half, part):
    promised = released(record, half)[part]
    assert promised
    broken = broken_promises(promised, today(record, half)[part])
    assert not broken, "\n".join(broken)


def test_the_first_release_is_recorded_with_a_lock_that_tells_drift_from_comments():
    verdicts = released(RECORDS[0], "plain")["lock file"]["check"]
    assert {"scale is ok on 1.1", "scale is drifted on 2.0"} <= set(verdicts)


@pytest.mark.parametrize(
    ("now", "complaint"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, c=2, d=3, **more: 0, None),
        (lambda x, b=1, *, c=2: 0, "takes a by keyword"),
        (lambda a, c=2, b=1: 0, "takes b at position 1"),
        (lambda a, b=1: 0, "takes c by keyword"),
        (lambda a, b=5, *, c=2: 0, "b defaults to 1"),
        (lambda a, b=1, *, c=2, d: 0, "now needs d"),
        (None, "f is gone"),
    ],
)
def test_a_signature_may_grow_and_not_change(now, complaint):
    before = names.describe("f", lambda a, b=1, *, c=2: 0)
    broken = broken_promises(before, names.describe("f", now) if now else {})
    assert complaint in "\n".join(broken) if complaint else not broken
