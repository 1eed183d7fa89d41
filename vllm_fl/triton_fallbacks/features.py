"""Refuses the sampling features whose twins are not in place, so that the rest keep working."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cache
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from patchkit import Engine
from vllm_fl import _patching
from vllm_fl._errors import UnsupportedFeatureError

_PENALTIES = ("runner.twin-token-counts", "runner.twin-penalties")
_LOGPROBS = ("runner.twin-log-softmax", "runner.twin-ranks")

NEEDS: dict[str, tuple[str, ...]] = {
    "min_p": ("runner.twin-min-p",),
    "repetition_penalty": _PENALTIES,
    "frequency_penalty": _PENALTIES,
    "presence_penalty": _PENALTIES,
    "logit_bias": ("runner.twin-logit-bias",),
    "allowed_token_ids": ("runner.twin-logit-bias",),
    "min_tokens": ("runner.twin-logit-bias",),
    "bad_words": ("runner.twin-bad-words",),
    "_bad_words_token_ids": ("runner.twin-bad-words",),
    "structured_outputs": ("runner.twin-grammar-bitmask",),
    "thinking_token_budget": ("runner.twin-reasoning-markers", "runner.twin-thinking-budget"),
    "logprobs": _LOGPROBS,
    "logprob_token_ids": (*_LOGPROBS, "runner.twin-named-logprobs"),
    "prompt_logprobs": (*_LOGPROBS, "runner.twin-prompt-logprobs"),
    "prompt_logprob_token_ids": ("runner.twin-log-softmax",),
}
"""For each field of ``SamplingParams``, the twins that setting it launches."""

_PLAIN = SamplingParams()


def refuse_request(
    original: Callable[..., Any], self: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    for field, reason in _unavailable(params).items():
        raise VLLMValidationError(f"vllm-fl cannot serve {field}: {reason}.", parameter=field)
    return original(self, params, *args, **kwargs)


def refuse_options(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    for option, is_on, twin in (
        ("VLLM_COMPUTE_NANS_IN_LOGITS", self.compute_nans, "runner.twin-num-nans"),
        ("--enable-trace-replay", self.trace_replay_state is not None, "runner.twin-trace-replay"),
    ):
        if is_on and (reason := _absent(_patching.engine(), twin).get(twin)):
            raise UnsupportedFeatureError(f"vllm-fl cannot run with {option}: {reason}.")


def trim_warm_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    params = original(*args, **kwargs)
    for field in _unavailable(params):
        setattr(params, field, getattr(_PLAIN, field))
    return params


def _unavailable(params: Any) -> dict[str, str]:
    """The fields that are set although a twin of theirs is absent, each with the reason."""
    needs = [(field, twin) for field in NEEDS if _is_set(params, field) for twin in NEEDS[field]]
    absent = _absent(_patching.engine(), *(twin for _, twin in needs)) if needs else {}
    return {field: absent[twin] for field, twin in needs if twin in absent}


def _is_set(params: Any, field: str) -> bool:
    value = getattr(params, field, None)
    if isinstance(value, Sized):
        return len(value) > 0
    return value is not None and bool(value != getattr(_PLAIN, field))


@cache
def _absent(engine: Engine, *twins: str) -> dict[str, str]:
    """A front end has no use for a kernel's module, until it must know whether the twin fits."""
    for target in (t for patch in engine.patch_set if patch.id in twins for t in patch.targets):
        with suppress(ModuleNotFoundError):  # the patch has then failed, and says why
            importlib.import_module(target.module)
    return {
        outcome.id: f"it needs the patch {outcome.id} ({outcome.status}: {outcome.reason})"
        for outcome in engine.report()
        if outcome.id in twins and outcome.status != "applied"
    }
