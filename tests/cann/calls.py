"""How a C call's arguments become Python's, and the descriptors that CANN's caller makes.

A signature has a letter for each parameter: ``i`` int64 or address, ``e`` int32, ``b`` bool,
``d`` double, ``f`` float, ``s`` string, ``t`` a descriptor, ``0`` one that must be null or empty,
and ``-`` a word that is ignored. A kernel's also has ``o`` for a result, and ``m`` for an operand
that it overwrites. ``p`` and ``a`` are an ATB operation's parameters and operands.
"""

import ctypes
import itertools
import struct

from cann import ledger
from cann.operands import DTYPES, FRACTAL_NZ, Operand, array, atb_operands, memory, require

CALLS = {}
"""By C name: a signature and a function."""

_described = {}
_numbers = itertools.count(1 << 40)


def call(signature, *names):
    def register(function):
        CALLS.update(dict.fromkeys(names or [function.__name__], (signature, function)))
        return function

    return register


def kernel(signature, *names, trait=lambda *values: ""):
    """The function gets the operands' values, and returns those of ``m`` and ``o`` in order.

    ``trait`` gets them too, and adds to the form what else decides where the kernel runs.
    """

    def register(function):
        for name in names:
            call(signature, f"aclnn{name}GetWorkspaceSize")(
                _launcher(name, signature, function, trait)
            )
        return function

    return register


def _launcher(name, signature, function, trait):
    letters = signature.replace("-", "").replace("0", "")

    def launch(*arguments):
        pairs = list(zip(letters, arguments, strict=True))
        operands = [x for _, value in pairs for x in _listed(value) if isinstance(x, Operand)]
        values = [_value(value) for letter, value in pairs if letter != "o"]
        ledger.admit(f"aclnn{name}", operands, trait(*values))
        results = function(*values)
        outputs = [x for letter, value in pairs if letter in "mo" for x in _listed(value)]
        for output, result in zip(outputs, _listed(results), strict=True):
            if output is not None and result is not None:
                output.write(result)

    return launch


def _listed(value):
    return value if isinstance(value, list | tuple) and not isinstance(value, Operand) else [value]


def _value(argument):
    if isinstance(argument, list):
        return [_value(item) for item in argument]
    return argument.value if isinstance(argument, Operand) else argument


def decode(signature, words, floats):
    words, places = iter(struct.unpack("64q", words)), itertools.count(0, 8)
    for index, letter in enumerate(signature):
        if letter in "df":
            yield struct.unpack_from(letter, floats, next(places))[0]
        elif letter == "0":
            option = take(next(words))
            is_empty = 0 in option.shape if isinstance(option, Operand) else not option
            require(is_empty, f"the stand-in does not take argument {index}")
        elif letter == "-":
            next(words)
        else:
            yield _DECODERS.get(letter, take)(next(words))


_DECODERS = {
    "i": int,
    "e": lambda word: ctypes.c_int32(word).value,
    "b": lambda word: bool(word & 0xFF),
    "s": lambda word: ctypes.string_at(word).decode(),
    "p": lambda word: ctypes.string_at(word, 64),
    "a": atb_operands,
}


def describe(thing):
    _described[number := next(_numbers)] = thing
    return number


def described(number):
    return _described[number]


def take(number):
    """A descriptor serves one call."""
    return _described.pop(number) if number else None


def _integers(address, count):
    return array(ctypes.c_int64, address, count)


@call("iieiieiii")
def aclCreateTensor(shape, rank, dtype, strides, offset, format, stored, stored_rank, address):
    shape, strides = (tuple(_integers(x, rank)) for x in (shape, strides))
    stored, fractal = tuple(_integers(stored, stored_rank)), format == FRACTAL_NZ
    return describe(Operand(address, DTYPES[dtype], shape, stored, fractal, strides, offset))


@call("ie")
def aclCreateScalar(address, dtype):
    return describe(memory(address, DTYPES[dtype], 1).item())


@call("ii")
def aclCreateIntArray(address, count):
    return describe(_integers(address, count))


@call("ii")
def aclCreateTensorList(address, count):
    return describe([take(number) for number in _integers(address, count)])
