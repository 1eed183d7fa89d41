"""``audit --fix``: the rewrites that are certain, so that a plugin runs on every audited release.

Each replaces the text between two positions of the syntax tree, so the rest of a file keeps its
bytes: comments, layout, line ends and encoding.
"""

from __future__ import annotations

import ast
import copy
import difflib
import io
import os
import re
import tokenize
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from patchkit._checks.signatures import Misfit, Mismatch
from patchkit._declare import Target
from patchkit._static.audit.rows import Audit, NamedRow, Row
from patchkit._static.gate.results import GateVerdict
from patchkit._static.inference.values import is_function
from patchkit._static.parsing.fingerprint import fingerprint
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function
from patchkit._static.plugin.sites import Handled
from patchkit._static.symbols.facts import SourceFacts, body_of
from patchkit._static.symbols.lookups import Defined
from patchkit._static.symbols.releases import read

_LONGEST_LINE = 88
_LEAST_ALIKE = 0.5
"""How much of its text a moved definition must have kept, to count as the same one."""
_Position = tuple[int, int]
"""A line, and an offset in its UTF-8 bytes, as ``ast`` counts them."""


class _Splice(NamedTuple):
    start: _Position
    end: _Position
    text: str


class _Fix(NamedTuple):
    rows: Sequence[Row]
    splices: Sequence[_Splice]


class Fixed(NamedTuple):
    """The new contents of the files, and the audit of the plugin with them."""

    files: dict[Path, bytes]
    sites: int
    audit: Audit


def fix(before: Audit, audit: Callable[[Mapping[Path, bytes]], Audit]) -> Fixed:
    """Work out the fixes, and keep those that a second audit bears out. Nothing is written."""
    assert before.since
    with ExitStack() as stack:
        since = stack.enter_context(read(before.since))
        hosts = [stack.enter_context(read(release, [before.since])) for release in before.releases]
        fixes = [*_import_fixes(before, since, hosts), *_override_fixes(before, hosts)]
    while fixes:
        by_file: dict[str, list[_Splice]] = defaultdict(list)
        for each in fixes:
            by_file[each.rows[0].file] += each.splices
        files = {
            Path(file): _spliced(Path(file).read_bytes(), found) for file, found in by_file.items()
        }
        after = audit({path.parent.resolve() / path.name: text for path, text in files.items()})
        if not (rejected := _rejected(fixes, by_file, before, after)):
            return Fixed(files, sum(len(each.rows) for each in fixes), after)
        fixes = [each for each in fixes if each not in rejected]
    return Fixed({}, 0, before)


def unified_diff(path: Path, content: bytes) -> str:
    """The change to a file, as ``git apply`` takes it."""
    old, new = (_decoded(each, keep_mark=True)[0] for each in (path.read_bytes(), content))
    name = Path(os.path.relpath(path)).as_posix()
    lines = difflib.unified_diff(old, new, f"a/{name}", f"b/{name}")
    return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines)


def _is_newly_broken(row: Row) -> bool:
    return any(o.verdict is GateVerdict.BROKEN and not o.is_old for o in row.outcomes)


# Moved and renamed imports


def _import_fixes(audit: Audit, since: SourceFacts, hosts: Sequence[SourceFacts]) -> Iterator[_Fix]:
    by_statement: dict[ast.ImportFrom, dict[str, tuple[NamedRow, list[Target]]]] = defaultdict(dict)
    for row in filter(_is_newly_broken, audit.rows):
        if (
            isinstance(row, NamedRow)
            and isinstance(row.site.node, ast.ImportFrom)
            and row.site.target.path
        ):
            is_tried = any(isinstance(guard, Handled) for guard in row.site.guards)
            if not is_tried and (places := _places(row.site.target, since, hosts)):
                by_statement[row.site.node][row.site.target.name] = row, places
    for node, moved in by_statement.items():
        rows = [row for row, _ in moved.values()]
        by_name = {name: found for name, (_, found) in moved.items()}
        if splice := _new_import(rows[0].site.module, node, by_name):
            yield _Fix(rows, [splice])


def _places(symbol: Target, since: SourceFacts, hosts: Sequence[SourceFacts]) -> list[Target]:
    """Where to try to import a symbol from, in order; nowhere unless each release's is certain."""
    found = [symbol if host.exists(symbol) else _successor(symbol, since, host) for host in hosts]
    if None in found or not since.exists(symbol):
        return []
    places = list(dict.fromkeys([symbol, *filter(None, found)]))
    everywhere = (p for p in places if all(facts.exists(p) for facts in (since, *hosts)))
    return next(([place] for place in everywhere), places)


