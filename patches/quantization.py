"""Quantized checkpoints, for builds and devices without vLLM's kernels."""

from patchkit import Patch

PATCHES: list[Patch] = []
