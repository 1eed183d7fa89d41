"""The user's settings for choosing kernels, read from vllm-plugin-FL's environment variables."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from patchkit import env_flag, env_list
from vllm_fl import _selection, settings
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.ops import backends
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.settings import ALLOW, DENY, PER_OP, PREFER, STRICT, TRIAL, USE_FLAGGEMS

OPERATOR_NAMES = {name for op, spec in OPERATORS.items() for name in (op, *spec.also_called)}
_SPELLINGS = {"flaggems": "flagos", "default": "flagos"}


@dataclass(frozen=True)
class Policy:
    """The user's settings for choosing kernels."""

    prefer: str | None = None
    per_op: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    use_flaggems: bool | None = None
    """``USE_FLAGGEMS``. If unset, fused kernels compete, but no torch operator is overridden."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    strict: bool = False
    trial: bool = True
    vendor_refusal: str | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    """The source of each value that came from a settings file or from another variable."""

    @classmethod
    def read(cls) -> Policy:
        """Read the policy from the environment and the files that it names."""
        overrides = read_files()
        values = {**os.environ, **{name: setting.text for name, setting in overrides.items()}}
        origins = {name: setting.origin for name, setting in overrides.items()}

        def words(variable: str) -> tuple[str, ...]:
            return env_list(variable, values)

        def origin(variable: str) -> str:
            return origins.get(variable, variable)

        if words(ALLOW) and words(DENY):
            raise SetupError(f"{ALLOW} and {DENY} are both set; keep one of them.")
        use_flaggems = env_flag(USE_FLAGGEMS) if words(USE_FLAGGEMS) else None
        if not env_flag(settings.PREFER_ENABLED, True):
            use_flaggems, origins[USE_FLAGGEMS] = False, settings.PREFER_ENABLED

        device = _selection.current().device
        vendor_refusal = None
        if device in words(settings.DENY_VENDORS):
            vendor_refusal = f"{device} is in {origin(settings.DENY_VENDORS)}"
        elif device not in (words(settings.ALLOW_VENDORS) or [device]):
            vendor_refusal = f"{device} is not in {origin(settings.ALLOW_VENDORS)}"

        return cls(
            prefer=_backend(origin(PREFER), ",".join(words(PREFER))) if words(PREFER) else None,
            per_op=_parse_per_op(origin(PER_OP), values.get(PER_OP, ""), device),
            use_flaggems=use_flaggems,
            allow=words(ALLOW),
            deny=() if words(ALLOW) else words(DENY) + words(settings.DENY_MORE),
            strict=env_flag(STRICT, False, values),
            trial=env_flag(TRIAL, True),
            vendor_refusal=vendor_refusal,
            origins=origins,
        )

    def origin(self, variable: str) -> str:
        """Return where a variable's value came from, for a message."""
        return self.origins.get(variable, variable)

    def order(self, op: str) -> tuple[tuple[str, ...], str] | None:
        """Return the user's order of back ends for an operator and its origin, or ``None``."""
        for name in (op, *OPERATORS[op].also_called):
            if name in self.per_op:
                return self.per_op[name], self.origin(PER_OP)
        if self.prefer is None:
            return None
        rest = (name for name in backends.NAMES if name != self.prefer)
        return (self.prefer, *rest), self.origin(PREFER)

    def flagos_refusal(self, op: str) -> str | None:
        """Return why the settings rule FlagGems out for an operator, or ``None``."""
        names = {op, *OPERATORS[op].also_called}
        if self.use_flaggems is False:
            return f"{self.origin(USE_FLAGGEMS)} is off"
        if self._prefers_another and names.isdisjoint(self.per_op):
            return f"{PREFER} is {self.prefer}"
        if self.allow and names.isdisjoint(self.allow):
            return f"not in {ALLOW}"
        return None if names.isdisjoint(self.deny) else f"in {self.origin(DENY)}"

    @property
    def overrides_torch(self) -> bool:
        """Whether FlagGems was asked for by name, and so replaces torch's own operators too."""
        if self.use_flaggems is False or self._prefers_another:
            return False
        return bool(self.use_flaggems or self.prefer == "flagos" or self.allow or self.deny)

    @property
    def _prefers_another(self) -> bool:
        # As in vllm-plugin-FL, preferring another back end by the variable turns FlagGems off.
        # Doing so in the settings file only moves FlagGems down the order.
        return self.prefer not in (None, "flagos") and PREFER not in self.origins


