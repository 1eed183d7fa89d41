"""A former path, which a user's configuration may hold."""

from vllm_fl.devices.cuda.native_platform import NativeCUDAPlatform

__all__ = ["NativeCUDAPlatform"]
