"""One worker's steps in a weight update. The coordinator takes all workers through each."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from patchkit import env_list
from vllm_fl._errors import some
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.settings import TRANSFER_IGNORE
from vllm_fl.weight_transfer.engine.coordinator import Findings
from vllm_fl.weight_transfer.engine.dry_run import DryRun
from vllm_fl.weight_transfer.engine.engines import Engine
from vllm_fl.weight_transfer.errors import WeightTransferError, time_limit
from vllm_fl.weight_transfer.protocol import Spec, UpdateInfo, Weight

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

# What checkpoints hold and a text-only engine has no use for: derived buffers, a tied head,
# draft layers and media encoders.
_UNUSED = (
    *("*.rotary_emb.*", "*.attn.bias", "*.attn.masked_bias", "*lm_head.weight", "mtp.*"),
    *("*visual.*", "*vision_tower.*", "*audio_tower.*", "*multi_modal_projector.*"),
)


@dataclass
class _Update:
    in_checkpoint_format: bool = True
    manifest: set[Spec] | None = None
    names: set[str] = field(default_factory=set)
    written: Counter[str] = field(default_factory=Counter)
    checked: UpdateInfo | None = None
    changed: bool = False
    reloading: bool = False
    writing: ExitStack = field(default_factory=ExitStack)


class Receiver:
    """One worker's steps of a weight update: connect, check, load, finish and close."""

    def __init__(self, worker: Worker, engine: Engine) -> None:
        self._worker = worker
        self._engine = engine
        self._model = worker.model_runner.get_model()
        self._update = _Update()

    def connect(self, init_info: dict[str, Any]) -> float:
        info = self._engine.parse_init_info(init_info)
        self._engine.init_transfer_engine(info)
        return time_limit(info.timeout)

    def disconnect(self) -> None:
        self._engine.shutdown()

    def check(self, update_info: Any, in_checkpoint_format: bool, whole: bool) -> Findings:
        """Dry-run one part of an update, which may be the ``whole``. No weight changes."""
        update = self._update
        info = update.checked = self._engine.parse_update_info(self._own(update_info))
        update.in_checkpoint_format = in_checkpoint_format and info.is_checkpoint_format
        counts = Counter(info.names)
        if twice := [name for name, n in counts.items() if n > 1 or name in update.names]:
            raise WeightTransferError(f"the update has {some(twice)} twice")
        update.names.update(counts)
        new = info.specs if update.manifest is None else []
        if info.manifest is not None:
            new, whole = [Spec.parse(*row) for row in info.manifest], True
            update.manifest = set(new)
        if update.manifest is not None and (strays := set(info.specs) - update.manifest):
            raise WeightTransferError(f"the manifest lacks {some(spec.name for spec in strays)}")

        dry_run = self._dry_run.load if update.in_checkpoint_format else self._dry_run.copy
        effect = dry_run(tuple(new))
        update.written += effect.written
        names = {spec.name for spec in new} - effect.read_to_end
        names = {name for name in names if not self._spare.match(name)}
        return Findings(
            parameters=set(effect.written),
            unread=names - effect.read,
            end_unread=names,
            gap=self._gap() if whole else None,
        )

    def refuse(self, reason: str) -> None:
        self._engine.refuse(reason)

    def load(self) -> None:
        info, self._update.checked = self._update.checked, None
        self._engine.receive_weights(info, self._load_weights)

    def finish(self) -> None:
        update = self._update
        if not self._engine.end_update():
            raise WeightTransferError("the update was finished before its last chunk")
        if missing := {spec.name for spec in update.manifest or ()} - update.names:
            raise WeightTransferError(f"the update was finished without {some(missing)}")
        if update.changed and (gap := self._gap()):
            raise WeightTransferError(gap)
        self._finish_reload()
        update.writing.close()
        compat.after_update(self._worker.model_runner)
        self._worker.fl_device.module.synchronize()

    def close(self) -> bool:
        """Forget the update, finished or not, and return whether it changed a weight."""
        self._engine.end_update()
        # vLLM would add the next update to the layers that this one left open. It may object
        # to what is missing, which the coordinator knows already.
        with suppress(Exception):
            self._finish_reload()
        update, self._update = self._update, _Update()
        update.writing.close()
        return update.changed

    abandon = close

    @cached_property
    def _dry_run(self) -> DryRun:
        return DryRun(self._model)

    @cached_property
    def _spare(self) -> re.Pattern[str]:
        """Matches the weights that the loader may pass over, in whole or in part."""
        config = self._worker.model_config.hf_text_config
        first = getattr(config, "num_hidden_layers", 0)
        drafts = range(first, first + (getattr(config, "num_nextn_predict_layers", 0) or 0))
        globs = [*_UNUSED, *(f"model.layers.{n}.*" for n in drafts), *env_list(TRANSFER_IGNORE)]
        return re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE)

    def _own(self, update_info: Any) -> Any:
        """Return this worker's update. From vLLM 0.30, a list holds one for each worker."""
        if not isinstance(update_info, list):
            return update_info
        parallel = self._worker.parallel_config
        engine = parallel.data_parallel_index  # patchkit: ignore[attribute] Called from 0.16.
        index = engine * parallel.world_size + self._worker.rank
        if index >= len(update_info):
            raise WeightTransferError(f"the list of updates has none for worker {index}")
        return update_info[index]

    def _gap(self) -> str | None:
        update = self._update
        return self._dry_run.gap(update.written) if update.in_checkpoint_format else None

    def _load_weights(self, weights: list[Weight]) -> None:
        # The reload starts only now, so an update that never arrives leaves the model as it was.
        update = self._update
        if not update.changed:
            update.writing.enter_context(self._worker.fl_device.writing_weights(self._model))
        update.changed = True
        if not update.in_checkpoint_format:
            for name, tensor in weights:
                self._model.get_parameter(name).data.copy_(tensor)
            return
        with torch.no_grad(), torch.device(self._worker.device):
            if not update.reloading:
                update.reloading = True
                compat.start_reload(self._model)
            self._model.load_weights(weights)

    def _finish_reload(self) -> None:
        if self._update.reloading:
            with torch.no_grad(), torch.device(self._worker.device):
                compat.finish_reload(self._model, self._worker.model_config, self._worker.device)
            self._update.reloading = False
