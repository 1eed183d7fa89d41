"""Everything that patchkit asks of a kind of change. No other code tells the kinds apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from patchkit._declare.changes.tools import Installer, Prepared, Rules
from patchkit._declare.target import Target
from patchkit._declare.values import Ref, spell


class Change(ABC):
    """What a patch does to its target. Each kind is a frozen dataclass."""

    adds_name: ClassVar[bool] = False
    """It brings a name or an entry that the host lacks, and is obsolete where the host has it."""

    adds_module: ClassVar[bool] = False
    """The same for a module. No import could announce that, so it lands without waiting."""

    discards_original: ClassVar[bool] = False
    """The host's body stops running, so the lock records it, and a target takes one such patch."""

    takes_original_name: ClassVar[bool] = False
    """What it installs goes by the target's name, which is all that pickle sends."""

    edits_body: ClassVar[bool] = False
    """It changes the code inside the target, which stays the same object."""

    can_pause: ClassVar[bool] = False
    """Each call can do without it, so its patch may have a ``during``."""

    @property
    def adds_target(self) -> bool:
        return self.adds_name or self.adds_module

    @property
    def supplies_target(self) -> bool:
        """Whether the target's members come from this change, so that their patches follow it."""
        return self.adds_target or self.discards_original

    @property
    @abstractmethod
    def carried(self) -> tuple[object, ...]:
        """The values that it was declared with, with each ``Ref`` left unresolved."""

    @property
    def imports(self) -> tuple[Target, ...]:
        """What the code that it brings as text imports when it runs."""
        return ()

    @property
    def references(self) -> tuple[Target, ...]:
        """The symbols that it names without holding them. ``check`` follows their imports."""
        return (*(value.symbol for value in self.carried if isinstance(value, Ref)), *self.imports)

    def describe(self) -> str:
        """Spell the change the same way in every process: no addresses, no hash order."""
        return f"{type(self).__name__}({', '.join(map(spell, self.carried))})"

    def wanted_target(self, targets: Sequence[Target]) -> str | None:
        """What the target would have to be, where these places do not suit the change."""
        if any(target.is_module for target in targets):
            return f"'module:name' for {type(self).__name__}"
        return None

    @abstractmethod
    def check(self, rules: Rules) -> None:
        """Run the rules that the change must pass. The engine and ``check`` both call this."""

    @abstractmethod
    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        """Work out the change to a running host, or raise ``Refusal``."""
