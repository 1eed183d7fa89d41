"""The clause that follows "it is missing"."""

from __future__ import annotations

from collections.abc import Collection, Iterable


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str:
    """A clause that names the choice closest to ``word``, or nothing where none comes close."""
    import difflib

    others = sorted({c for c in choices if c != word and (word[:2] == "__" or c[:2] != "__")})
    close = [choice for choice in others if choice.lower() == word.lower()]
    close = close or difflib.get_close_matches(word, others, n=1, cutoff=cutoff)
    return f"the nearest name is {close[0]!r}" if close else ""


def successor(word: str, appeared: Collection[str]) -> str:
    """The same among new names, where one that only adds to the word comes first."""
    names = [name for name in appeared if len(word) > 3 and word.strip("_") in name]
    closest = nearest(word, names, 0.5) or nearest(word, appeared, 0.6)
    return closest.replace("nearest name", "nearest new name")


def with_hint(message: str, hint: str | None) -> str:
    return f"{message}; {hint}" if hint else message
