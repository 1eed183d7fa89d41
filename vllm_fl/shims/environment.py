"""Getters for ``vllm.envs.environment_variables``, whose values key vLLM's compile cache."""

from __future__ import annotations

import sys

from vllm_fl import _patching


def compile_key() -> str:
    # Only a worker has chosen operators, and the front end should not load them to say so.
    manager = getattr(sys.modules.get("vllm_fl.ops.current"), "manager", None)
    return f"{_patching.digest()}-{manager.digest() if manager else 'none'}"
