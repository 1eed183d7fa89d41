"""``WrapCall``: a hook around the calls that the target makes to one callee."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules
from patchkit._declare.changes.rewrite import (
    MATCHED,
    Rewrite,
    as_expression,
    check_count,
    parse_snippet,
)
from patchkit._declare.values import Ref, spell
from patchkit._errors import DeclarationError, Refusal

_READ_THEIR_CALLER = frozenset({"super", "locals", "globals", "vars", "eval", "exec"})


@dataclass(frozen=True)
class WrapCall(Change):
    """Send the target's calls spelled ``callee(...)`` through ``hook(original, *args, **kwargs)``.

    The target's body must hold ``count`` of them. Other callers are untouched.
    """

    callee: str
    hook: Callable[..., Any] | Ref
    count: int = 1

    edits_body = True

    def __post_init__(self) -> None:
        check_count(self.count, "WrapCall: count")
        if not (isinstance(self.hook, Ref) or callable(self.hook)):
            raise DeclarationError(f"WrapCall: hook must be callable or a Ref, not {self.hook!r}")
        if getattr(self._rewrite().old[0], "id", None) in _READ_THEIR_CALLER:
            raise DeclarationError(
                f"WrapCall: {self.callee} reads its caller's frame, so a hook cannot call it "
                "(use Edit)"
            )

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.callee, self.hook)

    def describe(self) -> str:
        count = f", count={self.count}" if self.count != 1 else ""
        return f"WrapCall({self.callee!r}, {spell(self.hook)}{count})"

    def check(self, rules: Rules) -> None:
        rules.fit_rewrite(self._rewrite())

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        hook = installer.load(self.hook)
        if not callable(hook):
            raise Refusal(f"its hook is a {type(hook).__name__}, which cannot be called")
        return installer.rewrite(self._rewrite())

    def _rewrite(self) -> Rewrite:
        callee = as_expression(parse_snippet(self.callee, "WrapCall: callee"))
        if callee is None:
            raise DeclarationError(f"WrapCall: callee must be an expression, not {self.callee!r}")
        # `callee(...)` becomes `bind(hook, callee)(...)`, which leaves the arguments to the host.
        bind, hook, matched = (ast.Name(name, ast.Load()) for name in ("bind", "hook", MATCHED))
        new = ast.Call(bind, [hook, matched], [])
        return Rewrite([callee], [new], {"bind": partial, "hook": self.hook}, self.count, "hook")
