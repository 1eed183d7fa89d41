"""The engine core's account of weight updates: one verdict for all, and what may be served."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_fl.settings import TRANSFER_IGNORE
from vllm_fl.weight_transfer.errors import WeightTransferError, describe, some, time_limit, within

Everywhere = Callable[..., list[Any]]
"""Runs a step of the receiver in every worker, and raises if any of them fails."""


class Findings(NamedTuple):
    """What one worker would do with a part of an update."""

    parameters: set[str]
    unread: set[str]
    end_unread: set[str]
    gap: str | None


@dataclass
class _Update:
    in_checkpoint_format: bool
    parameters: set[str] = field(default_factory=set)
    loading: bool = False


class Coordinator:
    """The methods that are named after vLLM's calls to a worker take their place."""

    def __init__(self, everywhere: Everywhere, drop_caches: Callable[[], None], framed: bool):
        self._everywhere = everywhere
        self._drop_caches = drop_caches
        self._framed = framed
        self._timeout = time_limit()
        self._update: _Update | None = None
        self._heard_at = 0.0
        self._damaged: set[str] = set()
        self._cause = ""

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._abandon("another trainer connected")
        self._timeout = self._everywhere("connect", init_info)[0]

    def shutdown_weight_transfer_engine(self) -> None:
        self._abandon("the trainer disconnected")
        self._everywhere("disconnect")

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        self._abandon("another update started")
        self._update = _Update(is_checkpoint_format)

    def start_draft_weight_update(self) -> None:
        raise WeightTransferError("this device runs no draft model to update")

    def update_weights(self, update_info: Any) -> None:
        whole = ends = False
        if not self._framed:
            # Without start and finish calls, the chunks of a packed update mark its two ends.
            marks = update_info if isinstance(update_info, dict) else {}
            whole, ends = marks.get("last") is None, marks.get("last") is not False
            if whole or marks.get("chunk_capacity") is not None or self._update is None:
                self.start_weight_update()
        with self._abandoning_on_failure():
            update = self._admit(update_info, whole)
            update.loading = True
            self._everywhere("load")
        self._heard_at = time.monotonic()
        if ends:
            self.finish_weight_update()

    def finish_weight_update(self) -> None:
        update = self._open_update()
        with self._abandoning_on_failure():
            self._everywhere("finish")
            self._drop_caches()
        self._everywhere("close")
        self._update = None
        self.record_repair(update.parameters)

    @property
    def half_updated(self) -> bool:
        """The weights are neither the old ones nor the new ones."""
        return bool(self._damaged) or self._loading

    def refusal(self) -> str | None:
        """Why requests to a half-updated model fail; ``None`` while they may wait for the rest."""
        return None if self._loading and not self._overdue else self.breakage()

    def breakage(self) -> str | None:
        """How an update broke off, until another has made up for it."""
        if self._loading and self._overdue:
            cause = f"the trainer did not continue {within(self._timeout)}"
        elif self._damaged:
            cause = f"{self._cause}; {some(self._damaged)} must be sent again"
        else:
            return None
        return f"the model is half updated, and serves nothing until an update completes: {cause}"

    def record_damage(self, parameters: set[str], cause: str) -> None:
        if parameters:
            self._damaged |= parameters
            self._cause = f"an update broke off ({cause})"

    def record_repair(self, parameters: set[str]) -> None:
        self._damaged -= parameters

    @property
    def _loading(self) -> bool:
        return self._update is not None and self._update.loading

    @property
    def _overdue(self) -> bool:
        return time.monotonic() >= self._heard_at + self._timeout

    def _open_update(self) -> _Update:
        if self._update is None:
            raise WeightTransferError("no update is open; call start_weight_update first")
        return self._update

    def _admit(self, update_info: Any, whole: bool) -> _Update:
        try:
            update = self._open_update()
            findings = self._everywhere("check", update_info, update.in_checkpoint_format, whole)
            _judge(findings)
        except WeightTransferError as error:
            self._everywhere("refuse", str(error))
            raise
        update.parameters.update(*(found.parameters for found in findings))
        return update

    def _abandon(self, cause: str) -> None:
        update, self._update = self._update, None
        if update is None:
            return
        before = self._damaged
        self._damaged = before | update.parameters  # and so it stays, should the workers not answer
        if any(self._everywhere("close")):
            self._cause = f"an update broke off ({cause})"
        else:
            self._damaged = before

    @contextmanager
    def _abandoning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon(describe(error))
            if not isinstance(error, WeightTransferError):
                raise
            state = "the model is half updated: repeat the update"
            raise WeightTransferError(
                f"{error}; {state if self._damaged else 'no weight has changed'}"
            ) from None


def _judge(findings: list[Findings]) -> None:
    """A worker reads only its shard, so only all of them together can tell what nobody reads."""
    hint = f"({TRANSFER_IGNORE} lists what its loader may pass over)"
    if unknown := set.intersection(*(found.unread for found in findings)):
        raise WeightTransferError(f"the model does not take {some(unknown)} {hint}")
    if oversized := set.intersection(*(found.end_unread for found in findings)):
        raise WeightTransferError(f"the shape of {some(oversized)} is too large for the model")
    if gap := next((found.gap for found in findings if found.gap), None):
        raise WeightTransferError(gap)
