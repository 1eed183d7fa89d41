"""Each torch twin writes what vLLM's own Triton kernel writes."""

import pytest
import torch

from support.processes import python, result
from vllm_fl.triton_fallbacks import logprobs, registry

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


def test_a_token_outside_the_vocabulary_has_no_probability():
    """vLLM 0.20 does not check ``logprob_token_ids``, and its kernel reads another request's."""
    logits = torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    found = logprobs.compute_token_logprobs(logits, torch.tensor([[1, 2, -1], [0, 2, -1]]))
    torch.testing.assert_close(found.exp(), torch.tensor([[0.75, 0, 0], [0.8, 0, 0]]))
