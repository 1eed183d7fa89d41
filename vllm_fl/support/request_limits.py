"""Validates requests in the front end, since an error in a step would end the engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from vllm_fl.support import releases

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor

_INT64 = 2**63 - 1
# A logit that is multiplied or divided by this much is still a float32.
_LARGEST_FACTOR = 1e20
_LARGEST_BIAS = 1e30


def process_inputs(
    original: Callable[..., EngineCoreRequest], self: InputProcessor, *args: Any, **kwargs: Any
) -> EngineCoreRequest:
    """Hook for ``InputProcessor.process_inputs``: rejects a request past the runner's limits."""
    request = original(self, *args, **kwargs)
    for name, problem in _problems(request, self.vllm_config):
        raise _bad_request(name, f"{name} {problem}.")
    return request


def _problems(request: EngineCoreRequest, vllm_config: VllmConfig) -> Iterator[tuple[str, str]]:
    if min(request.prompt_token_ids or [0]) < 0:
        yield "prompt", "has a negative token id"
    if abs(request.priority) > _INT64:
        yield "priority", "does not fit in 64 bits"
    if (params := request.sampling_params) is None:
        return
    model = vllm_config.model_config
    # Clamp these to max_model_len, since the runner counts in 32 bits. No answer changes.
    for name in ("max_tokens", "thinking_token_budget"):
        if (getattr(params, name, None) or 0) > model.max_model_len:
            setattr(params, name, model.max_model_len)
    # Older schedulers would wait for ever for the tokens that the context has no room for.
    room = model.max_model_len - len(request.prompt_token_ids or ())
    params.min_tokens = min(params.min_tokens, max(room, 0))
    params.top_k = min(params.top_k, model.get_vocab_size())
    has_v2 = getattr(vllm_config, "use_v2_model_runner", not releases.has_v1_runner())
    if not -_INT64 - 1 <= (params.seed or 0) <= (_INT64 if has_v2 else 2**64 - 1):
        yield "seed", "does not fit in 64 bits"
    yield from _numbers_out_of_range(params, model.get_vocab_size())
    yield from _bad_token_lists(params, model.get_vocab_size())
    if has_v2 and releases.is_in(">=0.14"):
        yield from _long_token_lists(params)


def _numbers_out_of_range(params: SamplingParams, vocabulary: int) -> Iterator[tuple[str, str]]:
    for name in params.__struct_fields__:
        value = getattr(params, name)
        if isinstance(value, float) and not math.isfinite(value):
            yield name, "must be a finite number"
        if isinstance(value, int) and name != "seed" and abs(value) >= 2**31:
            yield name, "does not fit in 32 bits"
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocabulary:
            yield name, f"can be at most {vocabulary}, the size of the vocabulary"
    if not 1 / _LARGEST_FACTOR <= params.repetition_penalty <= _LARGEST_FACTOR:
        yield "repetition_penalty", f"must be between {1 / _LARGEST_FACTOR} and {_LARGEST_FACTOR}"
    if params.temperature > _LARGEST_FACTOR:
        yield "temperature", f"can be at most {_LARGEST_FACTOR}"
    if not all(bias <= _LARGEST_BIAS for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", f"must hold numbers up to {_LARGEST_BIAS}"


def _bad_token_lists(params: SamplingParams, vocabulary: int) -> Iterator[tuple[str, str]]:
    for name in ("allowed_token_ids", "logit_bias", "logprob_token_ids", "stop_token_ids"):
        # Without min_tokens a stop token is only compared, and a checkpoint may name a stale one.
        is_index = name != "stop_token_ids" or params.min_tokens
        valid = range(vocabulary) if is_index else range(-_INT64, _INT64)
        if bad := [id for id in getattr(params, name, None) or () if int(id) not in valid]:
            yield name, f"has the token id {bad[0]}, and the vocabulary has {vocabulary} tokens"
    banned = {id for id, bias in (params.logit_bias or {}).items() if bias < -_LARGEST_BIAS}
    banned.update(word[0] for word in params.bad_words_token_ids or () if len(word) == 1)
    banned.update(params.all_stop_token_ids if params.min_tokens else ())
    if banned.issuperset(params.allowed_token_ids or range(vocabulary)):
        yield "allowed_token_ids", "leaves no token beside bad_words, logit_bias and min_tokens"


def _long_token_lists(params: SamplingParams) -> Iterator[tuple[str, str]]:
    """Yield the token lists that exceed Model Runner V2's fixed-width tables."""
    stops = params.all_stop_token_ids if params.min_tokens else ()
    words = params.bad_words_token_ids or ()
    if not (params.allowed_token_ids or params.logit_bias or stops or words):
        return
    from vllm import envs
    from vllm.v1.worker.gpu.sample import logit_bias as limits

    sizes = [
        (
            "allowed_token_ids",
            len(params.allowed_token_ids or ()),
            limits.MAX_NUM_ALLOWED_TOKEN_IDS,
        ),
        ("logit_bias", len(params.logit_bias or ()), limits.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", len(stops), limits.MAX_NUM_STOP_TOKEN_IDS),
        ("bad_words", len(words), getattr(envs, "VLLM_MAX_NUM_BAD_WORDS", 128)),
        ("bad_words", sum(map(len, words)), getattr(envs, "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", 1024)),
    ]
    for name, size, limit in sizes:
        if size > limit:
            yield name, f"comes to {size} entries, and the engine takes at most {limit}"


def _bad_request(parameter: str, message: str) -> Exception:
    """Return the exception for which the server answers 400."""
    if not releases.is_in(">=0.14"):
        return ValueError(message)
    from vllm.exceptions import VLLMValidationError

    error: Exception = VLLMValidationError(message, parameter=parameter)
    return error
