"""The kernels behind torch's own operators."""

import ctypes
import operator

import torch
import torch.nn.functional as F

from cann import ledger
from cann.calls import call, kernel
from cann.operands import DTYPES, require


def _with_in_place(signature, names, function):
    kernel(f"t{signature}o", *names)(function)
    kernel(f"m{signature}", *(f"Inplace{name}" for name in names))(function)


_UNARY = "Abs Cos Erf Exp Floor Sin Log Neg Reciprocal Rsqrt Sigmoid Tanh"
for _name in _UNARY.split():
    _with_in_place("", [_name], getattr(torch, _name.lower()))
for _name in ["Eq", "Ne", "Lt", "Le", "Gt", "Ge"]:
    _with_in_place("t", [f"{_name}Tensor", f"{_name}Scalar"], getattr(torch, _name.lower()))
for _name in ["And", "Or", "Xor"]:
    _names = [f"Bitwise{_name}Tensor", f"Bitwise{_name}Scalar"]
    _with_in_place("t", _names, getattr(torch, f"bitwise_{_name.lower()}"))

for _signature, _names, _function in [
    ("", "BitwiseNot", torch.bitwise_not),
    ("", "LogicalNot", torch.logical_not),
    ("", "Silu", F.silu),
    ("", "IsNegInf", torch.isneginf),
    ("", "IsFinite", torch.isfinite),
    ("", "Gelu", lambda x: F.gelu(x, approximate="tanh")),
    ("i", "GeluV2", lambda x, tanh: F.gelu(x, approximate="tanh" if tanh else "none")),
    ("tt", "Add Adds", lambda x, y, alpha: torch.add(x, y, alpha=alpha)),
    ("ttt", "Addcmul", lambda x, y, z, value: torch.addcmul(x, y, z, value=value)),
    ("tt", "Softplus", F.softplus),
    ("tt", "AddV3", lambda x, y, alpha: x + y * alpha),
    ("tt", "Sub Subs", lambda x, y, alpha: torch.sub(x, y, alpha=alpha)),
    ("tt", "Rsub Rsubs", lambda x, y, alpha: torch.rsub(x, y, alpha=alpha)),
    ("t", "Mul Muls", torch.mul),
    ("t", "Div Divs", torch.div),
    ("t", "FloorDivide FloorDivides", torch.floor_divide),
    ("te", "DivMod DivMods", lambda x, y, m: x.div(y, rounding_mode=(None, "trunc", "floor")[m])),
    ("t", "RemainderTensorScalar RemainderTensorTensor", torch.remainder),
    ("t", "PowTensorScalar PowScalarTensor PowTensorTensor", torch.pow),
    ("t", "Minimum", torch.minimum),
    ("t", "Maximum", torch.maximum),
    ("t", "LogicalAnd", torch.logical_and),
    ("t", "RightShift", operator.rshift),
    ("t", "LeftShift LeftShifts", operator.lshift),
    ("tt", "Clamp", torch.clamp),
    ("t", "ClampMin", torch.clamp_min),
    ("t", "ClampMax", torch.clamp_max),
    ("tt", "SWhere", torch.where),
    ("tt", "MaskedFillScalar MaskedFillTensor", torch.masked_fill),
    ("e", "Cast", lambda x, dtype: x.to(DTYPES[dtype])),
    ("i", "Cat", torch.cat),
    ("i", "Stack", torch.stack),
    ("i", "Triu", torch.triu),
    ("tt", "ConstantPadNd", lambda x, padding, value: F.pad(x, padding, value=value)),
    ("t", "Repeat", torch.Tensor.repeat),
    ("ii-", "RepeatInterleaveIntWithDim", torch.repeat_interleave),
    ("t-", "RepeatInterleave", torch.repeat_interleave),
    ("it", "IndexSelect", torch.index_select),
    ("itt", "IndexCopy", torch.index_copy),
    ("itt", "IndexFill", torch.index_fill),
    ("itt", "IndexFillTensor", lambda x, d, at, value: x.index_fill(d, torch.tensor(at), value)),
    ("ittt", "IndexAdd", lambda x, d, at, y, alpha: x.index_add(d, at, y, alpha=alpha)),
    ("it", "Gather", lambda x, dim, index: x.gather(dim, index.long())),
    ("itt0", "Scatter ScatterValue", lambda x, dim, index, y: x.scatter(dim, index.long(), y)),
    ("itt", "ScatterAdd", lambda x, dim, index, y: x.scatter_add(dim, index.long(), y)),
    ("t", "Embedding", lambda weight, ids: F.embedding(ids, weight)),
    ("i", "Softmax", torch.softmax),
    ("i", "LogSoftmax", torch.log_softmax),
    ("ie", "Cumsum", lambda x, dim, dtype: x.cumsum(dim, dtype=DTYPES[dtype])),
    ("tbe", "ReduceSum", lambda x, dims, keep, dtype: x.sum(dims, keep, dtype=DTYPES[dtype])),
    ("tbe", "Mean", lambda x, dims, keep, dtype: x.mean(dims, keep, dtype=DTYPES[dtype])),
    ("tb-", "MeanV2", torch.mean),
    ("tb", "Amax", torch.amax),
    ("tb", "Any", torch.any),
    ("tb", "All", torch.all),
    ("", "Max", torch.max),
    ("ib", "ArgMax", torch.argmax),
    ("tbb0", "SearchSorted", lambda x, y, _, right: torch.searchsorted(x, y, right=right)),
]:
    _with_in_place(_signature, _names.split(), _function)

