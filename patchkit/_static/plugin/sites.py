"""What scanning a plugin yields."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from patchkit._declare import Target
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

    @property
    def kind(self) -> str:
        return "import" if self.how in ("import", "attribute") else "patch"

    @property
    def error(self) -> str:
        """What Python raises here if the symbol is missing."""
        return "ImportError" if self.how == "import" else "AttributeError"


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
    edges: list[Edge] = field(default_factory=list)
    own_attributes: set[str] = field(default_factory=set)
    """Attributes that the plugin reads on objects of unknown type, such as ``self``."""

    installs_unnamed_modules: bool = False
    """Whether it assigns to ``sys.modules`` under a computed name."""
