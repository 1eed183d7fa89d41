"""A former path, which a user's configuration may hold."""

from vllm_fl.devices.cpu.platform import CPUPlatform

__all__ = ["CPUPlatform"]
