"""``flag_gems.enable``: FlagGems in place of torch's own operators, where it passes a trial."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from vllm_fl._errors import SetupError
from vllm_fl._log import info_once, warning_once
from vllm_fl.ops.backends import flagos
from vllm_fl.ops.kernel import UnavailableError
from vllm_fl.ops.manager import OpManager
from vllm_fl.ops.policy import OPERATOR_NAMES, report_unknown
from vllm_fl.settings import ALLOW, DENY, RECORD, STRICT

# vllm-plugin-FL reproduced these on NVIDIA (its dispatch/config/nvidia.yaml), some only under load
# or in dtypes that no trial has. Where other functions run the same code, they are listed too.
_FAULTS = {
    "fails on the 8-bit scales of quantized models": "pad constant_pad_nd fill_scalar_ index",
    "gives integers for a range of floats": "arange arange_start",
    "picks wrong values from strided bfloat16": "topk",
    "rejects grouped-query attention": "_scaled_dot_product_attention_math",
    "fails on a host operand": "maximum minimum true_divide true_divide_ true_divide_out",
    "mixes the rows of concurrent requests": "scatter scatter_",
}
FAULTY = {name: fault for fault, names in _FAULTS.items() for name in names.split()}

# The functions that are tried unless the user names others: those of a decoder and its sampler.
# Each trial compiles several kernels, so we do not try them all.
COMMON = """
    add add_ addmm amax argmax bmm cat clamp cumsum embedding exp gather gelu index_select
    layer_norm log_softmax masked_fill masked_fill_ mean_dim mm mul mul_ neg pow_tensor_scalar
    rms_norm rsqrt sigmoid silu softmax sub sub_ sum_dim tanh where_self
""".split()  # noqa: SIM905


def override_torch(
    manager: OpManager, dtype: torch.dtype, record: bool = True
) -> torch.library.Library | None:
    """Register FlagGems' functions for torch's operators.

    They last as long as the returned library.
    """
    policy = manager.policy
    if not policy.overrides_torch:
        return None
    try:
        gems = flagos.gems()
    except UnavailableError as error:
        info_once(f"{error}; running on without it")
        return None
    known = set(gems.FULL_CONFIG_BY_FUNC)
    report_unknown(ALLOW, policy.allow, known | OPERATOR_NAMES)
    report_unknown(policy.origin(DENY), policy.deny, known | OPERATOR_NAMES)
    recording = _recording() if record else {}
    wanted = known.intersection(policy.allow or (COMMON if policy.trial else known))
    sound = _sound(manager, sorted(wanted.difference(policy.deny)), dtype)
    if not sound:
        return None
    library = torch.library.Library("aten", "IMPL")
    if policy.allow:
        gems.only_enable(lib=library, include=sound, **recording)
    else:  # this way keeps the exclusions that FlagGems has for each vendor
        gems.enable(lib=library, unused=sorted(known.difference(sound)), **recording)
    info_once(f"FlagGems replaces {len(gems.all_registered_keys())} of torch's operators")
    return library


def _sound(manager: OpManager, names: list[str], dtype: torch.dtype) -> list[str]:
    policy = manager.policy
    problems = {
        name: f"is known to be faulty: it {FAULTY[name]}" for name in names if name in FAULTY
    }
    if policy.trial:
        problems |= manager.try_overrides([name for name in names if name not in problems], dtype)
    for name, problem in problems.items():
        message = f"torch keeps its own {name}, since FlagGems' {problem}"
        if policy.strict and policy.allow:
            raise SetupError(f"{message}, and {policy.origin(STRICT)} is on.")
        (warning_once if policy.allow else info_once)(message)
    return [name for name in names if name not in problems]


def _recording() -> dict[str, Any]:
    path = os.environ.get(RECORD)
    if not path:
        return {}
    try:  # FlagGems would raise only after it has registered its operators
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).open("a").close()
    except OSError as error:
        raise SetupError(f"{RECORD}={path} cannot be written: {error.strerror}.") from None
    return dict(record=True, once=True, path=path)
