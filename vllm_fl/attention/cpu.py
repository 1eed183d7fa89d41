"""A former path, which a user's configuration may hold."""

from vllm_fl.layers.attention import TorchAttentionBackend as CPUAttentionBackend

__all__ = ["CPUAttentionBackend"]
