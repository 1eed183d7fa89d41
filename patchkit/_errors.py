"""One exception for each situation that a caller may want to handle."""


class PatchkitError(Exception):
    """Base class of everything that patchkit raises."""


class DeclarationError(PatchkitError, ValueError):
    """A declaration is malformed. The message names the field."""


class RequiredPatchError(PatchkitError, RuntimeError):
    """A required patch, or any patch under ``PATCHKIT_STRICT``, could not land.

    It is deliberately no ``ImportError``: hosts catch those around optional imports.
    """


class UsageError(PatchkitError):
    """A command was given something that it cannot use; it exits with status 2."""
