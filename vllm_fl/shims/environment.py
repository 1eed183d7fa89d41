"""Getters for ``vllm.envs.environment_variables``, whose values key vLLM's compile cache."""

from __future__ import annotations

from vllm_fl import _patching


def compile_key() -> str:
    return _patching.engine().digest()
