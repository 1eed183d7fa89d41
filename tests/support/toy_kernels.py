"""A vendor back end with a kernel of each kind: right, in place, wrong, raising and choosy."""

import torch

from vllm_fl.ops.backends import reference
from vllm_fl.ops.kernel import Kernel


def add_and_norm_in_place(x, residual, weight, eps):
    torch._dynamo.graph_break()  # as foreign kernels do, unless they are kept opaque
    residual += x
    return x.copy_(reference.rms_norm(residual, weight, eps)), residual


def explode(*args):
    raise RuntimeError("RopeOperation setup failed\nand a long trace")


def load():
    return [
        Kernel("rms_norm", reference.rms_norm, (torch.float32,)),
        Kernel("fused_add_rms_norm", add_and_norm_in_place, in_place=True),
        Kernel("gemma_rms_norm", reference.rms_norm),
        Kernel("rotary_embedding", explode),
        Kernel("silu_and_mul", reference.silu_and_mul, limits=lambda spec: "is choosy"),
    ]
