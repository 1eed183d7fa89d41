"""Whether a use runs under one release.

Nearly every use stands under some ``if``. So one that cannot be decided counts as passed, unless
it may be a way of telling releases apart.
"""

from __future__ import annotations

import ast
import re

from patchkit._static.inference.members import Members
from patchkit._static.inference.values import ANYTHING
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import Function, last_name, literal_key
from patchkit._static.plugin.conditions import Conditions, negated
from patchkit._static.plugin.reach import Exposure, Reach, exposure_of
from patchkit._static.plugin.sites import Branch, Use
from patchkit._static.symbols.lookups import Defined, Lookup, Package
from patchkit._static.uses.attributes import class_of, holder
from patchkit._static.uses.scene import Scene

_TELLS_RELEASES = re.compile(r"version|release|signature|_fields_|find_spec|co_varnames", re.I)
_DEEPEST = 3


class UseGuards(Conditions):
    def __init__(self, scene: Scene, reach: Reach) -> None:
        super().__init__(scene.plugin.resolver, scene.host)
        self._scene, self._reach = scene, reach
        self._decided: dict[ast.expr, bool | None] = {}
        self._use: Use | None = None

    def exposure(self, use: Use, has_problems: bool) -> Exposure:
        """Without problems, all that matters is whether it runs."""
        self._use = use
        name = getattr(use.node, "attr", None)
        found = [Exposure.FAILS]
        for guard in use.guards:
            if not isinstance(guard, Branch):
                found.append(self._reach.of_guard(use.module, guard, use.error))
                continue
            if guard.test not in self._decided:
                self._decided[guard.test] = self.decide(use.module, guard.test)
            if (decided := self._decided[guard.test]) is not None:
                found.append(exposure_of(decided if guard.outcome else negated(decided)))
            elif not has_problems:
                continue
            elif name and any(literal_key(node) == name for node in ast.walk(guard.test)):
                found.append(Exposure.HANDLED)
            elif self._tells(use.module, guard.test, 0):
                found.append(Exposure.MAY_FAIL)
        return min(found)

    def decide(self, module: Module, test: ast.expr, depth: int = 0) -> bool | None:
        if isinstance(test, ast.Call) and last_name(test) == "hasattr" and len(test.args) == 2:
            return self._has(module, test.args[0], test.args[1])
        if (value := self._local(module, test)) and not isinstance(value, ast.Constant):
            return super().decide(module, value, depth + 1)
        return super().decide(module, test, depth)

    def _has(self, module: Module, owner: ast.expr, attribute: ast.expr) -> bool | None:
        """Only of the host's modules and classes: an instance may have been given anything."""
        scene, name = self._scene, str(literal_key(attribute))
        frame = self._use.frame if self._use and module is self._use.module else None
        values = scene.inference.of(scene.resolver.view(module), frame, owner)
        if len(values) != 1 or values[0] == ANYTHING:
            return None
        if isinstance(values[0], Package):
            return scene.resolver.descend(Lookup(True, (values[0],)), [name]).exists
        found = holder(scene, values[0], name) if class_of(values[0]) else None
        if isinstance(found, Members):
            return True if name in found.scope.names else None
        return found if isinstance(values[0], Defined) else None

    def _local(self, module: Module, node: ast.expr) -> ast.expr | None:
        """What a local variable was set to, if it is set once."""
        frame = self._use.frame if self._use and module is self._use.module else None
        for around in frame.chain() if frame and isinstance(node, ast.Name) else ():
            if bindings := around.bindings.get(getattr(node, "id", "")):
                value = bindings[0].value
                is_plain = len(bindings) == 1 and not bindings[0].steps
                return value if is_plain and isinstance(value, ast.expr) else None
        return None

    def _tells(self, module: Module, test: ast.AST, depth: int) -> bool:
        for node in ast.walk(test):
            if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
                continue
            if _TELLS_RELEASES.search(last_name(node)):
                return True
            if last_name(node) == "hasattr" and isinstance(node, ast.Call) and node.args:
                # A name that the plugin sets is its own mark, and no sign of a release.
                is_mark = self._scene.stores(str(literal_key(node.args[-1])))
                if not is_mark and (depth or self._is_hosts(module, node.args[0])):
                    return True
            elif not isinstance(node, ast.Call) and self._means_such(module, node, depth):
                return True
        return False

    def _is_hosts(self, module: Module, owner: ast.expr) -> bool:
        frame = self._use.frame if self._use else None
        values = self._scene.inference.of(self._scene.resolver.view(module), frame, owner)
        return any(
            isinstance(v, Package) or self._scene.resolver.is_hosts(class_of(v)) for v in values
        )

    def _means_such(self, module: Module, node: ast.expr, depth: int) -> bool:
        if depth >= _DEEPEST:
            return False
        if value := self._local(module, node):
            return isinstance(value, ast.Compare | ast.Call) and self._tells(
                module, value, depth + 1
            )
        binding = module.scope.names.get(getattr(node, "id", ""))
        if binding and len(binding.origins) > 1:
            return True  # as a flag is that a try sets
        for thing in self._plugin.evaluate(module, node).things:
            if isinstance(thing, Defined):
                is_short = isinstance(thing.node, Function) and len(thing.node.body) <= 3
                meaning = thing.node if is_short else assigned_value(thing.node)
                if meaning and self._tells(thing.module, meaning, depth + 1):
                    return True
        return False
