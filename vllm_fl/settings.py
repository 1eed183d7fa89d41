"""The one table of our environment variables. ``docs/environment.md`` explains each."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

VERSION = "VLLM_VERSION"
PLATFORM = "VLLM_FL_PLATFORM"
ASCEND_CHIP = "VLLM_FL_ASCEND_CHIP"
PREFER = "VLLM_FL_PREFER"
PER_OP = "VLLM_FL_PER_OP"
STRICT = "VLLM_FL_STRICT"
TRIAL = "VLLM_FL_TRIAL"
USE_FLAGGEMS = "USE_FLAGGEMS"
ALLOW = "VLLM_FL_FLAGOS_WHITELIST"
DENY = "VLLM_FL_FLAGOS_BLACKLIST"
DENY_MORE = "VLLM_FL_FLAGOS_BLACKLIST_APPEND"
PREFER_ENABLED = "VLLM_FL_PREFER_ENABLED"
ALLOW_VENDORS = "VLLM_FL_ALLOW_VENDORS"
DENY_VENDORS = "VLLM_FL_DENY_VENDORS"
CONFIG = "VLLM_FL_CONFIG"
OP_CONFIG = "VLLM_FL_OP_CONFIG"
RECORD = "FLAGGEMS_ENABLE_OPLIST_PATH"
TRANSFER_TIMEOUT = "VLLM_FL_WEIGHT_TRANSFER_TIMEOUT"
TRANSFER_IGNORE = "VLLM_FL_WEIGHT_TRANSFER_IGNORE"
CHECKPOINT_IGNORE = "VLLM_FL_CHECKPOINT_IGNORE"
REFUSAL_FILE = "FL_REFUSAL_FILE"

READ = tuple(value for name, value in dict(vars()).items() if name.isupper())
"""All of the above. We declare them to vLLM, Ray forwards them, and ``doctor`` shows them."""

_PER_LAYER = f"{PER_OP} chooses each operator's kernel, as in rms_norm=vendor|reference"
UNREAD = {
    "VLLM_FL_OOT_ENABLED": f"{PREFER}=reference gives plain torch, and {PLATFORM}=off stock vLLM",
    "VLLM_FL_OOT_WHITELIST": _PER_LAYER,
    "VLLM_FL_OOT_BLACKLIST": _PER_LAYER,
    "VLLM_FL_PLUGIN_MODULES": "a vendor's kernels come through the entry point vllm_fl.devices",
    "VLLM_FL_LOG_LEVEL": "set PATCHKIT_LOG_LEVEL",
    "VLLM_FL_DISPATCH_DEBUG": "`vllm-fl ops --last` says which kernels an engine chose, and why",
    "VLLM_FL_HOPPER_LONG_CONTEXT_OPT": (
        f"beside vLLM's kernels, attention is vLLM's own; {DENY}=mm keeps torch's matmul"
    ),
    "FLAGCX_PATH": "collectives use the device's own library, NCCL or HCCL, with no setting",
    "FLAGOS_DEVICE_CONTROL_ENV_VAR": "set the device's own variable, such as CUDA_VISIBLE_DEVICES",
}
"""vllm-plugin-FL's other variables, and what to use in place of each."""


class Default(NamedTuple):
    """A default that we set for another program's variable."""

    name: str
    value: str
    why: str

    def apply(self) -> None:
        """Set the variable, unless the user has."""
        os.environ.setdefault(self.name, self.value)


NO_MLA = Default(
    "VLLM_MLA_DISABLE", "1", "on CUDA without vLLM's kernels, which has no MLA backend"
)
NO_DLPACK_BUILD = Default(
    "TVM_FFI_DISABLE_TORCH_C_DLPACK",
    "1",
    "without vLLM's kernels, importing tvm_ffi would start a C++ build of several minutes",
)
V1_RUNNER = Default(
    "VLLM_USE_V2_MODEL_RUNNER",
    "0",
    "without vLLM's kernels, where a release has both model runners: the first needs less Triton",
)
SPAWN = Default(
    "VLLM_WORKER_MULTIPROC_METHOD",
    "spawn",
    "only where a fork would hang; once a device's runtime has started, over your own value too",
)
HOST_CHANNEL = Default(
    "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE",
    "shm",
    "on the CPU under Ray, which would join pipeline stages with NCCL for their logical GPUs",
)
LOG_TO_STDERR = Default(
    "VLLM_LOGGING_STREAM", "ext://sys.stderr", "in vllm-fl's commands, whose report is on stdout"
)

DEFAULTS = tuple(value for value in dict(vars()).values() if isinstance(value, Default))


LOOPBACK = dict(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)
"""The variables that keep probes, tests and benchmarks off the network.

vLLM would otherwise post usage statistics, and probe a public address.
"""


def keep_engine_private() -> None:
    """Keep a probe's engine in this process, and on loopback."""
    os.environ.update(LOOPBACK, VLLM_ENABLE_V1_MULTIPROCESSING="0")


@contextmanager
def hidden(name: str) -> Iterator[None]:
    """Unset a variable for the length of a block."""
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        os.environ.update({} if value is None else {name: value})
