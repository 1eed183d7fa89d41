"""One exception for each situation that a caller may want to handle."""

from __future__ import annotations


class PatchkitError(Exception):
    """Base class of everything that patchkit raises."""


class DeclarationError(PatchkitError, ValueError):
    """A declaration is malformed. The message names the field."""


class RequiredPatchError(PatchkitError, RuntimeError):
    """A patch that is required, needed for a feature or under ``PATCHKIT_STRICT`` is missing.

    It is deliberately no ``ImportError``: hosts catch those around optional imports.
    """


class UsageError(PatchkitError):
    """A command was given something that it cannot use; it exits with status 2."""


class Refusal(PatchkitError):
    """A patch cannot be applied.

    It never leaves the engine, which reports the message as the reason.
    """


def describe_error(error: BaseException) -> str:
    """An exception's type and message, even if its ``__str__`` raises."""
    with Contained():
        return f"{type(error).__name__}: {error}"
    return type(error).__name__


class Contained:
    """Catches everything but Ctrl-C, ``sys.exit`` included, and keeps it in ``error``."""

    error: BaseException | None = None

    def __enter__(self) -> Contained:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error = error
        return not isinstance(error, KeyboardInterrupt)
