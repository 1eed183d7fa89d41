"""Opens releases one at a time, so that memory does not grow with their number."""

from __future__ import annotations

import gc
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

from patchkit._errors import UsageError
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector. Among millions of tree nodes it doubles the time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def read(release: Release, older: Sequence[Release] = ()) -> Iterator[SourceFacts]:
    """Facts about a release. A file that was needed and cannot be parsed is an error.

    Of the ``older`` releases, oldest first, only those are opened that a question needs.
    """
    try:
        with without_collections(), release.open() as tree, ExitStack() as stack:
            opened = cache(lambda other: SourceFacts(stack.enter_context(other.open())))
            facts = SourceFacts(tree, lambda: map(opened, reversed(older)))
            yield facts
            facts.resolver.forget()
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    for problem in facts.resolver.unreadable.values():
        python = f"Python {platform.python_version()}"
        raise UsageError(f"{release.origin}: {problem} (as {python} reads it)")


def host_packages(releases: Sequence[Release]) -> Callable[[str], bool]:
    """A test of whether a top-level package belongs to any of the releases."""
    packages: set[str] = set()
    for release in releases:
        with release.open() as tree:
            names = (name.removesuffix(".py") for name in tree.entries(""))
            packages.update(filter(tree.holds, names))
    return packages.__contains__
