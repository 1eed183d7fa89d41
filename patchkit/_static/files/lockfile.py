"""The lock file: fingerprints of reviewed bodies, by set, patch, symbol and release."""

from __future__ import annotations

import json
from collections import Counter
from functools import lru_cache
from pathlib import Path

from patchkit._declare import Patch, Target
from patchkit._errors import UsageError

FORMAT = 1

Records = dict[str, dict[str, str]]
"""One patch's fingerprints, by symbol and then by release."""


class Lock:
    """The contents of a lock file."""

    def __init__(self, sets: dict[str, dict[str, Records]] | None = None) -> None:
        self.sets = sets or {}

    def records(self, set_name: str, patch_id: str) -> Records:
        return self.sets.get(set_name, {}).get(patch_id, {})

    def text(self) -> str:
        return json.dumps({"format": FORMAT, "sets": self.sets}, indent=2, sort_keys=True) + "\n"


def reviewed_symbols(patch: Patch, applied: Target | None = None) -> list[tuple[Target, ...]]:
    """The symbols whose bodies matter to a patch, each as the places where it has lived.

    A wrap still runs the host's body, so it depends on that only if ``uses`` says so.
    """
    places = tuple(sorted(patch.targets, key=lambda place: place != applied))
    return [*([places] if patch.change.discards_original else []), *patch.used_targets]


def read_lock(path: Path) -> Lock:
    """Read a lock file, which the caller must not change. One that does not exist is empty."""
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return Lock()
    except OSError as error:
        raise UsageError(f"cannot read the lock file {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"the lock file {path} is unusable: {error}") from error


@lru_cache(maxsize=8)
def _parse(content: bytes) -> Lock:
    if b"\n<<<<<<< " in content:
        raise ValueError("it holds an unresolved merge conflict")
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError('it has no "format" field')
    if document["format"] != FORMAT:
        raise ValueError(f"it has format {document['format']!r}, and this patchkit reads {FORMAT}")
    _validate(document.get("sets"), ["sets"])
    return Lock(document["sets"])


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object, rejecting repeated keys: a merge can leave them, and JSON hides that."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it holds the key {key!r} twice in one object; join the two")
    return dict(pairs)


def _validate(value: object, trail: list[str]) -> None:
    # sets, then set, patch, symbol and release
    if len(trail) == 5:
        if not (
            isinstance(value, str) and len(value) == 16 and not value.strip("0123456789abcdef")
        ):
            raise ValueError(f"{' > '.join(trail)} must be 16 hexadecimal digits, not {value!r}")
    elif isinstance(value, dict):
        for key, inner in value.items():
            _validate(inner, [*trail, key])
    else:
        raise ValueError(f"{' > '.join(trail)} must be an object, not {value!r}")
