"""Recognises the hand-made ways of patching."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from patchkit._declare import Target
from patchkit._declare.target import is_dotted_name
from patchkit._static.parsing.syntax import last_name
from patchkit._static.plugin.helpers import CONFIGURED, Helper
from patchkit._static.plugin.names import SYS_MODULES, Meaning, Names
from patchkit._static.plugin.sites import How

_MOCK_PATCH = Target("unittest.mock", ("patch",))
_MOCK_PATCH_OBJECT = Target("unittest.mock", ("patch", "object"))


class Mutation(NamedTuple):
    """One assignment to something that the plugin has imported."""

    how: How
    slot: Meaning
    value: ast.expr | None


def by_assignment(target: ast.expr, value: ast.expr | None, names: Names) -> Iterator[Mutation]:
    """The patches in ``owner.name = value`` and ``mapping[key] = value``."""
    if isinstance(target, ast.Attribute):
        yield from (Mutation("assignment", slot, value) for slot in names.meanings(target))
    elif isinstance(target, ast.Subscript):
        yield from _entry(target.value, target.slice, value, names)


def by_call(call: ast.Call, names: Names) -> Iterator[Mutation]:
    """The patches in a call of ``setattr``, ``update``, ``setdefault`` or ``mock.patch``."""
    name = last_name(call)
    first, second, third, *_ = [*call.args, None, None, None]
    if name == "setattr" or names.means(call.func, _MOCK_PATCH_OBJECT):
        for slot in names.members(first, names.key(second)):
            yield Mutation("assignment", slot, third)
    elif names.means(call.func, _MOCK_PATCH):
        for path, _guards in names.module_named(first):
            package, *attributes = path.module.split(".")
            if attributes:
                yield Mutation("assignment", Meaning(Target(package, tuple(attributes))), second)
    elif isinstance(call.func, ast.Attribute) and name in ("setdefault", "__setitem__"):
        yield from _entry(call.func.value, first, second, names)
    elif isinstance(call.func, ast.Attribute) and name == "update":
        pairs: list[tuple[ast.expr | None, ast.expr]]
        pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in call.keywords]
        pairs += zip(first.keys, first.values, strict=True) if isinstance(first, ast.Dict) else ()
        for key, value in pairs:
            yield from _entry(call.func.value, key, value, names)


def by_helper(
    call: ast.Call, helper: Helper, names: Names, decorated: str | None = None
) -> Iterator[Mutation]:
    """The patches in a call of a patch helper. ``decorated`` names the definition below it."""
    owners, rest = helper_owner(call, helper, names)
    spelled = [node for node in rest if isinstance(names.key(node), str)]
    spelled = [n for n in spelled if n in helper.arguments(call, helper.owner | helper.name)][:1]
    values = [n for n in rest if n in helper.arguments(call, helper.value) and n not in spelled]
    value = values[-1] if values and not decorated else None
    is_path = bool(owners) and owners[0].symbol.path != () and not spelled
    # As in helper("module.name", value), where the helper splits the string.
    is_whole = is_path and (
        (helper == CONFIGURED and not decorated) or bool(helper.owner & helper.name)
    )
    if spelled:
        path = str(names.key(spelled[0])).split(".")
    elif is_whole:
        path = []
    elif set(rest) & set(helper.arguments(call, helper.name - helper.value)) and not decorated:
        return  # the name is computed
    else:
        path = [decorated or last_name(value or call.func) * bool(value)]
    if all(part.isidentifier() for part in path):
        for symbol, guards in owners:
            slot = Meaning(Target(symbol.module, (*symbol.path, *path)), guards)
            yield Mutation("assignment", slot, value)


def helper_owner(
    call: ast.Call, helper: Helper, names: Names
) -> tuple[list[Meaning], list[ast.expr]]:
    """What a call of a patch helper names as the owner, and its other arguments."""
    first = next(iter(helper.arguments(call, helper.owner)), None)
    rest = [n for n in (*call.args, *(k.value for k in call.keywords)) if n is not first]
    text = str(names.key(first)).replace(":", ".")
    if isinstance(names.key(first), str) and is_dotted_name(text):
        package, *path = text.split(".")
        return [Meaning(Target(package, tuple(path)))], rest
    return names.meanings(first), rest


def _entry(
    mapping: ast.expr, key: ast.expr | None, value: ast.expr | None, names: Names
) -> Iterator[Mutation]:
    if names.means(mapping, SYS_MODULES):
        yield from (Mutation("module", slot, value) for slot in names.module_named(key))
    elif isinstance(mapping, ast.Attribute) and mapping.attr == "__dict__":
        for slot in names.members(mapping.value, names.key(key)):
            yield Mutation("assignment", slot, value)
    elif names.key(key) is not None:
        for symbol, guards in names.meanings(mapping):
            if not symbol.is_module:
                entry = Target(symbol.module, symbol.path, names.key(key))
                yield Mutation("entry", Meaning(entry, guards), value)
