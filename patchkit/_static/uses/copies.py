"""``copy``: a function that the plugin has copied from the host, which later changes leave behind.

Two functions are compared by the lines that they share, so a copy may have any name and place.
"""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._static.files.trees import module_name
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.syntax import Function
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.facts import body_of
from patchkit._static.symbols.lookups import Defined
from patchkit._static.uses.context import AuditContext
from patchkit._static.uses.rules import CheckResult, Rule

_FEWEST_LINES = 5
_LEAST_SHARE = 0.5
"""A copy and its original share at least this many lines, and this much of the longer one."""
_DEFINITION = re.compile(r"^(?:class (\w+)|( {4})?(?:async )?def (\w+)|[A-Za-z_@])|^ {4}@", re.M)
_PROSE = re.compile(r'''"""[\s\S]*?"""|(?<!\S)#.*''')


class _Original(NamedTuple):
    symbol: Target
    lines: frozenset[str]


class CopyRule(Rule):
    """Reports drift when the original of a copied function changes.

    Copies are matched to their originals in the first release.
    """

    kind, forms, verb = "copy", ("function",), "has copied"

    def __init__(self) -> None:
        self._originals: dict[Use, _Original] | None = None

    def check(self, context: AuditContext, use: Use) -> CheckResult | None:
        if not context.with_drift:
            return None
        if self._originals is None:
            self._originals = dict(_match(context))
        if (original := self._originals.get(use)) is None:
            return None
        places = [original.symbol]
        if not context.facts.find(original.symbol).things:
            places = context.facts.new_homes(original.symbol)
        things = (thing for place in places for thing in context.facts.find(place).things)
        found = next(filter(is_function, things), None)
        if found is None or _stands_in_for(context, use, found):
            return None
        text = body_of([found]).text
        now, own = significant_lines(text), _own_lines(use)
        is_up_to_date = (
            now != original.lines
            and now - original.lines <= own
            and not own & (original.lines - now)
        )
        return CheckResult(
            original.symbol, {}, "" if is_up_to_date else text, context.declaration(found)
        )


def significant_lines(text: str) -> frozenset[str]:
    """The lines of code, without indentation, comments, docstrings and lone brackets."""
    lines = (line.strip().rstrip(",") for line in _PROSE.sub("", text).split("\n"))
    return frozenset(line for line in lines if len(line) > 5 and line[0] != "@")


def _own_lines(use: Use) -> frozenset[str]:
    return significant_lines("\n".join(use.module.lines[use.node.lineno - 1 : use.node.end_lineno]))


def _stands_in_for(context: AuditContext, use: Use, original: Defined) -> bool:
    """Whether the function replaces or overrides its original, so another site has the drift."""
    place = context.inference.installed.get(use.node)
    if place and place.original and place.original.node is original.node:
        return True
    if not (use.frame and isinstance(use.frame.node, ast.ClassDef)):
        return False
    hosts = context.hosts(context.inference.mro(Defined(context.module(use), use.frame.node)))
    found = context.inference.method(hosts, getattr(use.node, "name", ""))
    return found is not None and found[1] is original.node


def _match(context: AuditContext) -> Iterator[tuple[Use, _Original]]:
    uses = (use for scan in context.scans for use in scan.uses if isinstance(use.node, Function))
    own = {use: lines for use in uses if len(lines := _own_lines(use)) >= _FEWEST_LINES}
    wanted = frozenset().union(*own.values())
    holders: dict[str, list[_Original]] = defaultdict(list)
    for original in _functions(context.facts.index(context.host.package).texts()):
        if len(shared := original.lines & wanted) >= max(
            _FEWEST_LINES, _LEAST_SHARE * len(original.lines)
        ):
            for line in shared:
                holders[line].append(original)
    for use, lines in own.items():
        votes = Counter(original for line in lines for original in holders.get(line, ()))
        path = {*use.module.name.split("."), getattr(use.node, "name", "")}
        ranks = {
            each: (
                count / max(len(lines), len(each.lines)),
                len(path & {*each.symbol.module.split("."), each.symbol.name}),
                str(each.symbol),
            )
            for each, count in votes.items()
            if count >= _FEWEST_LINES and count >= _LEAST_SHARE * max(len(lines), len(each.lines))
        }
        if ranks:
            yield use, max(ranks, key=ranks.__getitem__)


def _functions(files: Iterable[tuple[str, str]]) -> Iterator[_Original]:
    """The host's functions and methods, cut out by their indentation."""
    for path, text in files:
        cls, marks = None, list(_DEFINITION.finditer(text))
        for mark, end in zip(
            marks, [*(each.start() for each in marks[1:]), len(text)], strict=False
        ):
            cls = mark[1] or (cls if mark[0].startswith(" ") else None)
            if mark[3] and (cls or not mark[2]):
                symbol = Target(module_name(path), (cls, mark[3]) if cls else (mark[3],))
                yield _Original(symbol, significant_lines(text[mark.start() : end]))
