"""A plugin under one release: what the rules for its uses need to know of both."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, partial

from patchkit._declare import Host, Target
from patchkit._static.inference.constructors import constructor
from patchkit._static.inference.expressions import Inference, Installed
from patchkit._static.inference.joined import Joined
from patchkit._static.inference.members import Members
from patchkit._static.inference.values import Value, Values, is_class, is_function
from patchkit._static.parsing.modules import Module
from patchkit._static.plugin.conditions import Conditions
from patchkit._static.plugin.reach import Plugin
from patchkit._static.plugin.sites import Scan, Use
from patchkit._static.symbols.facts import SourceFacts
from patchkit._static.symbols.lookups import Defined, Lookup


class Scene:
    def __init__(self, plugin: Plugin, scans: Sequence[Scan], host: Host, facts: SourceFacts):
        self.plugin, self.scans, self.host, self.facts = plugin, scans, host, facts
        self.label = f"{host.name} {host.version or 'of unknown version'}"
        self.resolver = Joined(
            plugin.resolver, facts.resolver, Conditions(plugin.resolver, host).decide
        )
        self.inference = Inference(self.resolver)
        self._older_texts = cache(partial(_older_texts, facts))
        self.constructor = cache(partial(constructor, self.inference))
        self.holders: dict[tuple[Value, str], Members | bool | None] = {}
        self._had: dict[tuple[str, str], bool] = {}
        self.patched: set[str] = set()
        """The names that the plugin's patches put something else under."""

        self.added: set[str] = set()
        """The names that declared patches add to the host."""

        for use in self._classes:
            if use.frame and isinstance(use.node, ast.ClassDef):
                for base in use.node.bases:
                    things = tuple(filter(is_class, self.values(use, base)))
                    if things:
                        self.resolver.local_bases[base] = Lookup(True, things)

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

    def texts_with(self, word: str) -> list[tuple[str, str]]:
        return self.facts.index(self.host.package).texts_with(word)

    def had(self, cls: Target, word: str) -> bool:
        """Whether an older release has the word in the file of the class."""
        if (key := (cls.module, word)) not in self._had:
            self._had[key] = any(word.encode() in text for text in self._older_texts(cls.module))
        return self._had[key]

    def hint(self, cls: Target, name: str) -> str:
        """Only of what an older release had: most names that a class lacks were never its own."""
        return self.facts.renamed(cls, name) if self.had(cls, name) else ""

    def heirs(self, cls: Defined) -> list[Defined]:
        """The plugin's subclasses of a class."""
        return self._heirs.get(cls.node, [])

    def stores(self, name: str) -> list[Use]:
        """Where the plugin assigns to an attribute of this name."""
        return self._stores.get(name, [])

    def reads(self, name: str) -> bool:
        return any(name in scan.read for scan in self.scans)

    def calls(self, name: str) -> bool:
        return any(name in scan.called for scan in self.scans)

    def hands_over(self, name: str) -> bool:
        """Whether the plugin passes a class on, or spells it in a string, for others to build."""
        return any(name in scan.handed_over for scan in self.scans)

    @cached_property
    def _stores(self) -> dict[str, list[Use]]:
        stores: dict[str, list[Use]] = defaultdict(list)
        for name, uses in (item for scan in self.scans for item in scan.stores.items()):
            stores[name] += uses
        return dict(stores)

    @cached_property
    def _classes(self) -> list[Use]:
        return [use for scan in self.scans for use in scan.uses if use.how == "class"]

    @cached_property
    def _heirs(self) -> dict[ast.AST, list[Defined]]:
        heirs = defaultdict(list)
        for use in self._classes:
            cls = Defined(self.module(use), use.node)
            for members in self.inference.lineage(cls, skip=1):
                heirs[members.node].append(cls)
        return dict(heirs.items())


def _older_texts(facts: SourceFacts, module: str) -> list[bytes]:
    return [source[1] for older in facts.older() if (source := older.tree.source_of(module))]
