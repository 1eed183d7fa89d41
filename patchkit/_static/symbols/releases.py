"""Opens releases one at a time, so that memory does not grow with their number."""

from __future__ import annotations

import gc
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from patchkit._errors import UsageError
from patchkit._static.sources import Release
from patchkit._static.symbols.facts import SourceFacts


@contextmanager
def read(release: Release) -> Iterator[SourceFacts]:
    """Facts about a release. A file that was needed and cannot be parsed is an error."""
    # Syntax trees hold no cycles, and collecting among millions of nodes would double the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with release.open() as tree:
            facts = SourceFacts(tree)
            yield facts
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    finally:
        if was_collecting:
            gc.enable()
    for problem in facts.resolver.unreadable.values():
        python = f"Python {platform.python_version()}"
        raise UsageError(f"{release.origin}: {problem} (as {python} reads it)")
    facts.resolver.forget()


def host_packages(releases: Sequence[Release]) -> Callable[[str], bool]:
    """Tells whether a top-level package belongs to any of the releases."""
    packages: set[str] = set()
    for release in releases:
        with release.open() as tree:
            names = (name.removesuffix(".py") for name in tree.entries(""))
            packages.update(filter(tree.holds, names))
    return packages.__contains__
