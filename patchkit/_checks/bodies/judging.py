"""The rules for a change inside a body: its sites, its calls, and the names that it reads."""

from __future__ import annotations

import ast
import builtins
import dis
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from patchkit._checks.bodies.definitions import Definition, follow, is_kernel
from patchkit._checks.bodies.rewriting import Placed, rewritten, rewritten_tree
from patchkit._checks.bodies.sites import BodySite, find_sites, nearest_code, shortened
from patchkit._checks.bodies.variables import is_read_too_early
from patchkit._checks.bytecode import nested
from patchkit._checks.facts import Routine
from patchkit._checks.findings import Finding, Kind
from patchkit._checks.hints import with_hint
from patchkit._declare.changes.rewrite import Rewrite
from patchkit._errors import Refusal


class HostBody(NamedTuple):
    """The function behind a target."""

    definition: Definition
    module: str
    has_global: Callable[[str], bool | None]


class RewriteJudge:
    """One rewrite, tried by itself on the host's own body."""

    def __init__(self, body: HostBody, rewrite: Rewrite, name: str, host: str) -> None:
        self._body, self._rewrite, self._where = body, rewrite, f"{name} in {host}"
        sites = find_sites(body.definition.node, rewrite)
        self.placed = Placed(rewrite, sites, {name: f"<{name}>" for name in rewrite.names})
        self.code: CodeType | None = None
        """The result, once ``findings`` has got that far."""

    def findings(self, routine_of: Callable[[object], Routine | None]) -> Iterator[Finding]:
        if len(self.placed.sites) != self._rewrite.matches:
            yield Finding(Kind.MISSING_SITE, self._miscount(), waivable=bool(self.placed.sites))
        if not self.placed.sites:
            return
        try:
            self.code = rewritten(self._body.definition, [self.placed])
        except Refusal as cause:
            misfit = f"the edit does not fit {self._where}: {cause}"
            yield Finding(Kind.MISSING_SITE, misfit, waivable=False)
            return
        if self._rewrite.hook and is_kernel(self._body.definition.node):
            misfit = f"{self._where} is a Triton kernel, which cannot call a hook (use Edit)"
            yield Finding(Kind.MISSING_SITE, misfit, waivable=False)
        elif hook := self._rewrite.hook:
            if routine := routine_of(self._rewrite.names[hook]):
                for site in self.placed.sites:
                    yield from self._check_hook(routine, site)
        else:
            yield from self._check_calls(routine_of)
            yield from self._check_names(self.code)

    def _miscount(self) -> str:
        wanted, sites = shortened(self._rewrite.wanted), self.placed.sites
        if not sites:
            hint = nearest_code(self._body.definition.node, self._rewrite)
            return with_hint(f"{self._where} has no {wanted}", hint)
        lines = ", ".join(str(site.line) for site in sites)
        found = f"once (line {lines})" if len(sites) == 1 else f"{len(sites)} times (lines {lines})"
        return (
            f"{self._where} has {wanted} {found}, and the patch has count={self._rewrite.matches}"
        )

    def _check_hook(self, hook: Routine, site: BodySite) -> Iterator[Finding]:
        function = self._body.definition.node
        subject = f"the hook does not fit the call on line {site.line} of {self._where}"
        yield from _binding(hook, follow(function, site.path[:-1]), subject, leading=1)
        if hook.is_async and not isinstance(follow(function, site.path[:-2]), ast.Await):
            # An async function may hand the coroutine on, as to create_task.
            certain = hook.exact and not isinstance(function, ast.AsyncFunctionDef)
            message = f"{subject}: it is async, and the call is not awaited"
            yield Finding(Kind.SIGNATURE, message, certain)

    def _check_calls(self, routine_of: Callable[[object], Routine | None]) -> Iterator[Finding]:
        names = self._rewrite.names
        for node in (node for top in self._rewrite.new for node in ast.walk(top)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                name = node.func.id
                if name in names and (routine := routine_of(names[name])):
                    yield from _binding(routine, node, f"the edit's call does not fit {name}")

    def _check_local(self, name: str) -> Iterator[Finding]:
        definition, sites = self._body.definition, len(self.placed.sites)
        before, after = definition.node, rewritten_tree(definition, [self.placed])
        is_new = name not in _variables(definition.code)
        if (
            is_new
            and _reads_global(definition.code, name)
            and (_count_reads([before], name) > sites * _count_reads(self._rewrite.old, name))
        ):
            problem = f"assigns to {name}, which the rest of the body reads as a global"
        elif is_read_too_early(after, name) and (is_new or not is_read_too_early(before, name)):
            problem = f"reads {name} before it has a value"
        else:
            return
        yield Finding(Kind.MISSING_IMPORT, f"with the edit, {self._where} {problem}")

    def _check_names(self, code: CodeType) -> Iterator[Finding]:
        """What the new code reads, and what the old code had set for the rest of the body."""
        body, trees = self._body, (*self._rewrite.old, *self._rewrite.new)
        words = {word for top in trees for node in ast.walk(top) for word in _identifiers(node)}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in sorted(words.intersection(_variables(code)).difference(parameters)):
            yield from self._check_local(name)
        for name in sorted(words - vars(builtins).keys()):
            if not _may_read(code, name):
                continue
            if exists := body.has_global(name):
                continue
            if _reads_global(code, name) and not _reads_global(body.definition.code, name):
                verb = "does not show" if exists is None else "lacks"
                message = (
                    f"with the edit, {self._where} reads {name}, which is no local variable "
                    f"and which {body.module} {verb} (bind it in names; "
                    "a variable that another edit sets does not count)"
                )
                yield Finding(Kind.MISSING_IMPORT, message, exists is False)


def _identifiers(node: ast.AST) -> Iterator[str]:
    for field in ("id", "name", "asname"):
        if isinstance(word := getattr(node, field, None), str):
            yield word.partition(".")[0]


def _variables(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars}


def _count_reads(trees: Iterable[ast.AST], name: str) -> int:
    nodes = (node for top in trees for node in ast.walk(top))
    return sum(isinstance(node, ast.Name) and node.id == name for node in nodes)


def _may_read(code: CodeType, name: str) -> bool:
    return any(name in part.co_names for part in nested(code))


def _reads_global(code: CodeType, name: str) -> bool:
    parts = (part for part in nested(code) if name in part.co_names)
    steps = (step for part in parts for step in dis.get_instructions(part))
    return any(step.opname == "LOAD_GLOBAL" and step.argval == name for step in steps)


def _binding(routine: Routine, call: ast.Call, subject: str, leading: int = 0) -> Iterator[Finding]:
    """A call must bind. Where it unpacks arguments, those that it spells out must."""
    if routine.signature is None:
        return
    positional = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    is_whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
    leading += routine.form in ("class", "classmethod")
    bind = routine.signature.bind if is_whole else routine.signature.bind_partial
    try:
        bind(*[None] * (leading + len(positional)), **keywords)
    except TypeError as error:
        quote = shortened(" ".join(ast.unparse(call).split()))
        yield Finding(Kind.SIGNATURE, f"{subject}, `{quote}`: {error}", routine.exact)
