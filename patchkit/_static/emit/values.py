"""Finds a name under which the value of a hand-made patch can be imported."""

from __future__ import annotations

import ast

from patchkit._declare import Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.emit.drafts import DraftValue
from patchkit._static.emit.layout import FileLayout, line_of
from patchkit._static.parsing.syntax import dotted
from patchkit._static.plugin.sites import Site

_FORMS = (["classmethod"], ["staticmethod"], ["property"])


def value_of(file: FileLayout, site: Site) -> DraftValue | None:
    node, form = site.value, ""
    if isinstance(node, ast.Call) and dotted(node.func) in _FORMS and not node.keywords:
        form, node = dotted(node.func)[0], node.args[0] if len(node.args) == 1 else None
    if node is None:
        return None
    # The scanner gives the first of the symbols where branches import several under one name.
    if site.source and file.spelling(node) and (site.source.path or site.how == "module"):
        return DraftValue(site.source)
    if parts := dotted(node):
        name = next(part for part in ast.walk(node) if isinstance(part, ast.Name))
        if _lasts(file, name) and is_dotted_name(file.module.name):
            return DraftValue(Target(file.module.name, tuple(parts)), form=form)
        if file.is_global(name):
            return None
    node = file.value(node) if isinstance(file.value(node), ast.Constant) else node
    try:
        ast.literal_eval(node)
    except (TypeError, ValueError):
        return None
    return DraftValue(literal=ast.unparse(node))


def _lasts(file: FileLayout, name: ast.Name) -> bool:
    """Whether importing the module leaves this value under this name."""
    if not file.is_global(name) or name.id not in file.module.scope.names:
        return False
    is_late = bool(file.functions(name))
    return is_late or all(line_of(binder) <= name.lineno for binder in file.bindings(name))
