"""This processor's vectors, for the kernels that emit LLVM's instructions themselves."""

from __future__ import annotations

import torch
from llvmlite import ir

# The sums of four rows for so many tokens fill half of the registers, and their totals one.
LANES, TOKENS = (16, 4) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (8, 2)
FLOAT, INT, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
FUSED = ["contract"]
