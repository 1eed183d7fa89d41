"""HCCL, carried by gloo. torch_npu's own process group sits on top."""

import ctypes
import os
import tempfile

import torch
import torch.distributed as dist

from cann import ledger
from cann.calls import call, describe, described
from cann.operands import Operand

_DTYPES = {0: torch.int8, 2: torch.int32, 3: torch.float16, 4: torch.float32, 5: torch.int64}
_DTYPES |= {7: torch.uint8, 11: torch.bfloat16}
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN)


@call("i")
def HcclGetRootInfo(address):
    file, path = tempfile.mkstemp(prefix="hccl-", dir=os.environ["VLLM_CACHE_ROOT"])
    os.close(file)
    ctypes.memmove(address, path.encode() + b"\0", len(path.encode()) + 1)


@call("esei", "HcclCommInitRootInfo")
@call("ese-i", "HcclCommInitRootInfoConfig")
def join(size, path, rank, address):
    group = dist.ProcessGroupGloo(dist.FileStore(path, size), rank, size)
    ctypes.c_int64.from_address(address).value = describe(group)


def _buffer(kernel, address, count, dtype):
    operand = Operand(address, _DTYPES[dtype], (count,), (count,))
    ledger.admit(kernel, [operand])
    return operand.value


@call("iiieei")
def HcclAllReduce(source, target, count, dtype, reduction, group):
    source, target = (_buffer("HcclAllReduce", x, count, dtype) for x in (source, target))
    described(group).allreduce(target.copy_(source), _REDUCTIONS[reduction]).wait()


@call("iieei")
def HcclBroadcast(address, count, dtype, root, group):
    described(group).broadcast(_buffer("HcclBroadcast", address, count, dtype), root).wait()


@call("iiiei")
def HcclAllGather(source, target, count, dtype, group):
    group = described(group)
    parts = _buffer("HcclAllGather", target, count * group.size(), dtype).view(-1, count)
    group.allgather(list(parts), _buffer("HcclAllGather", source, count, dtype).clone()).wait()


@call("iiieei")
def HcclReduceScatter(source, target, count, dtype, reduction, group):
    group = described(group)
    total = _buffer("HcclReduceScatter", source, count * group.size(), dtype).clone()
    group.allreduce(total, _REDUCTIONS[reduction]).wait()
    _buffer("HcclReduceScatter", target, count, dtype).copy_(total.view(-1, count)[group.rank()])


@call("iieei")
def HcclSend(address, count, dtype, peer, group):
    described(group).send([_buffer("HcclSend", address, count, dtype)], peer, 0).wait()


@call("iieei")
def HcclRecv(address, count, dtype, peer, group):
    described(group).recv([_buffer("HcclRecv", address, count, dtype)], peer, 0).wait()


@call("")
def HcclCommInitClusterInfoConfig():
    ledger.note_unknown("a communicator from RANK_TABLE_FILE")
    return 1
