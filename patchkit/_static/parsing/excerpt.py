"""Cuts one definition out of a file by its indentation, to avoid parsing the whole file.

It answers only in the plain case: one unconditional definition of each name on the way.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from patchkit._static.files.trees import Unreadable
from patchkit._static.parsing.syntax import parse

# A top-level class's header, any blank or comment lines, and the indentation of its body.
_CLASS_BODY = re.compile(
    r"^class\b.*?:[ \t]*(?:#[^\n]*)?\n(?:[ \t]*(?:#[^\n]*)?\n)*([ \t]+)", re.M | re.S
)
_ASSIGNMENT = re.compile(r"[ \t]*(?::[^\n=]*)?=(?!=)")
_BINDERS = ("def", "async def", "class", "del")


def excerpt(text: str, path: Sequence[str]) -> ast.stmt | None:
    """The statement that defines ``path``, or ``None`` where only a full parse can tell."""
    if len(path) > 1 and f"\n{'.'.join(path)} =" in text:
        return None
    indent, block = "", text
    for depth, name in enumerate(path):
        if depth:
            body = _CLASS_BODY.search(block)
            if body is None:
                return None
            indent = body[1]
        found = _block(f"\n{block}", indent, name)
        if found is None:
            return None
        block = found
    try:
        statements = parse(f"if 1:\n{block}" if indent else block, "<excerpt>").body
    except Unreadable:
        return None
    if indent and isinstance(statements[0], ast.If):
        statements = statements[0].body
    # A name that is merely bound to another stands for that other's body.
    is_alias = isinstance(getattr(statements[-1], "value", None), ast.Name | ast.Attribute)
    return statements[0] if len(statements) == 1 and not is_alias else None


def _block(text: str, indent: str, name: str) -> str | None:
    """The lines of the only statement at this indentation that binds the name."""
    starts = list(_bindings(text, name))
    level = [start for start, before in starts if re.match(rf"{indent}(?![ \t])", before)]
    if len(level) != 1 or any(start > level[0] for start, _ in starts):
        return None
    start = level[0]
    if _opens_string(text, 0, start):
        return None
    follower = re.compile(rf"\n{_statement_start(indent)}").search(text, start)
    end = follower.start() if follower else len(text)
    if _opens_string(text, start, end):
        return None
    return text[_with_decorators(text, start, indent) : end]


def _bindings(text: str, name: str) -> Iterator[tuple[int, str]]:
    """The start of each line that binds the name, and the text up to the name."""
    # Use str.find: compiling a pattern for the name would take longer than this whole search.
    position = text.find(name)
    while position >= 0:
        start, end = text.rfind("\n", 0, position) + 1, position + len(name)
        before = text[start:position]
        if before.strip() in _BINDERS and before[-1].isspace():
            if not f"_{text[end : end + 1]}".isidentifier():
                yield start, before
        elif not before.strip() and _ASSIGNMENT.match(text, end):
            yield start, before
        position = text.find(name, end)


def _with_decorators(text: str, start: int, indent: str) -> int:
    position = start
    while position > 1:
        position = text.rfind("\n", 0, position - 1) + 1
        line = text[position : text.index("\n", position)]
        if line.startswith(f"{indent}@"):
            start = position
        elif re.match(_statement_start(indent), line) and not _opens_string(text, 0, position):
            break
    return start


def _statement_start(indent: str) -> str:
    """A pattern for a line that is indented no deeper, and is no comment or closing bracket."""
    return rf"[ \t]{{0,{len(indent)}}}[^\s#)\]}}]"


def _opens_string(text: str, start: int, end: int) -> bool:
    """Whether this stretch leaves a triple-quoted string open."""
    return any(text.count(quote * 3, start, end) % 2 for quote in "'\"")
