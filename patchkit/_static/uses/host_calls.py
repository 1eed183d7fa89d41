"""The calls that the host makes to a method of some name, found without parsing its files."""

from __future__ import annotations

import ast
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from typing import NamedTuple

from patchkit._checks.signatures import Parameters
from patchkit._checks.subclasses import Override
from patchkit._declare import Target
from patchkit._static.files.trees import module_name
from patchkit._static.inference.members import Members
from patchkit._static.parsing.syntax import dotted, last_name
from patchkit._static.uses.calls import binds, without_launch_options
from patchkit._static.uses.context import AuditContext, symbol_of

_DEFINITION = re.compile(r"^(?:class (\w+)|    (?:async )?def (\w+)|(?:async )?def )", re.M)
_OWN = re.compile(r"\b(?:self|cls|super\(\))\Z")
_LINE_END = re.compile(r"\r\n?|\n")
_LONGEST = 4000
_MOST_FILES = 30
NO_CALL_FAILS = {
    True: "",
    False: ", though no call of the host's fails yet",
    None: ", though none of the host's calls that can be seen fails",
}
"""What a finding adds, for each answer of ``would_fail``."""


class HostCalls(NamedTuple):
    """The host's calls of one function."""

    calls: list[ast.Call]
    is_complete: bool
    """False where the function is also passed around, or called by name or through a base class."""


def would_fail(
    context: AuditContext, pair: Override, supplied: tuple[int, int], found: HostCalls
) -> bool | None:
    """Whether a call of the host's fails, or goes astray, in the plugin's function.

    ``supplied`` is the number of arguments that Python passes by itself, to the original and to the
    new function. ``None`` means that no call which can be seen fails, and that there may be others.
    """
    original, new = pair.original.signature, pair.new.signature
    assert original and new

    def fails(call: ast.Call) -> bool:
        if not binds(original, call, supplied[0]):
            return False  # it is a call of something else
        theirs, ours = (Parameters(*each) for each in zip((original, new), supplied, strict=True))
        passed = zip(call.args, theirs.positional, ours.positional, strict=False)
        is_shifted = any(
            a.name != b.name and (a.name in ours.named or b.name in theirs.named)
            for _, a, b in passed
        )
        return (
            is_shifted
            or pair.new.is_async != pair.original.is_async
            or not binds(new, call, supplied[1])
        )

    if any(map(fails, found.calls)):
        return True
    if found.is_complete and not any(_has_stars(call) for call in found.calls):
        return False
    least = _least_calls(original, supplied[0])
    if least and all(map(fails, least)):
        return True
    taken = Parameters(new, supplied[1])
    lacking = (
        [] if taken.extra else Parameters(original, supplied[0]).named.keys() - taken.named.keys()
    )
    return (
        any(fails(call) for name in sorted(lacking) for call in _indirect_calls(context, name))
        or None
    )


def calls_of_method(context: AuditContext, name: str, mro: Sequence[Members]) -> HostCalls:
    """The calls that may reach the first class's method. They are found without parsing files."""
    if name == "__init__":
        homes = (symbol_of(members.cls) for members in context.hosts(mro)[:1])
        found = (calls_of_function(context, home, calls_only=True) for home in homes)
        return HostCalls([call for each in found for call in each.calls], False)
    if name.startswith(("__", "forward")):
        return HostCalls([], False)
    calls, is_complete = [], True
    mros = [mro, *map(context.inference.mro, context.subclasses(mro[0].cls))]
    for path, text in context.texts_with(name):
        is_complete &= f'"{name}"' not in text and f"'{name}'" not in text
        for match in re.finditer(rf"\.{name}\b(\()?", text):
            own = _OWN.search(text, max(match.start() - 8, 0), match.start())
            if (own and own[0] == "super()") or _is_prose(text, match.start()):
                continue
            if own and not any(_runs_on(each, path, text[: match.start()]) for each in mros):
                continue
            call = next(_parsed(text, match.end()), None) if match[1] else None
            calls += [call] if call else []
            is_complete &= call is not None
    return HostCalls(calls, is_complete)