kernel("tiboo", "MaxDim")(torch.max)
kernel("tiibboo", "Topk")(torch.topk)
kernel("tbiboo", "Sort")(lambda x, _, dim, down: x.sort(dim=dim, descending=down, stable=True))
kernel("ttto", "Arange")(lambda *span: torch.arange(*span, dtype=_wide(span)))
kernel("ttio", "Linspace")(lambda *span: torch.linspace(*span, dtype=torch.float64))
kernel("mt", "InplaceCopy")(lambda target, source: source.expand_as(target))
kernel("mt", "InplaceFillScalar", "InplaceFillTensor")(torch.fill)
kernel("m", "InplaceZero")(torch.zeros_like)
kernel("m", "InplaceOne")(torch.ones_like)


@kernel("ttttdooo", "LayerNorm")
def layer_norm(x, shape, weight, bias, epsilon):
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return torch.native_layer_norm(x.float(), shape, weight, bias, epsilon)


@kernel("tttbeo", "LinalgVectorNorm")
def vector_norm(x, order, dims, keep, dtype):
    return torch.linalg.vector_norm(x.float(), order, dims, keep)


@kernel("ttttbbi-o", "AvgPool2d")
def average(x, *window_and_divisor):
    *window, divisor = window_and_divisor
    return F.avg_pool2d(x.float(), *window, divisor or None)


def _wide(numbers):
    return torch.float64 if any(isinstance(n, float) for n in numbers) else torch.int64


def _indices(tensors):
    """An empty list of values stands for a dimension that is taken whole."""
    return tuple(slice(None) if x is None or x.shape == (0,) else x for x in tensors)


def _unequal(x, indices, *_):
    shapes = {at.shape for at in _indices(indices) if not isinstance(at, slice)}
    return " unequal" * (len(shapes) > 1)


@kernel("tto", "Index", trait=_unequal)
def index(x, indices):
    return x[_indices(indices)]


@kernel("mttb-", "IndexPutImpl", trait=_unequal)
def index_put(x, indices, values, accumulate):
    indices = [None if isinstance(at, slice) else at for at in _indices(indices)]
    return torch.ops.aten.index_put(x, indices, values, accumulate)


@call("tt", "aclnnNonzeroGetWorkspaceSize")
def nonzero(x, out):
    """The one kernel that decides its result's shape. torch_npu asks for it next."""
    ledger.admit("aclnnNonzero", [x, out])
    places = x.value.nonzero()
    out.raw[: places.numel()] = places.flatten()
    ledger.thread.shape = places.shape


@call("-ii")
def aclGetViewShape(sizes, rank):
    shape, allocate = ledger.thread.shape, ctypes.CDLL(None).malloc
    allocate.restype = ctypes.c_void_p
    address = ctypes.c_int64.from_address(sizes).value = allocate(8 * len(shape))
    (ctypes.c_int64 * len(shape)).from_address(address)[:] = shape
    ctypes.c_int64.from_address(rank).value = len(shape)


@kernel("tto", "Matmul", "Mm", "BatchMatMul")
def product(x, y):
    return x.float() @ y.float()


@kernel("ttttto", "Addmm")
@kernel("mtttt", "InplaceAddmm")
def product_and_sum(bias, x, y, beta, alpha):
    return beta * bias.float() + alpha * product(x, y)


@kernel("tto", "MatmulWeightNz")
def fractal_product(x, y):
    require(1 not in y.shape, "a FRACTAL_NZ weight cannot have one row or one column")
    return product(x, y)


@kernel("ttttto", "AddmmWeightNz")
def fractal_product_and_sum(bias, x, y, beta, alpha):
    return beta * bias.float() + alpha * fractal_product(x, y)


def _generator(seed, offset):
    return torch.Generator().manual_seed(hash((seed, offset)))


@kernel("mddii", "InplaceUniform")
def uniform(x, low, high, *state):
    return torch.empty_like(x).uniform_(low, high, generator=_generator(*state))


@kernel("mffii", "InplaceNormal")
def normal(x, mean, deviation, *state):
    return torch.empty_like(x).normal_(mean, deviation, generator=_generator(*state))


@kernel("m-dii", "SimThreadExponential")
def exponential(x, rate, *state):
    return torch.empty_like(x).exponential_(rate, generator=_generator(*state))
