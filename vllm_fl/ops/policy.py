"""What the environment says about operators. The variables are vllm-plugin-FL's."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from patchkit import env_flag, env_list
from vllm_fl import _selection, settings
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.ops import backends, policy_files
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.settings import ALLOW, DENY, PER_OP, PREFER, STRICT, TRIAL, USE_FLAGGEMS

OPERATOR_NAMES = {name for op, spec in OPERATORS.items() for name in (op, *spec.also_called)}
_SPELLINGS = {"flaggems": "flagos", "default": "flagos"}


@dataclass(frozen=True)
class Policy:
    prefer: str | None = None
    per_op: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    use_flaggems: bool | None = None
    """Unset, the fused kernels compete, and torch's own operators are not overridden."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    strict: bool = False
    trial: bool = True
    vendor_refusal: str | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    """For each variable whose value came from somewhere else, where."""

    @classmethod
    def read(cls) -> Policy:
        overrides = policy_files.read()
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
        return self.origins.get(variable, variable)

    def order(self, op: str) -> tuple[tuple[str, ...], str] | None:
        """The back ends that the user put first and the setting that says so, if any."""
        for name in (op, *OPERATORS[op].also_called):
            if name in self.per_op:
                return self.per_op[name], self.origin(PER_OP)
        if self.prefer is None:
            return None
        rest = (name for name in backends.NAMES if name != self.prefer)
        return (self.prefer, *rest), self.origin(PREFER)

    def flagos_refusal(self, op: str) -> str | None:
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
        # As in vllm-plugin-FL, the variable turns FlagGems off, and the file only puts it later.
        return self.prefer not in (None, "flagos") and PREFER not in self.origins


def report_unknown(variable: str, names: Collection[str], known: Collection[str]) -> None:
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
