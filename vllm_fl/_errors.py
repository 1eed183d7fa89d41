"""Errors that stop start-up with one sentence."""


class SetupError(ValueError):
    """The environment asks for something that this machine or this vLLM cannot give."""


class UnsupportedFeatureError(ValueError):
    """The configuration uses a feature that the device cannot run."""
