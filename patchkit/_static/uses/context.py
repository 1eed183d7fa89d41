"""A plugin under one release: what the rules for its uses need to know of both."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from patchkit._checks.findings import Finding, Kind
from patchkit._declare import Host, Target
from patchkit._static.inference.constructors import constructor
from patchkit._static.inference.expressions import Inference, Installed
from patchkit._static.inference.frames import Frame
from patchkit._static.inference.joined import Joined
from patchkit._static.inference.members import Members
from patchkit._static.inference.values import Instance, Super, Value, Values, is_class, is_function
from patchkit._static.parsing.modules import Module
from patchkit._static.parsing.syntax import Function, last_name
from patchkit._static.plugin.conditions import Conditions
from patchkit._static.plugin.reach import Plugin
from patchkit._static.plugin.sites import Scan, Use
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Lookup


class Declaration(NamedTuple):
    """Where the host defines something, and its signature there."""

    path: str
    line: int
    signature: str


class AuditContext:
    """A plugin and one release of its host: all that the rules ask about either."""

    def __init__(
        self,
        plugin: Plugin,
        scans: Sequence[Scan],
        host: Host,
        facts: SourceFacts,
        with_drift: bool = False,
    ) -> None:
        self.plugin, self.scans, self.host, self.facts = plugin, scans, host, facts
        self.with_drift = with_drift
        self.label = f"{host.name} {host.version or 'of unknown version'}"
        self.resolver = Joined(
            plugin.resolver, facts.resolver, Conditions(plugin.resolver, host).decide
        )
        self.inference = Inference(self.resolver)
        self._older_texts = cache(partial(_older_texts, facts))
        self.constructor = cache(partial(constructor, self.inference))
        self.declaration = cache(_declaration)
        self.holders: dict[tuple[Value, str], Members | bool | None] = {}
        self._had: dict[tuple[str, str], bool] = {}
        self.patched: set[str] = set()
        """The names that the plugin's patches replace."""
        self.added: set[str] = set()
        """The names that declared patches and overlays add to the host."""
        self.overlays = {cls: owner for scan in scans for cls, owner in scan.overlays.items()}
        for use in self._classes:
            assert isinstance(use.node, ast.ClassDef)
            owner = self.overlays.get(use.node)
            for base in use.node.bases if use.frame or owner else ():
                # An overlay's methods run on the owner's instances, as a subclass's would.
                meant = owner if isinstance(base, ast.Subscript) and base.slice is owner else base
                if meant and (things := tuple(filter(is_class, self.values(use, meant)))):
                    self.resolver.local_bases[base] = Lookup(True, things)
        self.inference.users_of_mixin = self.users_of_mixin
        self.inference.calls_of = self._calls_of

    def finding(self, kind: Kind, wording: str, subject: Hashable, **fields: Any) -> Finding:
        """A finding about this release. It is a doubt unless ``certain`` is given."""
        return Finding(kind, wording, subject, host=self.label, **{"certain": False, **fields})

    def hosts(self, mro: Iterable[Members]) -> list[Members]:
        """Those of the classes that are the host's."""
        return [members for members in mro if self.resolver.is_hosts(members.cls)]

    def users_of_mixin(self, cls: Defined) -> list[Defined]:
        """For a plugin's class without a base of the host's, its subclasses that have one."""
        if not cls.module.is_view or self.hosts(self.inference.mro(cls)):
            return []
        return [each for each in self.subclasses(cls) if self.hosts(self.inference.mro(each))]

    def _calls_of(self, name: str) -> Iterator[tuple[Module, Frame | None, ast.Call]]:
        for use in self._calls.get(name, ()):
            assert isinstance(use.node, ast.Call)
            yield self.module(use), use.frame, use.node

    def module(self, use: Use) -> Module:
        return self.resolver.view(use.module)

    def values(self, use: Use, node: ast.expr) -> Values:
        return self.inference.of(self.module(use), use.frame, node)

    def install(self, function: ast.AST | None, target: Target, position: int = 0) -> None:
        """Take note of a patch, before any use is looked at."""
        self.patched.add(".".join(target.path[-2:]))
        if function and not target.is_entry:
            original = next(filter(is_function, self.facts.find(target).things), None)
            owner = self.facts.resolver.lookup(target.module, target.owner_path).only_class()
            self.inference.installed[function] = Installed(original, owner, position)

    def is_patched(self, function: Target, call: ast.Call) -> bool:
        """Whether the call may reach a replacement, and not an original saved by another name."""
        return (
            function.qualname in self.patched
            and last_name(
                getattr(call.func, "value", call) if isinstance(call.func, ast.Subscript) else call
            )
            in function.path
        )

    def texts_with(self, word: str) -> list[tuple[str, str]]:
        return self.facts.index(self.host.package).texts_with(word)

    def had(self, cls: Target, word: str) -> bool:
        """Whether an older release has the word in the file of the class."""
        if (key := (cls.module, word)) not in self._had:
            self._had[key] = any(word.encode() in text for text in self._older_texts(cls.module))
        return self._had[key]

    def hint(self, cls: Target, name: str) -> str:
        """A hint for a missing member, only if an older release had it, which is rare."""
        return self.facts.renamed(cls, name) if self.had(cls, name) else ""

    def subclasses(self, cls: Defined) -> list[Defined]:
        """The plugin's subclasses of a class."""
        return self._subclasses.get(cls.node, [])

    def stores(self, name: str) -> list[Use]:
        """Where the plugin assigns to an attribute of this name."""
        return self._stores.get(name, [])

    def reads(self, name: str) -> bool:
        return name in self._reads

    def reads_from(self, cls: Defined, name: str) -> bool:
        """Whether the plugin reads the attribute from something that may be of this class."""
        return any(
            self.may_be(cls, owner)
            for use in self._reads.get(name, ())
            for owner in self.owners(use)
        )

    def owners(self, use: Use) -> list[Defined]:
        """The known classes of the object whose attribute a use reads or sets."""
        assert isinstance(use.node, ast.Call | ast.Attribute)
        owner = use.node.args[0] if isinstance(use.node, ast.Call) else use.node.value
        return [cls for cls in map(class_of, self.values(use, owner)) if cls]

    def may_be(self, one: Defined, other: Defined) -> bool:
        """Whether one of two classes is the other, or a subclass of it."""
        pairs = ((one, other), (other, one))
        return any(base.node is b.node for a, b in pairs for base in self.inference.mro(a))

    def calls(self, name: str) -> bool:
        return any(name in scan.called for scan in self.scans)

    def hands_over(self, name: str) -> bool:
        """Whether the plugin passes a class on, or spells it in a string, for others to build."""
        return any(name in scan.handed_over for scan in self.scans)

    @cached_property
    def _stores(self) -> dict[str, list[Use]]:
        return _merged(scan.stores for scan in self.scans)

    @cached_property
    def _reads(self) -> dict[str, list[Use]]:
        return _merged(scan.reads for scan in self.scans)

    @cached_property
    def _calls(self) -> dict[str, list[Use]]:
        return _merged(scan.calls for scan in self.scans)

    @cached_property
    def _classes(self) -> list[Use]:
        return [use for scan in self.scans for use in scan.uses if use.how == "class"]

    @cached_property
    def _subclasses(self) -> dict[ast.AST, list[Defined]]:
        subclasses = defaultdict(list)
        for use in self._classes:
            cls = Defined(self.module(use), use.node)
            for members in self.inference.mro(cls, skip=1):
                subclasses[members.node].append(cls)
        return dict(subclasses.items())


