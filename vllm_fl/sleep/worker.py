"""The worker's side of sleep mode."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from patchkit import get_logger
from vllm_fl._errors import some
from vllm_fl.compat import worker as compat
from vllm_fl.compat.weight_transfer import is_reloading
from vllm_fl.device import Device
from vllm_fl.models import loading
from vllm_fl.sleep import memory

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

ASLEEP = "the engine is asleep, and serves nothing until wake_up() has woken weights and kv_cache"
WEIGHTS_ASLEEP = 'the weights are asleep; call wake_up(tags=["weights"]) first'


class SleepError(RuntimeError):
    """A call came at the wrong point between sleeping and waking."""


class State(NamedTuple):
    """Which parts of a worker sleep, and how often its KV cache has been dropped."""

    weights_sleep: bool
    cache_sleeps: bool
    caches_dropped: int

    @property
    def sleeps(self) -> bool:
        return self.weights_sleep or self.cache_sleeps


class Sleeper:
    """Puts a worker to sleep and wakes it, and tracks the weights that level 2 has discarded."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._device: Device = worker.fl_device
        self._weights: memory.SleepingWeights | None = None
        self._cache: memory.SleepingCache | None = None
        self._caches_dropped = 0
        self._lost: list[str] = []
        self._barred = ExitStack()

    @property
    def state(self) -> State:
        return State(self._weights is not None, self._cache is not None, self._caches_dropped)

    def objection(self) -> str | None:
        """Return why the worker cannot go to sleep now, or ``None``."""
        if not self._worker.model_config.enable_sleep_mode:
            return "this engine cannot sleep: start it with --enable-sleep-mode"
        if is_reloading(self._model):
            return "a weight update is under way; finish it before the engine sleeps"
        return None

    def sleep(self, level: int) -> None:
        before = self._held()
        self.discard(("kv_cache",))
        try:
            self._weights = self._weights or self._release_weights(level)
        except Exception:  # the host has no room, say; vLLM then takes the worker to be awake
            self.wake_up(None)
            raise
        after = self._held()
        get_logger("vllm_fl").info(
            f"sleep level {level} released {before - after:.2f} GiB; {after:.2f} GiB stay in use"
        )

    def discard(self, tags: tuple[str, ...]) -> None:
        if others := set(tags) - {"kv_cache"}:
            raise SleepError(f"only kv_cache can be discarded alone, not {', '.join(others)}")
        if objection := self.objection():
            raise SleepError(objection)
        if self._cache is None:
            self._device.module.synchronize()
            layers = self._worker.vllm_config.compilation_config.static_forward_context.values()
            self._caches_dropped += 1
            self._cache = memory.SleepingCache(self._device, self._worker.device, layers)

    def wake_up(self, tags: list[str] | None) -> None:
        if self._weights is not None and (not tags or "weights" in tags):
            self._weights.wake()
            self._barred.close()
            self._weights = None
        if self._cache is not None and (not tags or "kv_cache" in tags):
            self._cache.wake()
            compat.after_moving_cache(self._worker.model_runner)
            self._cache = None
        self._device.module.synchronize()

    def close_on_waking(self, contexts: ExitStack) -> None:
        """Keep these contexts open until the weights wake up."""
        self._barred.push(contexts)

    def require_weights(self) -> None:
        if self._weights is not None:
            _refuse_weights()

    def require_ready(self) -> None:
        if refusal := self.refusal():
            raise SleepError(refusal)

    def refusal(self) -> str | None:
        """Return why the worker cannot run the model now, or ``None``."""
        if self._weights is not None or self._cache is not None:
            return ASLEEP
        if self._lost:
            self._lost = memory.still_blank(self._device, self._model, self._lost)
        if not self._lost:
            return None
        return (
            f"sleep level 2 discarded the weights, and no update has filled "
            f"{some(self._lost)}; send them, or call reload_weights"
        )

    def _release_weights(self, level: int) -> memory.SleepingWeights:
        worker, model = self._worker, self._model
        preserved = compat.preserved_names(worker.model_config)
        weights = memory.SleepingWeights(
            self._device,
            worker.device,
            [model, *compat.draft_models(worker.model_runner)],
            memory.discardable(model, preserved) if level == 2 else [],
        )
        self._lost = weights.discarded or self._lost
        self._barred.enter_context(loading.replacing_load_weights(model, _refuse_weights))
        return weights

    @property
    def _model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._worker.model_runner.get_model()
        return model

    def _held(self) -> float:
        return float(self._device.module.memory_reserved() / 2**30)


def _refuse_weights(*args: Any, **kwargs: Any) -> None:
    raise SleepError(WEIGHTS_ASLEEP)
