"""Compiles kernels with numba, and runs them on torch's OpenMP threads.

numba's own threads would be a second pool, and the two would spin against each other.
"""

from __future__ import annotations

import ctypes
import math
import struct
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from vllm_fl.devices.cpu import graphs

# Sums may be reordered, and so vectorized.
_OPTIONS = dict(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
_MOST_ARGUMENTS = 16
_ARGUMENTS = struct.Struct(f"{1 + _MOST_ARGUMENTS}q")
_WORTH_THREADS = 2**15
# The series of 2 ** x, highest power first. It is exact in float32 from -0.5 to 0.5.
_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
_LOG2_E, _LEAST_POWER = np.float32(math.log2(math.e)), np.float32(-100)

FLOAT, INT, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LANES = 16 if HAS_AVX512 else 8
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)

inlined = numba.njit(forceinline=True, **_OPTIONS)

_HELPERS = [
    Path(__file__).with_name(f"{name}.py").stat().st_mtime_ns
    for name in ("openmp", "weight_reader")
]
_OPENMP = ctypes.CDLL(torch._C.__file__)
_parallel = _OPENMP.GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None


def _compile(function: Callable[..., None], types: list[Any], variant: object, exact: bool) -> Any:
    # numba names its files after the function, and processes that build variants of one at the
    # same time could swap them. Nor does it notice a change to the helpers here.
    variant = f"{variant} {LANES} {numba.__version__} {_HELPERS}"
    function.__qualname__ = f"{function.__name__}_{zlib.crc32(variant.encode()):08x}"
    options = _OPTIONS | dict(fastmath=False) if exact else _OPTIONS
    try:
        return numba.cfunc(numba.void(*types), cache=True, **options)(function)
    except Exception:  # no folder to keep it in, or a damaged file there
        return numba.cfunc(numba.void(*types), **options)(function)


