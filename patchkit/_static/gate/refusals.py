"""Changes that the engine refuses because they would have no effect, or would break the target."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Target
from patchkit._static.inference.constructors import is_dataclass
from patchkit._static.inference.members import decorators
from patchkit._static.parsing.scopes import assigned_value
from patchkit._static.parsing.syntax import last_name
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Outside

_COMPILED_IN = frozenset(
    {"computed_field", "field_serializer", "field_validator", "model_serializer"}
    | {"model_validator", "root_validator", "validator"}
)
_DATA = (ast.Constant, ast.Dict, ast.List, ast.Set, ast.Tuple, ast.DictComp, ast.ListComp)
_NO_MAPPINGS = (
    ast.Constant,
    ast.List,
    ast.Set,
    ast.Tuple,
    ast.ClassDef,
    ast.FunctionDef,
    ast.Lambda,
)
_ADVICE = "so assigning it changes nothing (wrap __init__ instead)"


def refusals(
    facts: SourceFacts, target: Target, host: str, *, is_hook: bool, is_routine: bool
) -> Iterator[Finding]:
    """Why the engine would refuse to put a value in the target's place, if it would.

    ``is_routine`` describes the value.
    """
    causes = [*_futile(facts, target, is_routine), *(_no_hook(facts, target) if is_hook else ())]
    for cause in causes[:1]:
        yield Finding(
            Kind.REFUSED, "in {host}, {found}", target, found=cause, host=host, waivable=False
        )


def entry_refusals(
    facts: SourceFacts, target: Target, host: str, keys: Sequence[str]
) -> Iterator[Finding]:
    """Why the engine would refuse or skip adding these keys to the mapping that is the target."""
    entries = [Target(target.module, target.path, key) for key in keys]
    nodes = _nodes(facts, target)
    if all(
        isinstance(node, _NO_MAPPINGS) and getattr(node, "value", 0) is not None for node in nodes
    ):
        yield Finding(
            Kind.REFUSED, "in {host}, {subject} is no mapping", target, host=host, waivable=False
        )
    elif all(facts.find(entry).exists for entry in entries):
        wording = "{host} has all of the keys of {subject} itself, so the patch is skipped there"
        yield Finding(Kind.OBSOLETE, wording, target, host=host)
    else:
        yield from refusals(facts, entries[0], host, is_hook=False, is_routine=False)


def _nodes(facts: SourceFacts, target: Target) -> list[ast.AST | None]:
    """The node that each branch binds the target to."""
    nodes = (t.node if isinstance(t, Defined) else None for t in facts.find(target).things)
    return [assigned_value(node) or node for node in nodes] or [None]


def _no_hook(facts: SourceFacts, target: Target) -> Iterator[str]:
    nodes = _nodes(facts, target)
    if all(isinstance(node, ast.ClassDef) for node in nodes) and not target.is_entry:
        yield (
            f"{target.name} is a class, and a function in its place would break isinstance and "
            "subclassing (wrap its __init__, or replace it with a subclass)"
        )
    # None is often a placeholder, until some other code puts a function there.
    elif all(isinstance(node, _DATA) and getattr(node, "value", 0) is not None for node in nodes):
        yield f"{target.name} is data, which a function cannot stand in for (use Replace)"


def _futile(facts: SourceFacts, target: Target, is_routine: bool) -> Iterator[str]:
    if target.is_entry:
        mappings = _nodes(facts, Target(target.module, target.path))
        if all(node and last_name(node) == "MappingProxyType" for node in mappings):
            yield f"{target.path[-1]} is not a mapping that can be changed"
        return
    owner = facts.resolver.lookup(target.module, target.owner_path).only_class()
    if owner is None:
        return
    mro, name, subject = facts.resolver.mro(owner), target.name, target.qualname
    outside = {base.name.rpartition(".")[2] for base in mro if isinstance(base, Outside)}
    classes = [base for base in mro if isinstance(base, Defined)]
    records = [
        c
        for c in classes
        if outside & {"BaseModel", "NamedTuple"} or is_dataclass(facts.resolver, c)
    ]
    if any(_has_field(cls, name, "BaseModel" in outside) for cls in records):
        yield f"{subject} is a field, whose default was fixed with the class, {_ADVICE}"
    if all(node and decorators(node) & _COMPILED_IN for node in _nodes(facts, target)):
        yield f"{subject} was compiled into the class's pydantic schema, {_ADVICE}"
    if name == "model_config" and "BaseModel" in outside:
        yield f"pydantic read {subject} when it built the class's schema, {_ADVICE}"
    if name == "__post_init__" and records and facts.find(target).exists is not True:
        yield f"the generated {target.path[-2]}.__init__ calls no __post_init__, {_ADVICE}"
    is_enum = bool(outside & {"Enum", "Flag", "IntEnum", "IntFlag", "StrEnum"})
    if is_enum and name.isupper() and not is_routine:
        yield f"the members of the enum {target.path[-2]} were fixed with the class"


def _has_field(cls: Defined, name: str, is_model: bool) -> bool:
    return not (is_model and name.startswith("_")) and any(
        isinstance(line, ast.AnnAssign)
        and last_name(line.target) == name
        and "ClassVar" not in ast.unparse(line.annotation)
        for line in getattr(cls.node, "body", ())
    )
