"""The worker's side of weight transfer: the coordinator's calls, and a guard on all others."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.config import set_current_vllm_config

from patchkit import get_logger
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.models import loading
from vllm_fl.weight_transfer.errors import BYPASS_REMEDY, WeightTransferError, describe

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker

    from vllm_fl.weight_transfer.engine.receiver import Receiver


class WeightTransferMixin:
    """Adds the calls that the engine core's coordinator makes, and overrides none of vLLM's."""

    vllm_config: VllmConfig
    weight_transfer_engine: Any

    def has_fl_weight_transfer(self) -> bool:
        """Whether this worker's weight transfer engine is one of ours."""
        from vllm_fl.weight_transfer.engine.engines import Engine

        return isinstance(self.weight_transfer_engine, Engine)

    def fl_weight_transfer_step(self, name: str, *args: Any) -> tuple[str | None, Any]:
        """Run a ``Receiver`` method, and return ``(error, value)``.

        It never raises: vLLM stops reading replies at the first worker that does, and then takes
        the others' replies for those of the next call.
        """
        self.weight_transfer_engine.barred = False
        try:
            with set_current_vllm_config(self.vllm_config):
                return None, getattr(self._fl_receiver, name)(*args)
        except Exception as error:
            if not isinstance(error, WeightTransferError):
                get_logger("vllm_fl").error(f"weight transfer failed\n{traceback.format_exc()}")
            return describe(error), None
        finally:
            self.weight_transfer_engine.barred = True

    @cached_property
    def _fl_receiver(self) -> Receiver:
        from vllm_fl.weight_transfer.engine.receiver import Receiver

        return Receiver(self, self.weight_transfer_engine)


class Reply(NamedTuple):
    """What a worker returns from ``guarded``."""

    value: Any
    refusal: str | None
    changed: set[str]
    """The parameters that a refused call has written, or a checkpoint has replaced whole."""


def guarded(method: Any, worker: Worker, /, *args: Any, **kwargs: Any) -> Reply:
    """Run a ``collective_rpc`` call in a worker, and refuse it if it updates weights unchecked.

    SkyRL's worker extension opens vLLM's reload in one call, and has our engine receive in the
    next. Nothing would check those weights or hold requests meanwhile. A refusal is returned and
    not raised, so that the engine core reads every worker's reply.
    """
    from vllm.v1.serial_utils import run_method

    worker.weight_transfer_engine.barred = True
    model = worker.model_runner.get_model()
    was_reloading = compat.is_reloading(model)
    if not was_reloading:
        compat.drop_stale_loaders(model)
    value = failure = None
    replaced: set[str] = set()
    try:
        if method == "reload_weights" and not args and kwargs.get("weights_iterator") is None:
            with _reading_checkpoint(worker, kwargs.get("weights_path"), replaced):
                value = run_method(worker, method, args, kwargs)
        else:
            value = run_method(worker, method, args, kwargs)
    except Exception as error:
        failure = error
    if compat.is_reloading(model) and not was_reloading:
        name = getattr(method, "__name__", method)
        cause = (
            describe(failure)
            if failure
            else f"{name} left the model inside a reload; {BYPASS_REMEDY}"
        )
        return Reply(None, cause, compat.abort_reload(model, worker.vllm_config, worker.device))
    if failure is not None and not isinstance(failure, WeightTransferError):
        raise failure
    return Reply(value, str(failure) if failure else None, set() if failure else replaced)


@contextmanager
def _reading_checkpoint(worker: Worker, path: str | None, replaced: set[str]) -> Iterator[None]:
    """Guard vLLM's reload from disk: check the path first, and record the replaced parameters."""
    try:
        compat.find_checkpoint(worker.vllm_config, path)
    except Exception as error:
        raise WeightTransferError(f"{describe(error)}; no weight has changed") from None
    model = worker.model_runner.get_model()
    load_weights = model.load_weights

    @wraps(load_weights)
    def noting(*args: Any, **kwargs: Any) -> Any:
        names = load_weights(*args, **kwargs)
        replaced.update(names or ())
        return names

    with loading.replacing_load_weights(model, noting):
        yield
