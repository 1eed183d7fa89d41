"""Makes all ranks of a model choose the same kernels.

Tensor-parallel ranks build the same layers in the same order, so they pool their trials. Pipeline
stages and data-parallel engines meet an operator at different times, or never, so none may wait for
another. Instead the first to choose posts its choice, and the others follow it.
"""

from __future__ import annotations

import atexit
import hashlib
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from vllm_fl.device import Device
from vllm_fl.ops import Spec, backends, store
from vllm_fl.ops.kernel import Mode
from vllm_fl.ops.manager import Choice, OpManager, TrialResults
from vllm_fl.ops.operators import Operation

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class SyncedOpManager(OpManager):
    """An ``OpManager`` that makes the same choices as the other ranks."""

    def __init__(
        self, device: Device, place: torch.device, mode: Mode, vllm_config: VllmConfig
    ) -> None:
        super().__init__(device, place, mode, gather=_gather)
        self._folder = _folder(vllm_config)

    def _choose(self, spec: Spec) -> Choice:
        ours = super()._choose(spec)
        first = self._post(str(spec), ours.backend)
        if first == ours.backend:
            return ours
        if first != "reference" and first not in ours.passed:
            cause = ours.notes.get(first)
            self.complain(f"other ranks run {spec} on {first}, and this one cannot: {cause}")
            return ours
        operation = Operation(spec.op, backends.module_of(first, self._device))
        return replace(ours, backend=first, reason="the other ranks' choice", operation=operation)

    def _post(self, key: str, backend: str) -> str:
        """Publish our choice unless one exists, and return the one that was published first.

        It is settled on this machine first, and then among the ranks.
        """
        from vllm.distributed import get_tp_group

        entry = self._folder / hashlib.sha256(key.encode()).hexdigest()
        with suppress(OSError):
            entry.symlink_to(backend)  # atomic, and it never overwrites
        with suppress(OSError):
            backend = entry.readlink().name
        if dist.get_world_size() > get_tp_group().world_size:
            shared = dist.distributed_c10d._get_default_store()
            backend = shared.compare_set(f"vllm-fl {key}", "", backend).decode()
        return backend


def open_folder(vllm_config: VllmConfig) -> None:
    """Create the folder through which a dense model's data-parallel engines share their choices.

    They have no process group in common. The folder is removed when this process exits.
    """
    with suppress(OSError):
        _folder(vllm_config).mkdir(parents=True)
        atexit.register(shutil.rmtree, _folder(vllm_config), ignore_errors=True)


def _folder(vllm_config: VllmConfig) -> Path:
    instance = vllm_config.instance_id.partition("_dp")[0]  # Ray's engines add their rank
    return store.folder() / f"choices-{instance}"


def _gather(ours: TrialResults) -> list[TrialResults]:
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    everyones = [ours] * group.world_size
    if group.world_size > 1:
        with torch.device("cpu"):
            dist.all_gather_object(everyones, ours, group=group.cpu_group)
    return everyones
