"""vllm-plugin-FL's two files of settings, read as the variables that they stand for."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from patchkit import env_list
from vllm_fl import settings
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once

_OVERRIDING = {
    "prefer": settings.PREFER,
    "strict": settings.STRICT,
    "allow_vendors": settings.ALLOW_VENDORS,
    "deny_vendors": settings.DENY_VENDORS,
}
_ORDERS, _DENY = "op_backends", "flagos_blacklist"
_KEYS = (*_OVERRIDING, _ORDERS, _DENY)


class Setting(NamedTuple):
    text: str
    origin: str
    """What a message calls the place where it is written."""


def read() -> dict[str, Setting]:
    """By variable. These take the place of the environment's values."""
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
