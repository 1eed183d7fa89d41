"""What the environment says about operators. The variables are vllm-plugin-FL's."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from patchkit import env_flag, env_list
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.ops import backends
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.settings import ALLOW, DENY, PER_OP, PREFER, STRICT, TRIAL, USE_FLAGGEMS

OPERATOR_NAMES = {name for op, spec in OPERATORS.items() for name in (op, *spec.also_called)}
_SPELLINGS = {"flaggems": "flagos", "default": "flagos"}


@dataclass(frozen=True)
class Policy:
    prefer: str | None = None
    per_op: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    use_flaggems: bool | None = None
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    strict: bool = False
    trial: bool = True

    @classmethod
    def read(cls) -> Policy:
        prefer = ",".join(env_list(PREFER))
        # Unset, it is neither: the fused kernels compete, and torch's own are not overridden.
        flaggems = {env_flag(USE_FLAGGEMS, default) for default in (True, False)}
        policy = cls(
            prefer=_backend(PREFER, prefer) if prefer else None,
            per_op=_parse_per_op(os.environ.get(PER_OP, "")),
            use_flaggems=flaggems.pop() if len(flaggems) == 1 else None,
            allow=tuple(name.lower() for name in env_list(ALLOW)),
            deny=tuple(name.lower() for name in env_list(DENY)),
            strict=env_flag(STRICT),
            trial=env_flag(TRIAL, True),
        )
        if policy.allow and policy.deny:
            raise SetupError(f"{ALLOW} and {DENY} are both set; keep one of them.")
        return policy

    def order(self, op: str) -> tuple[tuple[str, ...], str] | None:
        """The back ends that the user put first and the variable that says so, if any."""
        for name in (op, *OPERATORS[op].also_called):
            if name in self.per_op:
                return self.per_op[name], PER_OP
        if self.prefer is None:
            return None
        rest = (name for name in backends.NAMES if name != self.prefer)
        return (self.prefer, *rest), PREFER

    def flagos_refusal(self, op: str) -> str | None:
        names = {op, *OPERATORS[op].also_called}
        if self.use_flaggems is False:
            return "USE_FLAGGEMS is off"
        if self.prefer not in (None, "flagos") and names.isdisjoint(self.per_op):
            return f"VLLM_FL_PREFER is {self.prefer}"
        if self.allow and names.isdisjoint(self.allow):
            return f"not in {ALLOW}"
        return None if names.isdisjoint(self.deny) else f"in {DENY}"

    @property
    def overrides_torch(self) -> bool:
        """Whether FlagGems was asked for by name, and so replaces torch's own operators too."""
        if self.use_flaggems is False or self.prefer not in (None, "flagos"):
            return False
        return bool(self.use_flaggems or self.prefer or self.allow or self.deny)


def report_unknown(variable: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, sorted(known), n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            warning_once(f"{variable} names {name!r}, which is no operator and is ignored{hint}")


def _parse_per_op(text: str) -> dict[str, tuple[str, ...]]:
    orders = {}
    for entry in text.strip("'\" ").lower().replace(",", ";").split(";"):
        op, equals, order = (part.strip() for part in entry.partition("="))
        if op and equals and order:
            orders[op] = tuple(_backend(PER_OP, name) for name in order.split("|"))
        elif entry.strip():
            raise SetupError(
                f"VLLM_FL_PER_OP has the entry {entry.strip()!r}; "
                "write entries as rms_norm=vendor|reference, with ';' between them."
            )
    report_unknown(PER_OP, orders, OPERATOR_NAMES)
    return orders


def _backend(variable: str, text: str) -> str:
    name = text.strip().lower().partition(":")[0]  # vendor:cuda names the only vendor there is
    name = _SPELLINGS.get(name, name)
    if name not in backends.NAMES:
        raise SetupError(
            f"{variable} names {text!r}, which is none of {', '.join(backends.NAMES)}."
        )
    return name