def _successor(symbol: Target, since: SourceFacts, host: SourceFacts) -> Target | None:
    """The one place that holds the same definition: under its name, or unchanged under another."""
    things = since.find(symbol).things
    if len(things) != 1 or not isinstance(old := things[0], Defined):
        return None
    name = getattr(old.node, "name", symbol.name)
    home = Target(old.module.name, (name,))
    moved = [home] if host.exists(home) else host.new_homes(symbol)
    moved = [
        place
        for place in moved
        if (new := _definition(host, place)) and (place == home or _is_alike(old, new))
    ]
    module = host.resolver.module(old.module.name)
    if not moved and module and hasattr(old.node, "name"):
        fresh = (
            Target(module.name, (each,))
            for each in module.scope.names.keys() - old.module.scope.names.keys()
        )
        moved = [
            place
            for place in fresh
            if (new := _definition(host, place)) and _nameless(new) == _nameless(old)
        ]
        # Two definitions with the same text, such as empty classes, say nothing of which is which.
        others = (
            n for n in old.module.node.body if n is not old.node and type(n) is type(old.node)
        )
        moved = (
            []
            if any(_nameless(Defined(old.module, n)) == _nameless(old) for n in others)
            else moved
        )
    return moved[0] if len(moved) == 1 else None


def _definition(facts: SourceFacts, symbol: Target) -> Defined | None:
    found = facts.find(symbol)
    first = found.things[0] if found.exists and len(found.things) == 1 else None
    return first if isinstance(first, Defined) else None


def _is_alike(old: Defined, new: Defined) -> bool:
    if type(old.node) is not type(new.node) or not hasattr(old.node, "name"):
        return fingerprint([old.node]) == fingerprint([new.node])
    before, after = (
        [line.strip() for line in body_of([each]).text.splitlines()] for each in (old, new)
    )
    return difflib.SequenceMatcher(None, before, after, autojunk=False).ratio() >= _LEAST_ALIKE


def _nameless(definition: Defined) -> str:
    """A fingerprint that leaves out the definition's own name, wherever it stands."""
    node, name = copy.deepcopy(definition.node), getattr(definition.node, "name", None)
    for part in ast.walk(node):
        for field in ("name", "id"):
            if name and getattr(part, field, None) == name:
                setattr(part, field, "_")
    return fingerprint([node])


def _new_import(
    module: Module, node: ast.ImportFrom, places: Mapping[str, list[Target]]
) -> _Splice | None:
    lines = module.lines[node.lineno - 1 : node.end_lineno]
    indent, tail = lines[0][: node.col_offset], lines[-1].encode()[node.end_col_offset :].decode()
    if indent.strip() or tail.lstrip().startswith(";"):
        return None  # it shares its line with another statement
    step = "\t" if "\t" in indent or "\n\t" in module.text else "    "
    groups: dict[tuple[str, ...], list[ast.alias]] = defaultdict(list)
    for alias in node.names:
        found = places.get(alias.name, [Target(str(node.module), (alias.name,))])
        groups[tuple(place.module for place in found)].append(alias)
    # An import has no strings, so each # starts a comment.
    comments = [match[0] for line in lines if (match := re.search("#.*", line))]
    remark = f"  {comments.pop()}" if len(lines) == 1 and comments else ""

    def statement(aliases: list[ast.alias], attempt: int, depth: int) -> list[str]:
        targets = [
            places[a.name][attempt] if a.name in places else Target(str(node.module), (a.name,))
            for a in aliases
        ]
        bound = [alias.asname or alias.name for alias in aliases]
        names = [
            t.name if t.name == b and not a.asname else f"{t.name} as {b}"
            for t, b, a in zip(targets, bound, aliases, strict=True)
        ]
        head = f"{step * depth}from {targets[0].module} import "
        if len(indent + head + ", ".join(names)) <= _LONGEST_LINE:
            return [head + ", ".join(names) + remark]
        return [
            f"{head}({remark}",
            *(f"{step * (depth + 1)}{name}," for name in names),
            f"{step * depth})",
        ]

    new = comments
    for modules, aliases in groups.items():
        for depth in range(len(modules) - 1):
            new += [
                f"{step * depth}try:",
                *statement(aliases, depth, depth + 1),
                f"{step * depth}except ImportError:",
            ]
        new += statement(aliases, len(modules) - 1, len(modules) - 1)
    end = node.lineno + len(lines) - 1, len(lines[-1].encode())
    return _Splice((node.lineno, node.col_offset), end, f"\n{indent}".join(new))


# New optional parameters


