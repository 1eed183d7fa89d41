"""The registry of installed device packages. A broken one is reported, and the rest work."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint
from typing import TypeVar

from vllm_fl import _machine
from vllm_fl._log import warning_once
from vllm_fl.device import Transport, Vendor

T = TypeVar("T")

GROUP = "vllm_fl.devices"
_RESERVED = ("auto", "off")

_broken: dict[str, str] = {}


def working() -> dict[str, Vendor]:
    """Return the usable vendors by name, highest priority first."""
    return {name: vendor for name, vendor in _load().items() if name not in _broken}


def broken() -> dict[str, str]:
    """Return an error message for each broken device package, by name."""
    _load()
    return dict(_broken)


def transports(stands_for: str) -> list[Transport]:
    """Return every vendor's transports for a backend, since a trainer's device may differ."""
    return [t for v in working().values() for t in v.transports if t.stands_for == stands_for]


def ask(vendor: Vendor, question: Callable[[Vendor], T]) -> T | None:
    """Return ``question(vendor)``.

    If that raises, mark the vendor as broken and return ``None``.
    """
    try:
        return question(vendor)
    except Exception as error:
        _give_up(vendor.name, type(vendor).__module__, error)
        return None


@cache
def _load() -> dict[str, Vendor]:
    found: dict[str, Vendor] = {}
    entries = dict.fromkeys((e.name.lower(), e.value) for e in _machine.entry_points(GROUP))
    # Ours first, so that no other package takes their names.
    for name, value in sorted(entries, key=lambda e: (not e[1].startswith(f"{__package__}."), e)):
        taken = name in found or name in _RESERVED
        try:
            if taken:
                raise ValueError(f"the name {name!r} is taken")
            found[name] = _build(EntryPoint(name, value, GROUP))
        except (Exception, SystemExit) as error:
            _give_up(value if taken else name, value, error)
    return dict(sorted(found.items(), key=lambda item: -item[1].priority))


def _build(entry: EntryPoint) -> Vendor:
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Vendor)):
        raise TypeError(f"it names {kind!r}, which is no subclass of vllm_fl.device.Vendor")
    if not isinstance(kind.priority, int):
        raise TypeError(f"its priority is {kind.priority!r}, which is no integer")
    transports = kind.transports
    if not (isinstance(transports, tuple) and all(isinstance(t, Transport) for t in transports)):
        raise TypeError(f"its transports are {transports!r}, which is no tuple of Transport")
    return kind(entry.name)


def _give_up(name: str, origin: str, error: BaseException) -> None:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    _broken[name] = f"the device package {name!r} ({origin}) is broken: {cause}"
    warning_once(f"{_broken[name]}; vllm-fl goes on without it")
