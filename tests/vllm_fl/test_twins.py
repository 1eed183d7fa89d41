"""Each torch twin writes what vLLM's own Triton kernel writes."""

import pytest

from support.processes import python, result
from vllm_fl.twins import registry

pytestmark = pytest.mark.vllm

INTERPRETED = dict(
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_FL_PLATFORM="cpu",
)


@pytest.mark.releases(">=0.19,<0.34")
def test_the_first_runners_slot_mapping():
    assert result(python("-m", "support.oracle", "first", **INTERPRETED)) == {
        "compute_slot_mapping": 5
    }


@pytest.mark.releases(">=0.35")
def test_every_twin_of_the_second_runner():
    writes = result(python("-m", "support.oracle", "second", **INTERPRETED))
    assert len(writes) == sum(map(len, registry.TWINS.values()))
    assert [name for name, count in writes.items() if not count] == []
