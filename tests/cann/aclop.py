"""CANN's older interface, which torch_npu still takes for tensors in FRACTAL_NZ."""

import ctypes

import torch

from cann import aclnn, ledger
from cann.calls import call, describe, described, take
from cann.operands import DTYPES, FRACTAL_NZ, Operand, array, require


def _shape(rank, address):
    return tuple(array(ctypes.c_int64, address, rank))


@call("eeie")
def aclCreateTensorDesc(dtype, rank, address, format):
    shape = _shape(rank, address)
    return describe(dict(dtype=DTYPES.get(dtype), shape=shape, stored=shape))


@call("ie")
def aclSetTensorFormat(number, format):
    described(number)["fractal"] = format == FRACTAL_NZ


@call("iei")
def aclSetTensorShape(number, rank, address):
    described(number)["stored"] = _shape(rank, address)


@call("i")
def aclCreateDataBuffer(address):
    return describe(address)


@call("")
def aclopCreateAttr():
    return describe({})


def _set_attribute(number, name, value):
    described(number)[name] = value


call("isb", "aclopSetAttrBool")(_set_attribute)
call("isi", "aclopSetAttrInt")(_set_attribute)


def _operands(count, descriptions, buffers):
    pairs = zip(*(array(ctypes.c_int64, x, count) for x in (descriptions, buffers)), strict=True)
    return [Operand(take(buffer), **take(description)) for description, buffer in pairs]


@call("seiieiit", "aclopCompileAndExecute", "aclopCompileAndExecuteV2")
def execute(name, *arguments):
    inputs, (output,) = _operands(*arguments[:3]), _operands(*arguments[3:6])
    inputs = [x for x in inputs if x.dtype is not None]
    ledger.admit(name, [*inputs, output])
    require(name in _KERNELS, f"the stand-in has no {name}")
    output.write(_KERNELS[name](*(x.value for x in inputs), **arguments[6] or {}))


def _product(x, y, bias=0, *, transpose_x1, transpose_x2, **_):
    return aclnn.product(x.mT if transpose_x1 else x, y.mT if transpose_x2 else y) + bias


def _view_copy(target, shape, strides, offset, source, *source_view):
    sizes, steps, start = (x.tolist() for x in source_view)
    values = source.flatten().as_strided(sizes, steps, *start)
    result = target.clone()
    result.as_strided(shape.tolist(), strides.tolist(), *offset.tolist()).copy_(values)
    return result


_KERNELS = {
    "Identity": lambda x: x,
    "ZerosLike": torch.zeros_like,
    "MatMul": _product,
    "ViewCopy": _view_copy,
}
