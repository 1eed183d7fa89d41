"""``Wrap``: a hook around every call of the target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from patchkit._declare.changes.base import Change, Installer, Prepared, Rules, Tier
from patchkit._declare.values import Ref
from patchkit._errors import DeclarationError, Refusal


@dataclass(frozen=True)
class Wrap(Change):
    """Call ``hook(original, *args, **kwargs)`` in the target's place, a method's ``self`` first."""

    hook: Callable[..., Any] | Ref

    takes_original_name = True
    can_pause = True

    def __post_init__(self) -> None:
        if not (isinstance(self.hook, Ref) or callable(self.hook)):
            raise DeclarationError(f"Wrap: hook must be callable or a Ref, not {self.hook!r}")

    @property
    def carried(self) -> tuple[object, ...]:
        return (self.hook,)

    def check(self, rules: Rules) -> None:
        rules.fit_hook(self.hook)

    def prepare(self, installer: Installer[Prepared]) -> Prepared:
        hook = installer.load(self.hook)
        if not callable(hook):
            raise Refusal(f"its hook is a {type(hook).__name__}, which cannot be called")
        return installer.stack(hook, Tier.WRAP)
