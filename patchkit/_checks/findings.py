"""Findings: the ways in which a patch, or a plugin's code, does not fit a release of its host.

A finding is data. Its sentence is made only for display, and no code reads one.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from patchkit._declare import Patch
from patchkit._declare.kinds import Kind

__all__ = ["Finding", "Kind", "Several", "describe", "nearest", "successor", "with_hint"]


class Several(tuple[Hashable, ...]):
    """Several values in one field of a finding."""

    def __str__(self) -> str:
        return ", ".join(map(str, self))


class Finding(NamedTuple):
    """One misfit, or one doubt about a fit."""

    kind: Kind
    wording: str
    """A format string over the next four fields."""
    subject: Hashable = ""
    """What it is about, such as a symbol or an attribute's name."""
    wanted: Hashable = ""
    """What the patch or the plugin expects."""
    found: Hashable = ""
    """What is there instead."""
    host: str = ""
    """The release that was checked, as in ``"vllm 0.20.2"``."""
    hint: str = ""
    """Where a missing name has gone, or the nearest one."""
    certain: bool = True
    """False for a doubt: the facts prove neither that the patch fits nor that it does not."""
    waivable: bool = True
    """False where the patch could not be applied at all, whatever its author knows."""
    diff: str = ""
    place: str = ""
    """The plugin's file and line, where the report does not give them otherwise."""
    remark: str = ""
    """The end of the sentence, such as the condition under which it holds."""

    @property
    def message(self) -> str:
        """The sentence."""
        text = with_hint(self.wording.format_map(self._asdict()), self.hint) + self.remark
        return f"{self.place}: {text}" if self.place else text

    @property
    def subjects(self) -> frozenset[Hashable]:
        """Each thing that it is about."""
        return frozenset(self.subject if isinstance(self.subject, Several) else [self.subject])

    def is_waived_by(self, patch: Patch) -> bool:
        """Whether the patch's ``waive`` sets it aside."""
        return self.waivable and self.kind in patch.waive

    def in_any_release(self, release: str, host: str) -> Finding:
        """The same without the version, so that a report can merge it across releases."""
        return self._replace(host=host) if self.host == release else self


def describe(findings: Iterable[Finding]) -> str:
    """One text for several findings. Those that differ only in ``found`` share a sentence."""
    alike: dict[Finding, list[str]] = {}
    for finding in findings:
        alike.setdefault(finding._replace(found=""), []).append(str(finding.found))
    merged = (f._replace(found=", and ".join(dict.fromkeys(each))) for f, each in alike.items())
    return "; ".join(finding.message for finding in merged)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str:
    """A hint that names the choice closest to ``word``, or nothing where none comes close."""
    close = _closest(word, choices, cutoff)
    return f"the nearest name is {close!r}" if close else ""


def successor(word: str, appeared: Collection[str]) -> str:
    """A hint that names the closest of the new names. One that contains ``word`` comes first."""
    names = [name for name in appeared if len(word) > 3 and word.strip("_") in name]
    close = _closest(word, names, 0.5) or _closest(word, appeared, 0.6)
    return f"the nearest new name is {close!r}" if close else ""


def with_hint(message: str, hint: str | None) -> str:
    """The message, followed by the hint if there is one."""
    return f"{message}; {hint}" if hint else message


def _closest(word: str, choices: Iterable[str], cutoff: float) -> str | None:
    import difflib

    others = sorted({c for c in choices if c != word and (word[:2] == "__" or c[:2] != "__")})
    close = [choice for choice in others if choice.lower() == word.lower()]
    return next(iter(close or difflib.get_close_matches(word, others, n=1, cutoff=cutoff)), None)
