"""The rules for a change inside a body: its sites, its calls, and the names that it reads."""

from __future__ import annotations

import ast
import builtins
import dis
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import NamedTuple

from patchkit._checks.bodies.definitions import Definition, follow, is_kernel
from patchkit._checks.bodies.rewriting import Placed, rewritten, rewritten_tree
from patchkit._checks.bodies.sites import BodySite, find_sites, nearest_code, shortened
from patchkit._checks.bodies.variables import unbound_reads
from patchkit._checks.bytecode import nested
from patchkit._checks.facts import Routine
from patchkit._checks.findings import Finding, Kind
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
        self._body, self._rewrite = body, rewrite
        self._finding = partial(Finding, subject=name, host=host)
        sites = find_sites(body.definition.node, rewrite)
        self.placed = Placed(rewrite, sites, {name: f"<{name}>" for name in rewrite.names})
        self.code: CodeType | None = None
        """The result, once ``findings`` has got that far."""

    def findings(self, routine_of: Callable[[object], Routine | None]) -> Iterator[Finding]:
        if len(self.placed.sites) != self._rewrite.matches:
            yield self._miscount()
        if not self.placed.sites:
            return
        try:
            self.code = rewritten(self._body.definition, [self.placed])
        except Refusal as cause:
            wording = "the edit does not fit {subject} in {host}: {found}"
            yield self._finding(Kind.MISSING_SITE, wording, found=str(cause), waivable=False)
            return
        if self._rewrite.hook and is_kernel(self._body.definition.node):
            wording = "{subject} in {host} is a Triton kernel, which cannot call a hook (use Edit)"
            yield self._finding(Kind.MISSING_SITE, wording, waivable=False)
        elif hook := self._rewrite.hook:
            if routine := routine_of(self._rewrite.names[hook]):
                for site in self.placed.sites:
                    yield from self._check_hook(routine, site)
        else:
            yield from self._check_calls(routine_of)
            for problem, certain in _variable_problems(self._body, [self.placed], self.code):
                wording = "with the edit, {subject} in {host} {found}"
                yield self._finding(Kind.MISSING_IMPORT, wording, found=problem, certain=certain)

    def _miscount(self) -> Finding:
        wanted, sites = shortened(self._rewrite.wanted), self.placed.sites
        finding = partial(self._finding, Kind.MISSING_SITE, wanted=wanted)
        if not sites:
            hint = nearest_code(self._body.definition.node, self._rewrite)
            return finding("{subject} in {host} has no {wanted}", hint=hint, waivable=False)
        lines = ", ".join(str(site.line) for site in sites)
        found = f"once (line {lines})" if len(sites) == 1 else f"{len(sites)} times (lines {lines})"
        remark = f", and the patch has count={self._rewrite.matches}"
        return finding("{subject} in {host} has {wanted} {found}", found=found, remark=remark)

    def _check_hook(self, hook: Routine, site: BodySite) -> Iterator[Finding]:
        function = self._body.definition.node
        wording = "the hook does not fit the call on line {wanted} of {subject} in {host}"
        misfit = self._finding(Kind.SIGNATURE, wording, wanted=site.line)
        yield from _binding(hook, follow(function, site.path[:-1]), misfit, leading=1)
        if hook.is_async and not isinstance(follow(function, site.path[:-2]), ast.Await):
            # An async function may hand the coroutine on, as to create_task.
            certain = hook.exact and not isinstance(function, ast.AsyncFunctionDef)
            wording += ": it is async, and the call is not awaited"
            yield misfit._replace(wording=wording, certain=certain)

    def _check_calls(self, routine_of: Callable[[object], Routine | None]) -> Iterator[Finding]:
        names = self._rewrite.names
        for node in (node for top in self._rewrite.new for node in ast.walk(top)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                name = node.func.id
                if name in names and (routine := routine_of(names[name])):
                    wording = "the edit's call does not fit {subject}"
                    yield from _binding(routine, node, Finding(Kind.SIGNATURE, wording, name))


def joint_problem(body: HostBody, rewrites: Sequence[Placed]) -> str | None:
    """A problem that arises only when the rewrites are combined, if there is one."""
    edits = [placed for placed in rewrites if not placed.rewrite.hook]
    if len(edits) < 2:
        return None

    def problems(some: Sequence[Placed]) -> set[str]:
        found = _variable_problems(body, some, rewritten(body.definition, some))
        return {problem for problem, certain in found if certain}

    try:
        new = problems(edits)
        for placed in edits if new else ():
            new -= problems([placed])
    except Refusal as cause:
        return str(cause)
    return f"it {min(new)}" if new else None


def _variable_problems(
    body: HostBody, rewrites: Sequence[Placed], code: CodeType
) -> Iterator[tuple[str, bool]]:
    """What would raise in the rewritten ``code``, and whether that is certain."""
    before, original = body.definition.node, body.definition.code
    after = rewritten_tree(body.definition, rewrites)
    trees = [top for placed in rewrites for top in (*placed.rewrite.old, *placed.rewrite.new)]
    words = {word for top in trees for node in ast.walk(top) for word in _identifiers(node)}
    for name in sorted(words & _variables(code) - _variables(original)):
        replaced = sum(len(p.sites) * _count_reads(p.rewrite.old, name) for p in rewrites)
        if _reads_global(original, name) and _count_reads([before], name) > replaced:
            yield f"assigns to {name}, which the rest of the body reads as a global", True
    if unbound := unbound_reads(after):
        for _, name in sorted(unbound - unbound_reads(before)):
            yield f"reads {name} before it has a value", True
    ours = {alias for placed in rewrites for alias in placed.aliases.values()}
    # A block that an edit moves into a function of its own takes its variables along.
    names = {name for part in nested(code) for name in part.co_names} - ours
    hosts = {name for part in nested(original) for name in _variables(part)}
    for name in sorted(names & (words | hosts) - vars(builtins).keys()):
        exists = body.has_global(name)
        if not exists and _reads_global(code, name) and not _reads_global(original, name):
            verb = "does not show" if exists is None else "lacks"
            yield (
                f"reads {name}, which is no local variable and which {body.module} {verb} "
                "(bind it in names; a variable that another edit sets does not count)",
                exists is False,
            )


def _identifiers(node: ast.AST) -> Iterator[str]:
    for field in ("id", "name", "asname"):
        if isinstance(word := getattr(node, field, None), str):
            yield word.partition(".")[0]


def _variables(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars}


def _count_reads(trees: Iterable[ast.AST], name: str) -> int:
    nodes = (node for top in trees for node in ast.walk(top))
    return sum(isinstance(node, ast.Name) and node.id == name for node in nodes)


def _reads_global(code: CodeType, name: str) -> bool:
    for part in nested(code):
        steps = dis.get_instructions(part) if name in part.co_names else ()
        uses = {step.opname for step in steps if step.argval == name}
        if "LOAD_GLOBAL" in uses or ("LOAD_NAME" in uses and "STORE_NAME" not in uses):
            return True
    return False


def _binding(
    routine: Routine, call: ast.Call, misfit: Finding, leading: int = 0
) -> Iterator[Finding]:
    """The findings if a call's arguments do not bind. Starred arguments are left out."""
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
        wording, found = misfit.wording + ", {found}", f"`{quote}`: {error}"
        yield misfit._replace(wording=wording, found=found, certain=routine.exact)
