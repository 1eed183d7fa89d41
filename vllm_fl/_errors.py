"""Errors that stop start-up with one sentence."""

from collections.abc import Iterable


class SetupError(ValueError):
    """The environment asks for something that this machine or this vLLM cannot give."""


class UnsupportedFeatureError(ValueError):
    """The configuration uses a feature that the device cannot run."""


def some(names: Iterable[object], most: int = 3) -> str:
    """Return the first few of these names in sorted order, for a message."""
    ordered = sorted(map(str, names))
    more = len(ordered) - most
    return ", ".join(ordered[:most]) + f" and {more} more" * (more > 0)
