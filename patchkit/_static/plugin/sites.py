"""What scanning a plugin yields."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from patchkit._declare import Target
from patchkit._static.inference.frames import Frame
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function

How = Literal["import", "attribute", "assignment", "entry", "module"]


class Branch(NamedTuple):
    """Runs only where ``test`` comes out as ``outcome``."""

    test: ast.expr
    outcome: bool
    is_assertion: bool = False
    """The other outcome raises, so a test that is not understood is taken to pass."""


class Handled(NamedTuple):
    """Sits in a ``try`` or a ``suppress`` that catches these exceptions."""

    exceptions: frozenset[str]


class Fallback(NamedTuple):
    """Sits in an ``except`` (``failed``) or ``else`` clause, after a try of these host symbols."""

    tried: tuple[Target, ...]
    failed: bool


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
    function: Function | ast.Lambda | None = None
    """The definition that ``value`` names, where it is a function of the same file."""

    source: Target | None = None
    """The symbol that ``value`` names, where it was imported."""

    frame: Frame | None = None

    @property
    def kind(self) -> str:
        return "import" if self.how in ("import", "attribute") else "patch"

    @property
    def error(self) -> str:
        """What Python raises here if the symbol is missing."""
        return "ImportError" if self.how == "import" else "AttributeError"


UseForm = Literal["attribute", "call", "unpack", "class", "base", "method", "patch"]
_KINDS = {"class": "abstract", "base": "override", "method": "override"}
_ERRORS = {"attribute": "AttributeError", "unpack": "ValueError"}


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
    def kind(self) -> str:
        return _KINDS.get(self.how, self.how)

    @property
    def line(self) -> int:
        """Of an attribute, that of its name."""
        return (self.how == "attribute" and self.node.end_lineno) or self.node.lineno

    @property
    def is_store(self) -> bool:
        return isinstance(getattr(self.node, "ctx", None), ast.Store)

    @property
    def error(self) -> str:
        return _ERRORS.get(self.how, "TypeError")


class Edge(NamedTuple):
    """One part of the plugin imports or names another."""

    source: Unit
    destination: Target
    guards: tuple[Guard, ...]
    is_import: bool


@dataclass
class Scan:
    module: Module
    sites: list[Site] = field(default_factory=list)
    foreign_patches: list[Site] = field(default_factory=list)
    """Those on packages other than the host, the plugin and the standard library."""

    edges: dict[Unit, list[Edge]] = field(default_factory=dict)
    """By their source."""

    own_attributes: set[str] = field(default_factory=set)
    """Attributes that the plugin reads on objects of unknown type, such as ``self``."""

    installs_unnamed_modules: bool = False
    """Whether it assigns to ``sys.modules`` under a computed name."""

    uses: list[Use] = field(default_factory=list)
    stores: dict[str, list[Use]] = field(default_factory=dict)
    """The assignments to an attribute and the calls of ``setattr``, by its name."""

    read: set[str] = field(default_factory=set)
    """The attributes that it reads, other than from ``super()``."""

    called: set[str] = field(default_factory=set)
    handed_over: set[str] = field(default_factory=set)
    """The names that it passes on, returns, registers or spells in a string."""
