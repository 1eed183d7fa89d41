"""The "did you mean" of error messages."""

from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that is closest to the word, in any letter case, if any is close."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """``" (did you mean 'x'?)"``, or nothing where no choice comes close."""
    match = nearest(word, choices)
    return f" (did you mean {match!r}?)" if match else ""