def calls_of_function(context: AuditContext, symbol: Target, calls_only: bool = False) -> HostCalls:
    """The calls of a function, a Triton kernel or a class at the top level of a module.

    ``calls_only`` skips the files that only mention it, and so is never complete.
    """
    name, calls, is_complete = symbol.name, [], not calls_only
    mention = re.compile(rf"{name}\s*\(" if calls_only else rf"{name}\b")
    wanted = context.facts.find(symbol).things
    for path, text in context.texts_with(name):
        starts = (match.start() for match in mention.finditer(text))
        if not (places := [at for at in starts if not re.match(r"\w", text[at - 1 : at])]):
            continue  # only the ends of longer names
        module = context.facts.resolver.module(module_name(path))
        if module is None or (
            name in module.scope.names
            and context.facts.resolver.evaluate(module, ast.Name(name)).things != wanted
        ):
            continue
        callees: set[ast.AST] = set()
        for node in _nodes_around(module.node, text, places):
            if isinstance(node, ast.Call):
                is_launch = isinstance(node.func, ast.Subscript)
                callee = getattr(node.func, "value", node) if is_launch else node.func
                if dotted(callee)[-1:] == [name] and dotted(callee)[0] not in ("self", "cls"):
                    callees.add(callee)
                    calls.append(without_launch_options(node) if is_launch else node)
            elif isinstance(node, ast.Name | ast.Attribute | ast.alias) and node not in callees:
                is_renamed = (
                    isinstance(node, ast.alias)
                    and node.name == name
                    and node.asname not in (None, name)
                )
                is_complete &= not (is_renamed or dotted(node)[-1:] == [name])
    return HostCalls(calls, is_complete)


def _nodes_around(tree: ast.AST, text: str, places: Sequence[int]) -> Iterator[ast.AST]:
    """Like ``ast.walk``, without the statements that span none of these offsets in the text."""
    lines = [len(_LINE_END.findall(text, 0, place)) + 1 for place in places]
    waiting = deque([tree])
    while waiting:
        yield (node := waiting.popleft())
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                first = min(each.lineno for each in (child, *getattr(child, "decorator_list", ())))
                if not any(first <= line <= (child.end_lineno or line) for line in lines):
                    continue
            waiting.append(child)


def _has_stars(call: ast.Call) -> bool:
    return any(isinstance(a, ast.Starred) for a in call.args) or any(
        not k.arg for k in call.keywords
    )


def _least_calls(signature: Signature, supplied: int) -> list[ast.Call]:
    """The calls with only the required arguments: by position, and by name."""
    parameters = list(signature.parameters.values())[supplied:]
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return []
    required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    value = ast.Constant(None)
    return [
        ast.Call(
            value,
            [value for p in required if p.kind < first],
            [ast.keyword(p.name, value) for p in required if p.kind >= first],
        )
        for first in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    ]


def _indirect_calls(context: AuditContext, keyword: str) -> Iterator[ast.Call]:
    """The calls with this keyword whose callee is a variable, such as a layer or a chosen class."""
    for path, text in context.texts_with(f"{keyword}=")[:_MOST_FILES]:
        module = context.facts.resolver.module(module_name(path))
        places = [match.start() for match in re.finditer(f"{keyword}=", text)]
        for node in _nodes_around(module.node, text, places) if module else ():
            if isinstance(node, ast.Call) and any(each.arg == keyword for each in node.keywords):
                index, name = context.facts.index(context.host.package), last_name(node)
                if not (index.defines(name) or name in ("dict", "partial", "replace", "update")):
                    yield node


def _is_prose(text: str, position: int) -> bool:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return "#" in line or "`" in line or text.count('"""', 0, position) % 2 == 1


def _runs_on(mro: Sequence[Members], path: str, before: str) -> bool:
    """Whether the method in which the text ends can run with the first class as ``self``."""
    cls = method = None
    for match in _DEFINITION.finditer(before):
        cls, method = (cls, match[2]) if match[2] else (match[1], None)
    for members in mro:
        if (members.cls.module.path, members.node.name) == (path, cls):
            return True
        own = members.method(method or "")
        if own and not any(getattr(node, "attr", "") == method for node in ast.walk(own)):
            return False  # it is overridden, and not called through super()
    return False


def _parsed(text: str, start: int) -> Iterator[ast.Call]:
    for end in re.finditer(r"\)", text[start : start + _LONGEST]):
        with suppress(SyntaxError, ValueError):
            call = ast.parse(f"f({text[start : start + end.end()]}", mode="eval").body
            if isinstance(call, ast.Call):
                yield call
