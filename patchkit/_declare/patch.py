"""``Patch`` and ``Phase``, with the argument and the result of a patch's guard."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from patchkit._declare.changes import Change
from patchkit._declare.kinds import Kind, StringEnum
from patchkit._declare.target import Target
from patchkit._declare.values import Ref, state_of
from patchkit._errors import DeclarationError
from patchkit._suggest import did_you_mean


@dataclass(frozen=True)
class Skip:
    """A guard's "no", with the reason to report."""

    reason: str

    def __post_init__(self) -> None:
        if not (isinstance(self.reason, str) and self.reason.strip()):
            raise DeclarationError(f"Skip: reason must be a non-empty string, not {self.reason!r}")

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Context:
    """The argument of a guard."""

    host: str
    """The name of the host distribution."""

    version: Version | None
    """The host's release number, or ``None`` where it is unknown."""

    facts: Mapping[str, Any]
    """The keyword arguments given to ``Engine.apply``."""


Guard = Callable[[Context], bool | Skip]


# Ids are listed in environment variables, so they hold no separator, quote or glob character.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


class Phase(StringEnum):
    """Where a patch applies. The worker phase implies the global one."""

    GLOBAL = "global"
    WORKER = "worker"

    def includes(self, other: Phase | str) -> bool:
        return self is Phase.WORKER or other == Phase.GLOBAL


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    """One declared change to someone else's code. See ``docs/writing-a-patch.md``."""

    id: str
    target: str | tuple[str, ...]
    change: Change
    why: str
    versions: str = ""
    phase: Phase | str = Phase.GLOBAL
    guard: Guard | None = None
    after: Sequence[str] = ()
    requires: Sequence[str] = ()
    group: str | None = None
    uses: Sequence[str | tuple[str, ...]] = ()
    aliases: bool = True
    required: bool = False
    remove_when: str | None = None
    upstream: str | None = None
    during: str | tuple[str, ...] | None = None
    waive: Mapping[str, str] = field(default_factory=dict)
    needed_for: Sequence[str] = ()
    probe: Callable[[], object] | Ref | None = None

    targets: tuple[Target, ...] = field(init=False, repr=False)
    """``target``, parsed: the places where the symbol has lived."""

    used_targets: tuple[tuple[Target, ...], ...] = field(init=False, repr=False)
    """``uses``, parsed: for each symbol, the places where it has lived."""

    _during: tuple[Target, ...] = field(init=False, repr=False)
    _state: str = field(init=False, repr=False)
    """What the change's values held when it was declared. They may count or cache later on."""

    def __post_init__(self) -> None:
        self._check_plain_fields()
        uses = self._sequence("uses")
        normalised = {
            "phase": self._phase(),
            "versions": self._versions(),
            "after": self._ids("after"),
            "requires": self._ids("requires"),
            "uses": uses,
            "needed_for": self._features(),
            "targets": self._places("target", self.target),
            "used_targets": tuple(self._places("uses", symbol) for symbol in uses),
            "_during": () if self.during is None else self._places("during", self.during),
            "waive": self._waivers(),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        self._check_change()
        object.__setattr__(self, "_state", state_of(self.change.carried))

    def _reject(self, name: str, problem: str) -> NoReturn:
        raise DeclarationError(f"patch {self.id!r}: {name} {problem}")

    def _expect(self, holds: object, name: str, wanted: str) -> None:
        if not holds:
            self._reject(name, f"must be {wanted}, not {getattr(self, name)!r}")

    def _check_plain_fields(self) -> None:
        spelling = "made of letters, digits, '.', '-' and '_'"
        self._expect(_is_name(self.id), "id", spelling)
        self._expect(self.id.lower() != "all", "id", "free for PATCHKIT_DISABLE to name")
        self._expect(self.group is None or _is_name(self.group), "group", spelling)
        self._expect(isinstance(self.why, str) and self.why.strip(), "why", "a sentence")
        self._expect(self.guard is None or callable(self.guard), "guard", "callable")
        is_probe = self.probe is None or isinstance(self.probe, Ref) or _takes_nothing(self.probe)
        self._expect(is_probe, "probe", "a function without arguments, or a Ref to one")
        for name in ("aliases", "required"):
            self._expect(isinstance(getattr(self, name), bool), name, "True or False")
        for name in ("remove_when", "upstream"):
            self._expect(isinstance(getattr(self, name), str | None), name, "a string")

    def _check_change(self) -> None:
        self._expect(isinstance(self.change, Change), "change", "a change such as Replace or Wrap")
        if wanted := self.change.wanted_target(self.targets):
            self._expect(False, "target", wanted)
        if self._during and not self.change.can_pause:
            self._reject("during", f"goes with Wrap, not with {type(self.change).__name__}")
        self._expect(not any(t.is_module for t in self._during), "during", "'module:function'")

    def _waivers(self) -> dict[str, str]:
        self._expect(isinstance(self.waive, Mapping), "waive", "a dict of kinds and reasons")
        kinds = [str(kind) for kind in Kind if kind is not Kind.MISSING_TARGET]
        for kind, reason in self.waive.items():
            if kind == Kind.MISSING_TARGET:
                self._reject("waive", f"cannot name {kind}: without its target no patch works")
            if kind not in kinds:
                hint = did_you_mean(str(kind), kinds) or f" (the kinds are {', '.join(kinds)})"
                self._reject("waive", f"names no kind of finding: {kind!r}{hint}")
            if not (isinstance(reason, str) and reason.strip()):
                self._reject("waive", f"must say why {kind} is safe to set aside, not {reason!r}")
        return {str(kind): reason for kind, reason in self.waive.items()}

    def _phase(self) -> Phase:
        self._expect(self.phase in tuple(Phase), "phase", "'global' or 'worker'")
        return Phase(self.phase)

    def _versions(self) -> str:
        wanted = "a PEP 440 range such as '>=1.2,<2'"
        self._expect(isinstance(self.versions, str), "versions", wanted)
        try:
            SpecifierSet(self.versions)
        except InvalidSpecifier:
            self._expect(False, "versions", wanted)
        return self.versions.strip()

    def _sequence(self, name: str) -> tuple[object, ...]:
        value = getattr(self, name)
        self._expect(isinstance(value, str | list | tuple), name, "a string or a list of strings")
        return (value,) if isinstance(value, str) else tuple(value)

    def _features(self) -> tuple[object, ...]:
        names = self._sequence("needed_for")
        are_names = all(isinstance(name, str) and name.strip() for name in names)
        self._expect(are_names, "needed_for", "a feature's name or a list of them")
        return names

    def _ids(self, name: str) -> tuple[object, ...]:
        ids = self._sequence(name)
        self._expect(all(map(_is_name, ids)), name, "patch ids")
        if self.id in ids:
            self._reject(name, "names the patch itself")
        return ids

    def _places(self, name: str, value: object) -> tuple[Target, ...]:
        places = value if isinstance(value, tuple) else (value,)
        if not places or not all(isinstance(place, str) for place in places):
            self._reject(name, f"must be a string or a tuple of strings, not {value!r}")
        try:
            return tuple(Target.parse(place) for place in places)
        except DeclarationError as error:
            problem = str(error)
        self._reject(name, problem)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and NAME.fullmatch(value) is not None


def _takes_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # written in C, with no signature
        pass
    return True
