"""Notes in a scan the names that a use sets, reads, calls and hands over."""

from __future__ import annotations

import ast

from patchkit._static.parsing.syntax import last_name, literal_key
from patchkit._static.plugin.sites import Scan, Use

_ONLY_LOOK = frozenset({"cast", "isinstance", "issubclass", "super"})
_ONLY_SHAPE = frozenset({"dataclass", "final", "total_ordering"})


def note(scan: Scan, use: Use) -> bool:
    """Whether a rule may have anything to say of it."""
    node = use.node
    if use.how == "unpack":
        value = getattr(node, "value", None)
        return isinstance(value.value if isinstance(value, ast.Await) else value, ast.Call)
    if use.how == "class":
        assert isinstance(node, ast.ClassDef)
        if not _ONLY_SHAPE.issuperset(map(last_name, node.decorator_list)):
            scan.handed_over.add(node.name)
    elif use.how == "call":
        assert isinstance(node, ast.Call)
        _note_call(scan, use, node)
    elif use.how != "base" and isinstance(node, ast.Attribute):
        if use.is_store:
            scan.stores.setdefault(node.attr, []).append(use)
        elif last_name(node.value) != "super":
            scan.read.add(node.attr)
    return use.how != "patch"


def hand_over(scan: Scan, value: ast.expr) -> None:
    if isinstance(value, ast.Name | ast.Attribute):
        scan.handed_over.add(last_name(value))
    elif isinstance(value, ast.Dict | ast.IfExp | ast.List | ast.Tuple):
        for part in ast.iter_child_nodes(value):
            if isinstance(part, ast.expr):
                hand_over(scan, part)


def _note_call(scan: Scan, use: Use, call: ast.Call) -> None:
    name = last_name(call)
    scan.called.add(name)
    if name not in _ONLY_LOOK:
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            hand_over(scan, argument)
    if len(call.args) > 1 and isinstance(attribute := literal_key(call.args[1]), str):
        if name in ("setattr", "__setattr__"):
            scan.stores.setdefault(attribute, []).append(use)
        elif name in ("getattr", "hasattr"):
            scan.read.add(attribute)
