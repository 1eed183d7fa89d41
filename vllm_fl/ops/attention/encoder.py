"""Attention in which each token sees its whole request, so that there is nothing to cache."""

from __future__ import annotations

from torch import Tensor

from vllm_fl.ops.attention import dense
from vllm_fl.ops.attention.plan import Step, put_rows, take_rows


def attend(
    step: Step, query: Tensor, key: Tensor, value: Tensor, heads: dense.Heads, output: Tensor
) -> None:
    for call, keys in step.encodings(heads.window):
        by_request = (len(call.slots), -1, *key.shape[1:])
        k, v = (take_rows(x, keys).view(by_request).transpose(1, 2) for x in (key, value))
        put_rows(
            output, call.tokens, dense.attend(take_rows(query, call.tokens), k, v, heads, call)
        )
