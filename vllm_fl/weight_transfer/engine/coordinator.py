"""The engine core's state machine for weight updates: all workers accept one, or none does."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from vllm_fl._errors import some
from vllm_fl.settings import TRANSFER_IGNORE
from vllm_fl.weight_transfer.errors import WeightTransferError, describe, time_limit, within

_Result = TypeVar("_Result")

Workers = Callable[..., list[tuple[str | None, Any]]]
"""Runs a ``Receiver`` method in every worker of this engine. Each returns an error, or a value."""

StepResult = tuple[str, list[str], Any]
"""One engine's result of a step: the step's name, the errors, and the value."""

Steps = Generator[StepResult, list[StepResult], _Result]
"""A generator that yields this engine's result after each step, and is sent every engine's."""


class Findings(NamedTuple):
    """The result of a dry run of part of an update, in one or more workers."""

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
    """Takes an engine's workers through weight updates, and tracks whether the model may serve.

    The methods that are named after vLLM's calls to a worker take the place of those calls.
    """

    def __init__(self, workers: Workers, drop_caches: Callable[[], None], framed: bool):
        self._workers = workers
        self._drop_caches = drop_caches
        self._framed = framed
        self._timeout = time_limit()
        self._update: _Update | None = None
        self._heard_at = 0.0
        self._damaged: set[str] = set()
        self._cause = ""

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> Steps[None]:
        yield from self._abandon("another trainer connected")
        self._timeout = (yield from self._everywhere("connect", init_info))[0]

    def shutdown_weight_transfer_engine(self) -> Steps[None]:
        yield from self._abandon("the trainer disconnected")
        yield from self._everywhere("disconnect")

    def start_weight_update(self, is_checkpoint_format: bool = True) -> Steps[None]:
        yield from self._abandon("another update started")
        self._update = _Update(is_checkpoint_format)

    def start_draft_weight_update(self) -> Steps[None]:
        raise WeightTransferError("vllm-fl updates no draft model on this device")

    def update_weights(self, update_info: Any) -> Steps[None]:
        whole = ends = False
        if not self._framed:
            # Without start and finish calls, the chunks of a packed update mark its two ends.
            marks = update_info if isinstance(update_info, dict) else {}
            whole, ends = marks.get("last") is None, marks.get("last") is not False
            if whole or marks.get("chunk_capacity") is not None or self._update is None:
                yield from self.start_weight_update()
        yield from self._abandoning_on_failure(self._load(update_info, whole))
        if ends:
            yield from self.finish_weight_update()

    def finish_weight_update(self) -> Steps[None]:
        update = self._open_update()
        yield from self._abandoning_on_failure(self._finish())
        yield from self._everywhere("close")
        self._update = None
        self.record_repair(update.parameters)

    @property
    def half_updated(self) -> bool:
        """Whether the weights are neither the old ones nor the new ones."""
        return bool(self._damaged) or self.loading

    def refusal(self) -> str | None:
        """Return why requests to a half-updated model fail, or ``None`` while they may wait."""
        return None if self.loading and not self._overdue else self.breakage()

    def breakage(self) -> str | None:
        """Return why the model is half updated, or ``None`` once a later update has repaired it."""
        if self.loading and self._overdue:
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
    def loading(self) -> bool:
        return self._update is not None and self._update.loading

    @property
    def _overdue(self) -> bool:
        return time.monotonic() >= self._heard_at + self._timeout

    def _open_update(self) -> _Update:
        if self._update is None:
            raise WeightTransferError("no update is open; call start_weight_update first")
        return self._update

    def _load(self, update_info: Any, whole: bool) -> Steps[None]:
        update = yield from self._admit(update_info, whole)
        update.loading = True
        yield from self._everywhere("load")

    def _finish(self) -> Steps[None]:
        yield from self._everywhere("finish")
        self._drop_caches()

    def _admit(self, update_info: Any, whole: bool) -> Steps[_Update]:
        try:
            update = self._open_update()
            arguments = (update_info, update.in_checkpoint_format, whole)
            found = _pool((yield from self._everywhere("check", *arguments, merge=_pool)))
            _judge(found)
        except WeightTransferError as error:
            yield from self._everywhere("refuse", str(error))
            raise
        update.parameters |= found.parameters
        return update

    def _abandon(self, cause: str) -> Steps[None]:
        """Drop the open update.

        It runs even with none open, to resynchronize data-parallel engines.
        """
        update, self._update = self._update, None
        before = self._damaged
        if update is not None:  # count it as damage, in case the workers do not answer
            self._damaged = before | update.parameters
        if any((yield from self._everywhere("abandon", merge=any))):
            self._cause = f"an update broke off ({cause})"
        else:
            self._damaged = before

    def _abandoning_on_failure(self, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
        except (Exception, KeyboardInterrupt) as error:
            yield from self._abandon(describe(error))
            if not isinstance(error, WeightTransferError):
                raise
            state = "the model is half updated: repeat the update"
            raise WeightTransferError(
                f"{error}; {state if self._damaged else 'no weight has changed'}"
            ) from None

    def _everywhere(
        self, name: str, *args: Any, merge: Callable[[list[Any]], Any] = itemgetter(0)
    ) -> Steps[list[Any]]:
        """Run a step in all workers, and return each engine's merged value. Raises if any fails."""
        replies = self._workers(name, *args)
        self._heard_at = time.monotonic()
        errors = [error for error, _ in replies if error is not None]
        results = yield name, errors, None if errors else merge([value for _, value in replies])
        self._heard_at = time.monotonic()
        if errors := [error for _, theirs, _ in results for error in theirs]:
            raise WeightTransferError("; ".join(dict.fromkeys(errors)))
        return [value for _, _, value in results]


def _pool(findings: list[Findings]) -> Findings:
    """Merge workers' dry runs.

    Each reads only its shard, so a tensor is unread only if all say so.
    """
    parameters, unread, end_unread, gaps = zip(*findings, strict=True)  # relayed, they are lists
    return Findings(
        set().union(*parameters),
        set(unread[0]).intersection(*unread),
        set(end_unread[0]).intersection(*end_unread),
        next(filter(None, gaps), None),
    )


def _judge(found: Findings) -> None:
    hint = f"({TRANSFER_IGNORE} lists what its loader may pass over)"
    if found.unread:
        raise WeightTransferError(f"the model does not take {some(found.unread)} {hint}")
    if oversized := found.end_unread:
        raise WeightTransferError(f"the shape of {some(oversized)} is too large for the model")
    if found.gap:
        raise WeightTransferError(found.gap)
