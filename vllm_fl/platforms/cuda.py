"""A former path, which a user's configuration may hold."""

from vllm_fl.devices.cuda.platform import CUDAPlatform

__all__ = ["CUDAPlatform"]
