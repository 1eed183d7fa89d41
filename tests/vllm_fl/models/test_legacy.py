"""The ways in which old and new models call ``LogitsProcessor``."""

import pytest

from vllm_fl.models.legacy import process_logits


def todays(self, lm_head, hidden_states, embedding_bias=None, skip_gather=False):
    return embedding_bias, skip_gather


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((), {}, (None, False)),
        (("bias",), {}, ("bias", False)),
        ((None, True), {}, (None, True)),
        ((None,), {}, (None, False)),
        ((None, "bias"), {}, ("bias", False)),
        ((None, None), {}, (None, False)),
        ((None,), {"embedding_bias": "bias"}, ("bias", False)),
        ((), {"sampling_metadata": None, "embedding_bias": "bias"}, ("bias", False)),
    ],
)
def test_the_bias_arrives_as_the_bias(args, kwargs, expected):
    assert process_logits(todays, "self", "head", "hidden", *args, **kwargs) == expected
