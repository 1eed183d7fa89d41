"""Whether the branch that a site stands in is taken under one release.

A test that cannot be decided counts as passed, since some user's settings will pass it. The
exception is one that may be a way of telling the host's releases apart.
"""

from __future__ import annotations

import ast
import re
from weakref import WeakKeyDictionary

from patchkit._checks.bodies.variables import assigned
from patchkit._static.inference.frames import Frame, statements
from patchkit._static.inference.members import Members
from patchkit._static.inference.values import ANYTHING
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import Function, dotted, last_name, literal_key
from patchkit._static.plugin.conditions import Conditions, negated
from patchkit._static.plugin.reach import Exposure, exposure_of
from patchkit._static.plugin.sites import Branch
from patchkit._static.symbols.lookups import Defined, Lookup, Outside, Package
from patchkit._static.uses.attributes import holder
from patchkit._static.uses.context import AuditContext, class_of

_INTROSPECTION = frozenset(
    {
        "signature",
        "getfullargspec",
        "co_varnames",
        "fields",
        "__dataclass_fields__",
        "__struct_fields__",
    }
)
_VERSION = frozenset({"version", "release"})
# Any other word beside "version" says that it is the version of something else.
_NEUTRAL = _VERSION | {
    "",
    "current",
    "get",
    "installed",
    "is",
    "new",
    "old",
    "parsed",
    "str",
    "tuple",
}
_NUMBER = re.compile(r"v?\d+\.\d+")
_RANGE = re.compile(r"(?:[<>=!~]=?\d[\d.*]*,? ?)+")
_DEEPEST = 3
_Block = tuple[ast.Try | ast.If, set[str]]
_blocks: WeakKeyDictionary[ast.AST, list[_Block]] = WeakKeyDictionary()