def class_of(value: Value) -> Defined | None:
    """The class that a value is, or is an instance of."""
    if isinstance(value, Instance | Super):
        return value.cls
    return value if is_class(value) else None


def symbol_of(thing: Defined, *path: str) -> Target:
    """The target that names a top-level definition, or a member of it."""
    return Target(thing.module.name, (getattr(thing.node, "name", ""), *path))


def _declaration(thing: Defined) -> Declaration:
    node, line = thing.node, getattr(thing.node, "lineno", 1)
    text = thing.module.lines[line - 1].strip()
    if isinstance(node, Function):
        text = f"def {node.name}({ast.unparse(node.args)})"
        text += f" -> {ast.unparse(node.returns)}" if node.returns else ""
    elif isinstance(node, ast.ClassDef):
        text = f"class {node.name}({', '.join(map(ast.unparse, node.bases))})".removesuffix("()")
    return Declaration(thing.module.path, line, text)


def _merged(tables: Iterable[dict[str, list[Use]]]) -> dict[str, list[Use]]:
    merged: dict[str, list[Use]] = {}
    for name, uses in (item for table in tables for item in table.items()):
        merged.setdefault(name, []).extend(uses)
    return merged


def _older_texts(facts: SourceFacts, module: str) -> list[bytes]:
    return [source[1] for older in facts.older() if (source := older.tree.source_of(module))]
