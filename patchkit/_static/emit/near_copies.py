"""Writes edits in place of a replacement that is a near copy of the host's function."""

from __future__ import annotations

import ast
import builtins
import dis
from collections.abc import Callable, Collection, Sequence

from patchkit._checks.bytecode import nested
from patchkit._declare import Target
from patchkit._static.emit.drafts import Draft, DraftEdit
from patchkit._static.emit.hunks import hunks, shape
from patchkit._static.emit.layout import FileLayout, bound_by
from patchkit._static.files.trees import Unreadable
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function, bytecode_of, last_name
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Outside

# These mean something else in another module or class.
_BOUND_TO_PLACE = frozenset({"globals", "eval", "exec", "super", "__class__", "__file__"})


class NearCopies:
    def __init__(
        self, plugin: SourceFacts, file: Callable[[Module], FileLayout], patched: Collection[Target]
    ) -> None:
        self._plugin, self._file = plugin, file
        self._patched = {target.name for target in patched if len(target.path) == 1}

    def edits(self, draft: Draft, hosts: Sequence[SourceFacts]) -> list[DraftEdit]:
        """None unless the same ones give the plugin's function on each release."""
        target, symbol = draft.row.target, draft.value.symbol
        ours = _function(self._plugin, symbol) if symbol else None
        # With an edit there is no original left, and the class that is meant must be the host's.
        if not ours or target.is_entry or self._patched & {*target.owner_path}:
            return []
        if any(_keeps_original(file, target) for file in (draft.file, self._file(ours[0]))):
            return []
        found = [self._on(host, draft, *ours) for host in hosts]
        return found[0] if found and all(edits == found[0] for edits in found) else []

    def _on(self, host: SourceFacts, draft: Draft, home: Module, ours: Function) -> list[DraftEdit]:
        target = draft.row.target
        found = _function(host, target)
        if not found or (len(target.path) == 1 and found[0].name != target.module):
            return []
        (module, theirs), file = found, self._file(home)
        forms = [ast.Name(draft.value.form)] if draft.value.form else []
        head = [ours.args, *forms, *ours.decorator_list]
        names = _globals(ours, home)
        if names is None or type(ours) is not type(theirs) or any(map(_is_rooted, ast.walk(ours))):
            return []
        own = {name for name in names if not self._means_the_same(name, file, host, module)}
        if shape(head, own) != shape([theirs.args, *theirs.decorator_list]):
            return []
        local = {name for node in ast.walk(ours) if node is not ours for name in bound_by(node)}
        # A Ref is read once, so it cannot stand for a global that is set again.
        if not own <= home.scope.names.keys() - file.rebound - local:
            return []
        edits = []
        for hunk in hunks(theirs, ours, own):
            read = {n.id for top in hunk.new for n in ast.walk(top) if isinstance(n, ast.Name)}
            refs = tuple((name, f"{home.name}:{name}") for name in sorted(read & own))
            edits.append(DraftEdit(*hunk.texts, refs))
        return edits

    def _means_the_same(
        self, name: str, file: FileLayout, host: SourceFacts, module: Module
    ) -> bool:
        if name not in file.module.scope.names:
            is_builtin = name in vars(builtins) and not name.startswith("__")
            return is_builtin and name not in module.scope.names and not file.module.scope.stars
        if name in self._patched or name in file.rebound or f"global {name}" in module.text:
            return False
        ours = self._plugin.resolver.evaluate(file.module, ast.Name(name)).things
        theirs = host.resolver.evaluate(module, ast.Name(name))
        if len(ours) != 1 or not isinstance(ours[0], Outside) or not theirs.exists:
            return False
        package, *path = ours[0].name.split(".")
        if host.tree.holds(package):
            ours = host.resolver.lookup(package, path).things
        return ours == theirs.things


def _function(facts: SourceFacts, symbol: Target) -> tuple[Module, Function] | None:
    found = facts.find(symbol)
    thing = found.things[0] if len(found.things) == 1 and found.exists else None
    if isinstance(thing, Defined) and isinstance(thing.node, Function) and thing.exact:
        return thing.module, thing.node
    return None


def _globals(function: Function, module: Module) -> set[str] | None:
    """The names that its body, defaults and decorators look up in its module."""
    try:
        code = bytecode_of([function], module.path)
    except Unreadable:
        return None
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
    heads = (node for top in (*defaults, *function.decorator_list) for node in ast.walk(top))
    return names | {node.id for node in heads if isinstance(node, ast.Name)}


def _is_rooted(node: ast.AST) -> bool:
    if isinstance(node, ast.Global | ast.ClassDef) or getattr(node, "level", False):
        return True
    name = last_name(node)
    return name in _BOUND_TO_PLACE or (name.startswith("__") and not name.endswith("__"))


def _keeps_original(file: FileLayout, target: Target) -> bool:
    dotted = ".".join([target.module, *target.path])
    reads = (node for nodes in file.reads.values() for node in nodes)
    calls = (file.parents[node] for node in file.reads.get("getattr", ()))
    return any(isinstance(n, ast.expr) and file.spelling(n) == dotted for n in (*reads, *calls))
