"""A change inside a function's body, as the engine and ``check`` see it."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from patchkit._errors import DeclarationError

MATCHED = "<matched>"
"""A name in ``new`` that stands for the code which ``old`` has matched."""


class Rewrite(NamedTuple):
    """Put ``new`` wherever the host's body has ``old``: one expression, or a run of statements."""

    old: Sequence[ast.AST]
    new: Sequence[ast.AST]
    names: Mapping[str, object]
    matches: int
    hook: str | None = None
    """Set where ``old`` counts only as the callee of a call: the name that takes those calls.

    Such a rewrite keeps what it has matched, so several can share a place.
    """

    @property
    def gap(self) -> int | None:
        """The index of a ``...`` between two statements of ``old``. It matches any run of them."""
        inner = enumerate(self.old[1:-1], start=1)
        return next((index for index, node in inner if ast.unparse(node) == "..."), None)

    @property
    def wanted(self) -> str:
        text = "; ".join(" ".join(ast.unparse(node).split()) for node in self.old)
        return f"`{text}(...)`" if self.hook else f"`{text}`"


def parse_snippet(text: object, field: str) -> list[ast.stmt]:
    """Parse a declaration's code, which may be indented. ``field`` names it in the error."""
    if not isinstance(text, str):
        raise DeclarationError(f"{field} must be Python source in a string, not {text!r}")
    try:
        # Not textwrap.dedent, which would change the strings that span lines.
        if not re.match(r"(?:\s*(?:#.*)?\n)*[ \t]+[^\s#]", text):
            return ast.parse(text.rstrip()).body
        block, *rest = ast.parse(f"if 1:\n{text.rstrip()}").body
        return [*block.body, *rest]  # type: ignore[attr-defined]
    except (SyntaxError, ValueError) as error:
        problem = getattr(error, "msg", error)
    raise DeclarationError(
        f"{field} must be an expression or whole statements, not {text!r} ({problem})"
    )


def as_expression(statements: Sequence[ast.stmt]) -> ast.expr | None:
    """The expression, if the statements are just one."""
    is_one = len(statements) == 1
    return statements[0].value if is_one and isinstance(statements[0], ast.Expr) else None


def bound_name(node: ast.AST) -> str | None:
    """The variable that a node gives a value."""
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return getattr(node, "name", None) or getattr(node, "rest", None)


def check_count(count: object, field: str) -> None:
    """Raise ``DeclarationError`` unless ``count`` is a positive integer."""
    if type(count) is not int or count < 1:
        raise DeclarationError(f"{field} must be a whole number from 1 up, not {count!r}")
