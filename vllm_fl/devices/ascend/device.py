"""The ``Device`` for Ascend NPUs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from vllm_fl import _machine
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.device import Device
from vllm_fl.devices.ascend import chips, integer_trial, kv_cache_format, trial_process
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.manager import current
from vllm_fl.ops.trial import TrialResult

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class NPU(Device):
    """An Ascend NPU, through torch_npu."""

    type = "npu"
    dispatch_key = "PrivateUse1"
    collectives = "hccl"
    vendor_kernels = "vllm_fl.devices.ascend.kernels"
    expands_weights = recaptures = True

    def __init__(self) -> None:
        self._trials = trial_process.TrialProcess()
        self._loaded = False

    @property
    def module(self) -> Any:
        chips.npu()  # it names the remedy if torch_npu does not import

        from vllm_fl.devices.ascend import torch_module

        return torch_module

    def dtypes(self) -> list[torch.dtype]:
        # float32 is for the models that vLLM will not run in float16, such as Gemma.
        newer = [torch.bfloat16] if chips.current().bfloat16 else []
        return [*newer, torch.float16, torch.float32]

    def name(self, index: int = 0) -> str:
        """The chip, its profile and the CANN version: all that a cached trial result depends on."""
        cann = chips.cann_version()
        toolkit = f", CANN {cann}" if cann else ""
        return f"{chips.soc_name()} ({chips.current().family} profile{toolkit})"

    def activate(self, index: int, vllm_config: VllmConfig) -> torch.device:
        if not 0 <= index < (count := self.module.device_count()):
            raise SetupError(
                f"a worker needs an NPU of its own, number {index}, and torch_npu sees {count}: "
                f"check --tensor-parallel-size, --device-ids and {chips.VISIBLE}."
            )
        trial_process.activate(index)
        if _wants_expandable_segments(vllm_config):
            self.module.memory._set_allocator_settings("expandable_segments:True")
        kv_cache_format.note_model(getattr(vllm_config, "model_config", None))
        return torch.device(self.type, index)

    def after_loading(self, model: torch.nn.Module, vllm_config: VllmConfig) -> None:
        from vllm_fl.devices.ascend import graph_runner, weight_format

        if chips.current() in (chips.P310, chips.CAREFUL):
            _try_bookkeeping()
        if chips.current().fractal:
            weight_format.make_fractal(model, vllm_config.model_config.use_mla)
        graph_runner.check(vllm_config)
        self._loaded = True
        self._trials.close()

    def has_graphs(self, model: torch.nn.Module, vllm_config: VllmConfig) -> bool:
        from vllm_fl.devices.ascend import graphs

        return super().has_graphs(model, vllm_config) and graphs.any_was_replayed()

    @contextmanager
    def writing_weights(self, model: torch.nn.Module) -> Iterator[None]:
        from vllm_fl.devices.ascend import graph_runner, graphs, weight_format
        from vllm_fl.models.change_detection import structure

        graph_runner.note_access()
        before = structure(model)
        try:
            with weight_format.plain(model):
                yield
        finally:
            if structure(model) != before:
                graphs.drop_all()

    def release(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        from vllm_fl.devices.ascend import graph_runner, graphs

        graph_runner.note_access()
        graphs.drop_all()
        return super().release(tensors)

    def cache_share(self) -> float:
        return chips.current().cache_share

    def block_size(self, head_size: int) -> int:
        return chips.current().page_sizes(head_size)[0]

    def layer_operators(self) -> tuple[str, ...]:
        return ("attention", "latent_attention", *["linear"] * chips.current().fractal)

    def self_tests(self) -> Iterator[tuple[Spec, str]]:
        return ((spec, integer_trial.__name__) for spec in integer_trial.SPECS)

    def runs_triton(self) -> bool:
        triton = _machine.package_folder("triton")
        installed = triton is not None and (triton / "backends" / "ascend").is_dir()
        return installed and chips.current() not in (chips.P310, chips.CAREFUL)

    def run_trial(self, trial: Any) -> TrialResult:
        result = self._trials.run(trial)
        if self._loaded:  # vLLM is about to count the memory that the child holds
            self._trials.close()
        return result


def _wants_expandable_segments(vllm_config: VllmConfig) -> bool:
    """Whether to let the allocator grow its segments, against fragmentation.

    Like vllm-ascend, we do not where memory is handed back or shared with a trainer.
    """
    sleeps = getattr(getattr(vllm_config, "model_config", None), "enable_sleep_mode", False)
    shares = getattr(vllm_config, "weight_transfer_config", None) is not None
    return not (sleeps or shares or os.environ.get(chips.ALLOCATOR))


def _try_bookkeeping() -> None:
    """Test the integer arithmetic for positions and cache slots, and refuse a chip that fails."""
    from vllm_fl.triton_fallbacks import tensors

    manager = current()
    if not manager.policy.trial:
        return
    for spec, problem in manager.problems(integer_trial.SPECS, integer_trial.__name__).items():
        if spec.dtype.is_floating_point:
            tensors.has_index_add = False
            manager.complain(f"index_add_ is dropped for {spec}: it {problem}")
        elif problem.startswith(integer_trial.WRONG_VALUE):
            raise SetupError(
                f"this NPU cannot be trusted with positions and cache slots: the trial of {spec} "
                f"{problem}. Install a newer CANN; VLLM_FL_TRIAL=0 starts regardless."
            )
        else:
            warning_once(f"the trial of {spec} gave no result: it {problem}")
