"""The "did you mean" of error messages."""

from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """``" (did you mean 'x'?)"``, or nothing where no choice comes close."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" (did you mean {by_lower_case[nearest[0]]!r}?)" if nearest else ""
