"""Carries a set-up error past vLLM's platform detection, which would swallow it."""

from __future__ import annotations

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from vllm_fl import _selection
from vllm_fl._errors import SetupError


class RefusedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:  # with a parser, vLLM may only be about to print its help
            raise SetupError(_selection.current().reason)
