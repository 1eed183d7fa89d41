"""Runs out-of-tree models written when ``compute_logits`` took ``sampling_metadata``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

_NAME = "sampling_metadata"


class SamplingMetadata:
    """A placeholder that such models import for their annotations. They are passed ``None``."""


def initialize_model(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hook for building a model: supplies ``sampling_metadata`` if ``compute_logits`` needs it."""
    model = original(*args, **kwargs)
    compute_logits = getattr(model, "compute_logits", None)
    if compute_logits is not None:
        parameter = inspect.signature(compute_logits).parameters.get(_NAME)
        if parameter is not None and parameter.default is parameter.empty:
            model.compute_logits = partial(_supply_metadata, compute_logits)
    return model


def _supply_metadata(compute_logits: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A legacy model that wraps another passes the argument on by itself.
    if len(args) < 2:
        kwargs.setdefault(_NAME, None)
    return compute_logits(*args, **kwargs)


def process_logits(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hook for ``LogitsProcessor.forward``: drops a legacy model's ``sampling_metadata``."""
    kwargs.pop(_NAME, None)
    # Today's fifth argument, where a release has one, is a flag and never a bias.
    bias_follows = "embedding_bias" in kwargs or (len(args) > 4 and not isinstance(args[4], bool))
    if len(args) > 3 and args[3] is None and bias_follows:
        args = args[:3] + args[4:]
    return original(*args, **kwargs)