class Branches(Conditions):
    """Decides a plugin's tests with the help of inference, so ``hasattr`` on the host too."""

    def __init__(self, context: AuditContext) -> None:
        super().__init__(context.plugin.resolver, context.host)
        self._context = context
        self._known: dict[ast.expr, bool | None] = {}
        self._telling: dict[ast.expr, bool] = {}
        self._at: tuple[Module, Frame | None] | None = None

    def exposure(self, module: Module, branch: Branch, name: str) -> Exposure:
        """What a fault about ``name`` would do inside the branch."""
        test, self._at = branch.test, (module, branch.frame)
        if test not in self._known:
            self._known[test] = self.decide(module, test)
        if (decided := self._known[test]) is not None:
            return exposure_of(decided if branch.outcome else negated(decided))
        if name and any(literal_key(node) == name for node in ast.walk(test)):
            return Exposure.HANDLED
        if test not in self._telling:
            self._telling[test] = self._tells(module, test, 0)
        return Exposure.MAY_FAIL if self._telling[test] else Exposure.FAILS

    def decide(self, module: Module, test: ast.expr, depth: int = 0) -> bool | None:
        if isinstance(test, ast.Call) and last_name(test) == "hasattr" and len(test.args) == 2:
            return self._has(module, test.args[0], str(literal_key(test.args[1])))
        if (value := self._local(module, test)) and not isinstance(value, ast.Constant):
            return super().decide(module, value, depth + 1)
        return super().decide(module, test, depth)

    def _frame(self, module: Module) -> Frame | None:
        return self._at[1] if self._at and module is self._at[0] else None

    def _has(self, module: Module, owner: ast.expr, name: str) -> bool | None:
        """Decide ``hasattr``. An instance never gets a "no", since it may gain anything."""
        context = self._context
        values = context.inference.of(context.resolver.view(module), self._frame(module), owner)
        if len(values) != 1 or values[0] == ANYTHING or not name.isidentifier() or name == "None":
            return None
        found: Members | bool | None = None
        if isinstance(values[0], Package):
            found = context.resolver.descend(Lookup(True, (values[0],)), [name]).exists
        elif class_of(values[0]):
            found = holder(context, values[0], name)
            if isinstance(found, Members):
                return True if name in found.scope.names else None
            found = found if isinstance(values[0], Defined) else None
        return None if found is None or (not found and context.stores(name)) else bool(found)

    def _local(self, module: Module, node: ast.expr) -> ast.expr | None:
        """What a local variable was set to, if it is set once."""
        frame = self._frame(module)
        for around in frame.chain() if frame and isinstance(node, ast.Name) else ():
            if bindings := around.bindings.get(getattr(node, "id", "")):
                value = bindings[0].value
                is_plain = len(bindings) == 1 and not bindings[0].steps
                return value if is_plain and isinstance(value, ast.expr) else None
        return None

    def _tells(self, module: Module, test: ast.AST, depth: int) -> bool:
        """Whether the code may be a way of telling the host's releases apart."""
        for node in ast.walk(test):
            if isinstance(node, ast.Try) and self._imports_host(node):
                return True
            if isinstance(node, ast.Call) and self._probes_host(module, node, depth):
                return True
            if isinstance(node, ast.Name | ast.Attribute) and (
                last_name(node) in _INTROSPECTION
                or self._is_version(module, node)
                or (depth < _DEEPEST and self._stands_for_such(module, node, depth))
            ):
                return True
        return False

    def _imports_host(self, block: ast.AST) -> bool:
        imports = (
            node for node in ast.walk(block) if isinstance(node, ast.Import | ast.ImportFrom)
        )
        names = (getattr(node, "module", None) or node.names[0].name for node in imports)
        return any(self._context.facts.tree.holds(name.partition(".")[0]) for name in names)

    def _probes_host(self, module: Module, call: ast.Call, depth: int) -> bool:
        name, texts = last_name(call), [str(literal_key(each)) for each in call.args]
        if name in ("find_spec", "version"):
            return any(
                text.partition(".")[0] in (self._host.package, self._host.name) for text in texts
            )
        if name == "hasattr" or (name == "getattr" and len(texts) == 3):
            # A name that the plugin sets is its own mark, such as an apply-once flag.
            if len(texts) < 2 or self._context.stores(texts[1]):
                return False
            return self._is_hosts(module, call.args[0], name == "hasattr") or (
                name == "hasattr" and depth > 0
            )
        is_about_host = self._host.package in name.lower() and any(map(_NUMBER.match, texts))
        return is_about_host or any(map(_RANGE.fullmatch, texts))

    def _is_version(self, module: Module, node: ast.expr) -> bool:
        words = set(last_name(node).lower().replace(self._host.package, "").split("_"))
        if not words & _VERSION:
            return False
        if self._host.package in last_name(node).lower() or self._is_host_version(module, node):
            return True
        things = self._plugin.evaluate(module, ast.Name((dotted(node) or [""])[0])).things
        return words <= _NEUTRAL and not any(isinstance(thing, Outside) for thing in things)

    def _is_hosts(self, module: Module, owner: ast.expr, instances_too: bool) -> bool:
        context = self._context
        values = context.inference.of(context.resolver.view(module), self._frame(module), owner)
        return any(
            context.facts.tree.holds(value.name.partition(".")[0])
            if isinstance(value, Package)
            else context.resolver.is_hosts(class_of(value) if instances_too else value)  # type: ignore[arg-type]
            for value in values
        )

    def _stands_for_such(self, module: Module, node: ast.expr, depth: int) -> bool:
        if value := self._local(module, node):
            return self._tells(module, value, depth + 1)
        frame = self._frame(module)
        if frame and len(frame.bindings.get(getattr(node, "id", ""), ())) > 1:
            return self._chooses(module, frame.node, last_name(node), depth)
        for thing in self._plugin.evaluate(module, node).things:
            if isinstance(thing, Defined) and isinstance(thing.node, Function):
                if len(thing.node.body) <= 5 and self._tells(thing.module, thing.node, depth + 1):
                    return True
            elif isinstance(thing, Defined) and (value := assigned_value(thing.node)):
                name = last_name(getattr(thing.node, "targets", [node])[0])
                if self._tells(thing.module, value, depth + 1) or (
                    thing.node not in thing.module.node.body
                    and self._chooses(thing.module, thing.module.node, name, depth)
                ):
                    return True
        return False

    def _chooses(self, module: Module, scope: ast.AST, name: str, depth: int) -> bool:
        """Whether a ``try`` of the host's imports, or a version test, sets the variable."""
        return any(
            self._imports_host(block)
            if isinstance(block, ast.Try)
            else self._tells(module, block.test, depth + 1)
            for block, names in _branching_blocks(scope)
            if name in names
        )


def _branching_blocks(scope: ast.AST) -> list[_Block]:
    """Each ``if`` and ``try`` of a scope, with the variables that it sets."""
    if scope not in _blocks:
        blocks = (block for block, _ in statements(getattr(scope, "body", None)))
        _blocks[scope] = [(b, assigned([b])) for b in blocks if isinstance(b, ast.Try | ast.If)]
    return _blocks[scope]
