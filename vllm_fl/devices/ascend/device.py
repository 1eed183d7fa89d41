"""An Ascend NPU as a device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from vllm_fl import _machine
from vllm_fl._errors import SetupError
from vllm_fl._log import warning_once
from vllm_fl.device.runtime import Device
from vllm_fl.devices.ascend import child, chips
from vllm_fl.ops.kernel import Spec
from vllm_fl.ops.trial import Trial, Verdict


class NPU(Device):
    type = "npu"
    dispatch_key = "PrivateUse1"
    collectives = "hccl"
    vendor_kernels = "vllm_fl.devices.ascend.kernels"

    def __init__(self) -> None:
        self._child = child.Child()
        self._loaded = False

    @property
    def module(self) -> Any:
        return chips.npu()

    def dtypes(self) -> list[torch.dtype]:
        # float32 is for the models that vLLM will not run in float16, such as Gemma.
        newer = [torch.bfloat16] if chips.current().bfloat16 else []
        return [*newer, torch.float16, torch.float32]

    def name(self, index: int = 0) -> str:
        """Cached verdicts are kept under it, so it has all that they depend on."""
        cann = _machine.cann_version()
        toolkit = f", CANN {cann}" if cann else ""
        return f"{chips.soc_name()} ({chips.current().family} profile{toolkit})"

    def activate(self, index: int, vllm_config: Any) -> torch.device:
        if not 0 <= index < (count := self.module.device_count()):
            raise SetupError(
                f"a worker needs an NPU of its own, number {index}, and torch_npu sees {count}: "
                "check --tensor-parallel-size, --device-ids and ASCEND_RT_VISIBLE_DEVICES."
            )
        child.activate(index)
        return torch.device(self.type, index)

    def after_loading(self, model: torch.nn.Module, vllm_config: Any) -> None:
        from vllm_fl.devices.ascend import weights

        if chips.current() in (chips.P310, chips.CAREFUL):
            _try_bookkeeping()
        if chips.current().fractal:
            weights.make_fractal(model)
        self._loaded = True
        self._child.close()

    def writing_weights(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        from vllm_fl.devices.ascend import weights

        return weights.plain(model)

    def cache_share(self) -> float:
        return chips.current().cache_share

    def runs_triton(self) -> bool:
        triton = _machine.package_folder("triton")
        installed = triton is not None and (triton / "backends" / "ascend").is_dir()
        return installed and chips.current() not in (chips.P310, chips.CAREFUL)

    def run_trial(self, trial: Trial) -> Verdict:
        verdict = self._child.run(trial)
        if self._loaded:  # vLLM is about to count the memory that the child holds
            self._child.close()
        return verdict


def _try_bookkeeping() -> None:
    from vllm_fl.devices.ascend import integer_trial, verdicts
    from vllm_fl.triton_fallbacks import tensors

    counting = Spec.of(child.INTEGERS, torch.float32)
    tensors.has_index_add = verdicts.passes(counting, integer_trial.__name__, "index_add_")
    for dtype in (torch.int32, torch.int64):
        spec = Spec.of(child.INTEGERS, dtype)
        problem = verdicts.problem(spec, integer_trial.__name__)
        if problem and problem.startswith(integer_trial.SPOILS):
            raise SetupError(
                f"this NPU cannot be trusted with positions and cache slots: the trial of {spec} "
                f"{problem}. Install a newer CANN; VLLM_FL_TRIAL=0 starts regardless."
            )
        if problem:
            warning_once(f"the trial of {spec} gave no verdict: it {problem}")
