"""The CPU: the default, which runs anywhere that torch does."""

from __future__ import annotations

from vllm_fl import _machine
from vllm_fl.device import Vendor


class CPUVendor(Vendor):
    """The CPU, which is always present and has the lowest priority."""

    priority = 0
    variables = ("OMP_NUM_THREADS",)

    def platform(self) -> str:
        return f"{__name__}.platform.CPUPlatform"

    def present(self) -> str:
        return "no accelerator is present"

    def versions(self) -> dict[str, str | None]:
        return {"numba": _machine.installed_version("numba")}
