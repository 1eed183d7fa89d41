"""A script for the Python under test: the card, the versions, and the platform that vLLM takes."""

from __future__ import annotations

import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path

_PACKAGES = ("vllm-fl", "vllm", "torch", "triton", "transformers", "flag_gems")


def main() -> None:
    import torch
    from vllm.platforms import current_platform

    from vllm_fl import _machine

    facts: dict[str, object] = {"card": None}
    if torch.cuda.is_available():
        from vllm.utils.import_utils import import_pynvml

        card, nvml = torch.cuda.get_device_properties(0), import_pynvml()
        nvml.nvmlInit()
        facts = {
            "card": card.name,
            "GiB": round(card.total_memory / 2**30),
            "capability": f"{card.major}.{card.minor}",
            "driver": nvml.nvmlSystemGetDriverVersion(),
            "CUDA": torch.version.cuda,
        }
    facts |= {
        "platform": f"{type(current_platform).__module__}.{type(current_platform).__name__}",
        "vLLM's kernels": _machine.vllm_has_kernels(),
        "Python": platform.python_version(),
        **{name: version(name) for name in _PACKAGES},
    }
    Path(sys.argv[1]).write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
