"""The clause that follows "it is missing"."""

from __future__ import annotations

from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str:
    """A clause that names the choice closest to ``word``, or nothing where none comes close."""
    import difflib

    others = sorted({c for c in choices if c != word and (word[:2] == "__" or c[:2] != "__")})
    close = [choice for choice in others if choice.lower() == word.lower()]
    close = close or difflib.get_close_matches(word, others, n=1, cutoff=0.65)
    return f"the nearest name is {close[0]!r}" if close else ""


def with_hint(message: str, hint: str | None) -> str:
    return f"{message}; {hint}" if hint else message