def _override_fixes(audit: Audit, hosts: Sequence[SourceFacts]) -> Iterator[_Fix]:
    """Fixes that make an override forward new optional parameters as ``*args, **kwargs``.

    That works on every release, and invents no default.
    """
    for row in filter(_is_newly_broken, audit.rows):
        method = row.site.node
        if row.kind != "override" or not isinstance(method, Function):
            continue
        found = [
            finding.found
            for outcome in row.outcomes
            for finding in outcome.findings
            if not finding.diff
        ]
        lacking = {
            each.parameter
            for each in found
            if isinstance(each, Mismatch) and each.how is Misfit.LACKS
        }
        originals = [
            t.node for host in hosts for t in host.find(row.target).things if is_function(t)
        ]
        is_only_that = all(
            isinstance(each, Mismatch) and each.how is Misfit.LACKS for each in found
        )
        if not is_only_that or any(lacking & _required(node) for node in originals):  # type: ignore[arg-type]
            continue
        calls = [
            n
            for n in ast.walk(method)
            if isinstance(n, ast.Call) and ast.unparse(n.func) == f"super().{method.name}"
        ]
        words = {getattr(n, "id", None) or getattr(n, "arg", None) for n in ast.walk(method)}
        arguments = method.args
        if len(calls) != 1 or {"args", "kwargs"} & words or arguments.vararg or arguments.kwarg:
            continue
        (call,) = calls
        own = [each.arg for each in (*arguments.posonlyargs, *arguments.args)][1:]
        passed = [*call.args, *call.keywords]
        if any(isinstance(a, ast.Starred) for a in call.args) or any(
            k.arg in (None, *lacking) for k in call.keywords
        ):
            continue
        is_positional = len(call.args) == len(own) and not (call.keywords or arguments.kwonlyargs)
        added = "*args, **kwargs" if is_positional else "**kwargs"
        parameters = [n for n in ast.iter_child_nodes(arguments) if hasattr(n, "end_lineno")]
        if parameters:
            last = max(map(_end, parameters))
            where = max(map(_end, passed)) if passed else (_end(call)[0], _end(call)[1] - 1)
            yield _Fix(
                [row],
                [
                    _Splice(last, last, f", {added}"),
                    _Splice(where, where, ", " * bool(passed) + added),
                ],
            )


def _required(function: Function) -> set[str]:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    required = [
        *positional[: len(positional) - len(arguments.defaults)],
        *(a for a, d in named if d is None),
    ]
    return {argument.arg for argument in required}


def _end(node: ast.AST) -> _Position:
    return vars(node)["end_lineno"], vars(node)["end_col_offset"]


# Applying and checking


def _decoded(content: bytes, keep_mark: bool = False) -> tuple[list[str], str]:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    text = content.decode(encoding.removesuffix("-sig") if keep_mark else encoding)
    return list(io.StringIO(text, newline="")), encoding


def _spliced(content: bytes, splices: Sequence[_Splice]) -> bytes:
    lines, encoding = _decoded(content)
    newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    for (first, start), (last, end), text in sorted(splices, reverse=True):
        head, tail = lines[first - 1].encode()[:start], lines[last - 1].encode()[end:]
        lines[first - 1 : last] = [head.decode() + text.replace("\n", newline) + tail.decode()]
    return "".join(lines).encode(encoding)


def _rejected(
    fixes: list[_Fix], splices: Mapping[str, list[_Splice]], before: Audit, after: Audit
) -> list[_Fix]:
    """The fixes that did not mend their site, or that stand in a file which has got worse.

    What a broken import had hidden does not count as worse.
    """

    def old_line(row: Row) -> int:
        line = row.site.line
        for (first, _), (last, _), text in sorted(splices.get(row.file, ())):
            if line <= first + text.count("\n"):
                return min(line, first)
            line -= text.count("\n") - (last - first)
        return line

    def trouble(row: Row) -> set[int]:
        return {
            n
            for n, o in enumerate(row.outcomes)
            if o.verdict in (GateVerdict.BROKEN, GateVerdict.UNKNOWN)
        }

    if not {row.file for row in after.rows} >= splices.keys():  # a file no longer parses
        return [
            each for each in fixes if not any(row.file == each.rows[0].file for row in after.rows)
        ]
    now: dict[object, set[int]] = defaultdict(set)
    for row in after.rows:
        now[row.file, old_line(row), row.kind, row.target.name] |= trouble(row)
    unmended = [
        f for f in fixes if any(now[r.file, r.site.line, r.kind, r.target.name] for r in f.rows)
    ]
    sound: dict[object, set[int]] = defaultdict(set)
    was: dict[object, set[int]] = defaultdict(set)
    for row in before.rows:
        key = row.file, row.site.line, row.kind, row.target.name
        sound[key] |= {
            n for n, outcome in enumerate(row.outcomes) if outcome.verdict is GateVerdict.OK
        }
        was[key] |= trouble(row)
    worse = {key[0] for key in sound if (sound[key] - was[key]) & now[key]}  # type: ignore[index]
    return unmended or [f for f in fixes if f.rows[0].file in worse] or (fixes if worse else [])