def _emit_call(builder: Any, address: Any, arguments: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [LONG] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call another kernel, by its ``address`` and with a tuple of integers."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        _emit_call(b, args[0], cgutils.unpack_tuple(b, args[1]))

    return numba.void(address, arguments), emit


@intrinsic
def _call_first(_: Any, words: Any) -> Any:
    """Call the address in the first word with the others. A C function ignores surplus ones."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        address, *rest = (b.load(b.gep(args[0], [LONG(n)])) for n in range(1 + _MOST_ARGUMENTS))
        _emit_call(b, address, rest)

    return numba.void(words), emit


def _enter(words: Any) -> None:
    """The function in which each thread starts. OpenMP passes it only one pointer."""
    _call_first(words)


_entry = _compile(_enter, [numba.types.CPointer(numba.int64)], (), exact=False)
_run_here = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_entry.address)


def _integers(arguments: tuple[Tensor | int | None, ...]) -> list[int]:
    return [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in arguments]


def pack(*arguments: Tensor | int) -> bytes:
    """Pack the last arguments of a call that ``Compiled.bind`` has prepared."""
    return _ARGUMENTS.pack(*_integers(arguments), *[0] * (1 + _MOST_ARGUMENTS - len(arguments)))


class Compiled:
    """A numba kernel. Its function takes integers: a tensor's address, and 0 for ``None``.

    ``constants`` are the values that it closes over. With ``exact``, it rounds as torch would.
    """

    def __init__(self, function: Callable[..., None], *constants: int | str, exact: bool = False):
        count = function.__code__.co_argcount
        self._code = _compile(function, [numba.int64] * count, constants, exact)
        self.address, self._padding = self._code.address, [0] * (_MOST_ARGUMENTS - count)

    def __call__(self, *arguments: Tensor | int | None, work: int = _WORTH_THREADS) -> None:
        """Run the kernel. Given ``work``, the number of values, a small call runs on one thread."""
        prepare = self.alone if work < _WORTH_THREADS else self._together
        prepare(*arguments)()
        if recorder := graphs.recorder.get():
            recorder.note("kernel", prepare, *arguments)

    def alone(self, *arguments: Tensor | int | None) -> graphs.Call:
        """Return a call of the kernel on this thread only."""
        return partial(_run_here, self._pack(arguments))

    def bind(self, *first: Tensor | int, work: int = _WORTH_THREADS) -> Callable[[bytes], None]:
        """Return a call with these first arguments. It takes the others as ``pack`` gives them."""
        start = pack(self.address, *first)[: 8 * (1 + len(first))]
        if work < _WORTH_THREADS:
            return lambda rest: _run_here(start + rest)
        entry, threads = _entry.address, torch.get_num_threads()
        return lambda rest: _parallel(entry, start + rest, threads, 0)

    def _together(self, *arguments: Tensor | int | None) -> graphs.Call:
        return partial(_parallel, _entry.address, self._pack(arguments), torch.get_num_threads(), 0)

    def _pack(self, arguments: tuple[Any, ...]) -> bytes:
        """Raises unless there is one argument for each of the function's parameters."""
        return _ARGUMENTS.pack(self.address, *_integers(arguments), *self._padding)


def _linked(name: str, signature: Any) -> Any:
    """Declare an OpenMP function by name. numba cannot cache code that holds an address."""
    binding.add_symbol(f"fl_{name}", ctypes.cast(_OPENMP[name], ctypes.c_void_p).value)
    return numba.types.ExternalFunction(f"fl_{name}", signature)


_thread = _linked("omp_get_thread_num", numba.int32())
_threads = _linked("omp_get_num_threads", numba.int32())
_loop_start = _linked("GOMP_loop_dynamic_start", numba.uint8(*[numba.int64] * 6))
_loop_next = _linked("GOMP_loop_dynamic_next", numba.uint8(*[numba.int64] * 2))
_loop_end = _linked("GOMP_loop_end", numba.void())


@inlined
def share(count: int) -> Any:
    """Return the calling thread's part of ``range(count)``."""
    return range(count * _thread() // _threads(), count * (_thread() + 1) // _threads())


@inlined
def first_chunk(count: int, chunks: int) -> Any:
    """Begin a loop over ``range(count)`` with OpenMP's dynamic schedule, and return a first part.

    Each thread gets about ``chunks`` parts, and more if the others' cores are busy or slower.
    Every thread must call ``next_chunk`` until it gets an empty range. That one waits for them all.
    """
    bounds, size = on_stack(4), -(-count // (_threads() * chunks))
    return _chunk(_loop_start(0, count, 1, size, bounds, bounds + 8), bounds)


@inlined
def next_chunk() -> Any:
    """Return the calling thread's next part of the loop that ``first_chunk`` began."""
    bounds = on_stack(4)
    return _chunk(_loop_next(bounds, bounds + 8), bounds)


@inlined
def _chunk(has_more: int, bounds: int) -> Any:
    if has_more:
        return range(integers(bounds, 0)[0], integers(bounds, 0)[1])
    _loop_end()
    return range(0)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any) -> Any:
    """Return the address of room for ``count`` float32 values on this thread's stack."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        with b.goto_entry_block():
            room = b.alloca(ir.ArrayType(FLOAT, count.literal_value))
        room.align = 64  # a cache line
        return b.ptrtoint(room, LONG)

    return numba.int64(count), emit


def _values_of(kind: Any) -> Any:
    pointer = numba.types.CPointer(kind)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], context.get_value_type(pointer)), args[1:])

    @intrinsic
    def values(_: Any, address: Any, skipped: Any) -> Any:
        """The values from ``skipped`` places after an address."""
        return pointer(address, skipped), emit

    return values


floats, integers = _values_of(numba.float32), _values_of(numba.int64)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch into the L2 cache. Any address will do: a prefetch never faults."""
    word, place = ir.IntType(32), ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [place, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, place), word(0), word(2), word(1)])


def vector_at(builder: Any, start: Any, index: int, kind: Any = FLOATS) -> Any:
    """Emit a pointer to the vector that begins ``index`` values after ``start``."""
    return builder.bitcast(builder.gep(start, [LONG(index)]), kind.as_pointer())


def emit_fma(builder: Any, total: Any, one: Any, other: Any) -> None:
    """Emit a fused multiply-add: ``total`` points to the vector that gains ``one * other``."""
    term = builder.fmul(one, other, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)


def emit_min(builder: Any, one: Any, other: Any) -> Any:
    """Emit the smaller of two integers."""
    return builder.select(builder.icmp_signed("<", one, other), one, other)


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """Emit a vector that holds a number in each lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


@intrinsic
def prefetch(_: Any, values: Any) -> Any:
    """Prefetch an address from inside a kernel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, builder.ptrtoint(args[0], LONG))

    return numba.void(values), emit


@inlined
def four_dots(rows: Any, x: Any, size: int) -> Any:
    """Return the dot products of four rows with ``x``."""
    p, q, r, s = rows
    a = b = c = d = numba.float32(0)
    for i in range(size):
        a, b, c, d = a + p[i] * x[i], b + q[i] * x[i], c + r[i] * x[i], d + s[i] * x[i]
    return a, b, c, d


@inlined
def exp(x: Any) -> Any:
    """A vectorizable ``exp`` for ``x <= 0``. The C library's is not vectorized."""
    power = x * _LOG2_E
    power = _LEAST_POWER if power < _LEAST_POWER else power
    whole = np.rint(power)
    result = np.float32(0)
    for factor in _SERIES:
        result = result * (power - whole) + factor
    return result * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
