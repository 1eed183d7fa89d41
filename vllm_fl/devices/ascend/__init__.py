"""Ascend NPUs. The kernels import no vLLM, so that the process which tests them starts quickly."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from vllm_fl import _machine
from vllm_fl.device import Facts, Finding, Transport, Vendor
from vllm_fl.devices.ascend import chips


class AscendVendor(Vendor):
    """Detects Ascend NPUs and their software."""

    priority = 2
    variables = (
        "ASCEND_HOME_PATH",
        chips.VISIBLE,
        "SOC_VERSION",
        chips.ALLOCATOR,
        "TASK_QUEUE_ENABLE",
        "ASCEND_LAUNCH_BLOCKING",
    )
    transports = (
        Transport(
            "nccl",
            "hccl",
            engine=f"{__name__}.weight_engines:HCCLWeightTransferEngine",
            carrier=f"{__name__}.weight_transports:HCCL",
        ),
        Transport(
            "ipc",
            "npu_ipc",
            engine=f"{__name__}.weight_engines:NPUIPCWeightTransferEngine",
            carrier=f"{__name__}.weight_transports:NPUMemory",
        ),
    )
    facts: ClassVar[Mapping[str, Any]] = {"npus": None, "soc": None, "atb_missing": False}

    def platform(self) -> str:
        return f"{__name__}.platform.NPUPlatform"

    def present(self) -> str | None:
        return "an Ascend NPU is present" if chips.npu_nodes() and not self.lack() else None

    def lack(self) -> str | None:
        return None if _machine.package_folder("torch_npu") else "torch_npu is not installed"

    def versions(self) -> dict[str, str | None]:
        return {
            "torch_npu": _machine.installed_version("torch_npu"),
            "CANN": chips.cann_version(),
        }

    def probe(self) -> Iterator[dict[str, Any]]:
        if self.lack():
            return
        yield {"stage": "import torch_npu"}
        npu = importlib.import_module("torch_npu").npu
        yield {"npus": npu.device_count()}
        if npu.device_count():
            yield {"soc": npu.get_device_name(0)}
        # torch_npu holds this error back until one of the library's operators is called.
        atb = sys.modules.get("torch_npu.op_plugin.atb._atb_ops")
        yield {"atb_missing": getattr(atb, "NNAL_EX", None) is not None}

    def traps(self, facts: Facts) -> Iterator[Finding]:
        from vllm_fl.devices.ascend import doctor

        return doctor.find(facts)
