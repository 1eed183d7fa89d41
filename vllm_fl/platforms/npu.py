"""A former path, which a user's configuration may hold."""

from vllm_fl.devices.ascend.platform import NPUPlatform

__all__ = ["NPUPlatform"]
