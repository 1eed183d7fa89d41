"""The checks on thousands of real methods, and the source's facts against the imported package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.vllm, pytest.mark.nightly(also_in_ci=["0.13.0"])]


@pytest.fixture(scope="module")
def trial():
    done = subprocess.run(
        [sys.executable, "-m", "support.vllm_trial"],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "VLLM_FL_PLATFORM": "off"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_no_method_is_refused_as_a_replacement_for_itself(trial):
    assert trial["live"]["copies"] >= 3000
    assert trial["live"]["refused"] == []


def test_nor_is_it_by_the_facts_from_source(trial):
    assert trial["source"]["copies"] >= 1000
    assert trial["source"]["refused"] == []


def test_a_copy_with_a_renamed_parameter_is_always_refused(trial):
    live = trial["live"]
    assert live["renamed parameters refused"] == live["renamed parameters"] >= 1000


def test_a_copy_that_reads_a_missing_attribute_is_refused_unless_the_class_is_open(trial):
    live = trial["live"]
    assert live["renamed attributes refused"] >= 0.85 * live["renamed attributes"] >= 1000


def test_source_agrees_with_the_imported_package(trial):
    symbols = trial["symbols"]
    asked = sum(symbols["asked"].values())
    assert asked >= 1000
    assert len(symbols["wrong"]) <= 0.005 * asked, symbols["wrong"]
    assert sum(symbols["unknown"].values()) <= 0.05 * asked, symbols["unknown"]


def test_an_excerpt_has_the_fingerprint_of_a_full_parse(trial):
    assert trial["source"]["excerpts"] >= 900
    assert trial["source"]["excerpts that differ"] == []