def report_unknown(variable: str, names: Collection[str], known: Collection[str]) -> None:
    """Warn about each name in a variable that is no operator."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, sorted(known), n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            warning_once(f"{variable} names {name!r}, which is no operator and is ignored{hint}")


def _parse_per_op(origin: str, text: str, device: str | None) -> dict[str, tuple[str, ...]]:
    orders = {}
    for entry in text.strip("'\" ").lower().replace(",", ";").split(";"):
        op, equals, order = (part.strip() for part in entry.partition("="))
        if op and equals and order:
            # vendor:NAME counts only on that device.
            named = [(_backend(origin, x), x.partition(":")[2].strip()) for x in order.split("|")]
            orders[op] = tuple(name for name, vendor in named if vendor in ("", device))
        elif entry.strip():
            raise SetupError(
                f"{origin} has the entry {entry.strip()!r}; "
                "write entries as rms_norm=vendor|reference, with ';' between them."
            )
    report_unknown(origin, orders, OPERATOR_NAMES)
    return orders


def _backend(variable: str, text: str) -> str:
    name = text.lower().partition(":")[0].strip()
    name = _SPELLINGS.get(name, name)
    if name not in backends.NAMES:
        raise SetupError(
            f"{variable} names {text!r}, which is none of {', '.join(backends.NAMES)}."
        )
    return name


_OVERRIDING = {
    "prefer": settings.PREFER,
    "strict": settings.STRICT,
    "allow_vendors": settings.ALLOW_VENDORS,
    "deny_vendors": settings.DENY_VENDORS,
}
_ORDERS, _DENY = "op_backends", "flagos_blacklist"
_KEYS = (*_OVERRIDING, _ORDERS, _DENY)


class Setting(NamedTuple):
    """A variable's value as a settings file gives it."""

    text: str
    origin: str
    """What a message calls the place where it is written."""


def read_files() -> dict[str, Setting]:
    """Read vllm-plugin-FL's two settings files, as values that override environment variables."""
    found = {}
    if orders := _load(settings.OP_CONFIG, json.loads):
        found[settings.PER_OP] = _orders(orders, settings.OP_CONFIG)
    if (config := _load(settings.CONFIG, yaml.safe_load)) is None:
        return found
    for key in [key for key in config if key not in _KEYS]:
        remedy = (
            f"list those operators under {_ORDERS}, with reference or vendor"
            if str(key).startswith("oot_")
            else f"it reads {', '.join(_KEYS)}"
        )
        warning_once(f"vllm-fl does not read {key} in {settings.CONFIG}: {remedy}")
    for key, variable in _OVERRIDING.items():
        found[variable] = _words(config.get(key), f"{key} in {settings.CONFIG}")
    if not found[settings.PREFER].text:
        found[settings.PREFER] = Setting("flagos", settings.CONFIG)
    found[settings.PER_OP] = _orders(config.get(_ORDERS) or {}, f"{_ORDERS} in {settings.CONFIG}")
    if not (env_list(settings.ALLOW) or env_list(settings.DENY)):
        found[settings.DENY] = _words(config.get(_DENY), f"{_DENY} in {settings.CONFIG}")
    return found


def _load(variable: str, parse: Callable[[bytes], Any]) -> dict[Any, Any] | None:
    path = os.environ.get(variable, "").strip(" \t\r\n'\"")
    if not path:
        return None
    try:
        content = parse(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"{variable}={path} cannot be read: {cause}") from None
    if not isinstance(content, dict | None):
        raise SetupError(f"{variable}={path} must hold a mapping, not {content!r:.60}.")
    return content or {}


def _words(value: Any, origin: str, separator: str = ",") -> Setting:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise SetupError(f"{origin} must be a name or a list of names, not {value!r}.")
    return Setting(separator.join(str(item) for item in items if item is not None), origin)


def _orders(value: Any, origin: str) -> Setting:
    if not isinstance(value, dict):
        raise SetupError(f"{origin} must map operators to back ends, not {value!r}.")
    orders = {op: _words(order, f"{op} of {origin}", "|").text for op, order in value.items()}
    return Setting(";".join(f"{op}={order}" for op, order in orders.items() if order), origin)
