"""What scanning a plugin yields."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from patchkit._declare import Target
from patchkit._static.inference.frames import Frame
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function

How = Literal["import", "attribute", "assignment", "entry", "module", "fallback"]


class Branch(NamedTuple):
    """A guard: the code runs only where ``test`` comes out as ``outcome``."""

    test: ast.expr
    outcome: bool
    frame: Frame | None = None
    """The function in which the test stands."""


class Handled(NamedTuple):
    """A guard: the code is in a ``try`` or a ``suppress``."""

    handlers: tuple[tuple[frozenset[str], bool], ...]
    """For each ``except`` clause in order: the names that it catches, and whether it goes on."""

    def survives(self, error: type | None) -> bool:
        """Whether the plugin goes on after this error. ``None`` is a fault that raises nothing."""
        names = {cls.__name__ for cls in error.__mro__} if error else set()
        return next((goes_on for caught, goes_on in self.handlers if caught & names), False)


class Fallback(NamedTuple):
    """A guard: the code is in an ``except`` (``failed``) or ``else`` after trying these symbols."""

    tried: tuple[Target, ...]
    failed: bool
    is_probe: bool = False
    """The clause catches what another release's attributes or signatures would raise."""


Guard = Branch | Handled | Fallback


class Unit(NamedTuple):
    """Code that runs as one: the top level of a module, or one of its functions or classes."""

    module: str
    name: str = ""


@dataclass(frozen=True, eq=False)
class Site:
    """One import from the host, or one change to it."""

    module: Module
    line: int
    how: How
    target: Target
    unit: Unit
    guards: tuple[Guard, ...]
    value: ast.expr | None = None
    function: Function | ast.Lambda | ast.ClassDef | None = None
    """The definition that ``value`` names, where it is a function of the same file."""

    source: Target | None = None
    """The symbol that ``value`` names, where it was imported."""
    frame: Frame | None = None
    decorator: ast.expr | None = None
    """The decorator of ``function`` that installs it."""
    node: ast.AST | None = None
    """The statement or the call."""

    @property
    def is_overlaid(self) -> bool:
        """Whether the patch is a member of an overlay: a class that a helper copies to the host."""
        return isinstance(self.node, Function) or (
            self.frame is not None and isinstance(self.frame.node, ast.ClassDef)
        )

    @property
    def kind(self) -> str:
        """``import`` or ``patch``."""
        return "import" if self.how in ("import", "attribute", "fallback") else "patch"


UseForm = Literal["attribute", "call", "result", "class", "as class", "function", "member", "patch"]
"""The form of a use.

``result`` takes a call's result apart. ``as class`` is a base, or what ``isinstance`` tests for.
``member`` is an assignment in a class body.
"""


@dataclass(eq=False, slots=True)
class Use:
    """Code that may lean on the host without naming it. Only inference can tell whether it does."""

    module: Module
    how: UseForm
    node: ast.stmt | ast.expr
    frame: Frame | None
    unit: Unit
    guards: tuple[Guard, ...]

    @property
    def line(self) -> int:
        """The line of the use; for an attribute, the line of its name."""
        return (self.how == "attribute" and self.node.end_lineno) or self.node.lineno

    @property
    def is_store(self) -> bool:
        return isinstance(getattr(self.node, "ctx", None), ast.Store)


class Edge(NamedTuple):
    """One part of the plugin imports or names another."""

    source: Unit
    destination: Target
    guards: tuple[Guard, ...]
    is_import: bool
    is_call: bool = False
    is_always: bool = False
    """It is a statement of the unit's own body, with nothing before it that may leave."""


@dataclass
class Scan:
    """All that scanning one file of a plugin has found."""

    module: Module
    sites: list[Site] = field(default_factory=list)
    foreign_patches: list[Site] = field(default_factory=list)
    """The patches on packages other than the host, the plugin and the standard library."""

    edges: dict[Unit, list[Edge]] = field(default_factory=dict)
    """The edges, by the unit that they start from."""

    own_attributes: set[str] = field(default_factory=set)
    """Attributes that the plugin reads on objects of unknown type, such as ``self``."""

    installs_unnamed_modules: bool = False
    """Whether it assigns to ``sys.modules`` under a computed name."""

    uses: list[Use] = field(default_factory=list)
    stores: dict[str, list[Use]] = field(default_factory=dict)
    """The assignments to an attribute and the calls of ``setattr``, by its name."""

    reads: dict[str, list[Use]] = field(default_factory=dict)
    """The reads of an attribute, other than from ``super()``, by its name."""
    calls: dict[str, list[Use]] = field(default_factory=dict)
    """The calls, by the last name of what is called."""
    overlays: dict[ast.ClassDef, ast.expr] = field(default_factory=dict)
    """The classes whose members a helper copies to the host, each with where they go."""
    unchecked: dict[ast.expr, None] = field(default_factory=dict)
    """The host's names in strings, and those computed at run time, which no site stands for."""

    called: set[str] = field(default_factory=set)
    handed_over: set[str] = field(default_factory=set)
    """The names that it passes on, returns, registers or spells in a string."""
