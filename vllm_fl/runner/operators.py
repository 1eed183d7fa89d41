"""Sets up a worker's operator dispatch, and registers the layers that use it."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from vllm.config import CompilationMode, CUDAGraphMode

from vllm_fl import _patching, _selection
from vllm_fl._log import info_once
from vllm_fl.compat import engine as compat
from vllm_fl.compat.layers import batch_invariant
from vllm_fl.device import Device
from vllm_fl.distributed.kernel_sync import SyncedOpManager
from vllm_fl.layers import custom_ops, linear, moe
from vllm_fl.ops import aten, store
from vllm_fl.ops.kernel import Mode
from vllm_fl.ops.manager import set_current
from vllm_fl.ops.operators import OPERATORS
from vllm_fl.support import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class WorkerOperators:
    """A worker's ``OpManager``, with the steps that go with loading the model."""

    def __init__(
        self, device: Device, place: torch.device, vllm_config: VllmConfig, rank: int
    ) -> None:
        self._rank = rank
        if (engine := compat.index(vllm_config)) is not None:
            _patching.apply("worker", role=f"engine {engine} worker {rank}")
        self._dtype = vllm_config.model_config.dtype
        self._may_override = device.runs_triton()
        self._dispatches_linear = "linear" in device.layer_operators()
        self._overrides: torch.library.Library | None = None
        self.manager = SyncedOpManager(device, place, _mode(vllm_config), vllm_config)
        set_current(self.manager)
        policy = self.manager.policy
        # vLLM's own kernels come with fusion passes and MoE back ends that ours would displace. So
        # with the full wheel, we replace compiled layers and experts only if the user asks.
        ours = (op for op, operator in OPERATORS.items() if not operator.for_layer)
        firsts = {op: pinned[0][:1] for op in ours if (pinned := policy.order(op))}
        asked = {op for op, first in firsts.items() if first != ("vendor",)}
        if policy.vendor_refusal:
            asked = set(OPERATORS)
        native = _selection.current().keeps_vllm_kernels
        if batch_invariant():
            self._keep_invariant_kernels(device)
            return
        if not native or asked or not self.manager.mode.compiled:
            custom_ops.register()
            if vllm_config.model_config.using_transformers_backend():
                custom_ops.register_for_transformers_backend()
        if native and "fused_experts" in asked:  # elsewhere the patch moe.experts does it
            moe.register()

    def _keep_invariant_kernels(self, device: Device) -> None:
        if not _selection.current().keeps_vllm_kernels:
            unsupported.refuse(["batch invariance"], device.type, "Unset VLLM_BATCH_INVARIANT")
        self._may_override = False
        info_once("VLLM_BATCH_INVARIANT is on, so every operator stays vLLM's own")

    def choose_gemm_kernels(self, model: torch.nn.Module) -> None:
        """Choose the matmul kernel of each linear layer."""
        if self._dispatches_linear and linear.is_dispatched():
            linear.choose(model)

    def after_loading(self) -> None:
        """Let FlagGems override torch's operators.

        The layers' trials needed torch's own until now.
        """
        if self._overrides is None and self._may_override:
            self._overrides = aten.override_torch(self.manager, self._dtype, record=self._rank == 0)

    def report(self) -> None:
        """Log the chosen kernels, and store them for ``vllm-fl ops --last``."""
        choices = self.manager.choices
        if self._rank or not choices:
            return
        by_backend: dict[str, dict[str, None]] = defaultdict(dict)
        for choice in choices:
            by_backend[choice.backend][choice.spec.op] = None
        summary = "; ".join(f"{name} for {', '.join(ops)}" for name, ops in by_backend.items())
        info_once(f"operators: {summary} (`vllm-fl ops --last` says why)")
        store.write(store.LAST_ENGINE, self.manager.as_json())


def _mode(vllm_config: VllmConfig) -> Mode:
    compilation = vllm_config.compilation_config
    has_graphs = compilation.cudagraph_mode != CUDAGraphMode.NONE
    return Mode(
        compiled=compilation.mode != CompilationMode.NONE and compilation.backend == "inductor",
        # Kernels are timed in CUDA's graphs only. No other device's may fail a kernel's trial.
        graphs=has_graphs and _selection.current().cuda_compatible,
    )
