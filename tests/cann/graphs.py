"""Capture and replay. A graph keeps device operands by address, and host values by copy.

Streams are not told apart: while a capture is on, all work joins it. A replay pauses at an event
that is not yet recorded. A chip would then hold back everything else, so here that is an error.
"""

import ctypes
from collections import deque
from types import SimpleNamespace

from cann.calls import call, describe, described
from cann.operands import require

_state = SimpleNamespace(graph=0, recording=None, paused=deque())
HANGS = "the device hangs: a graph waits for an event that nobody has recorded"


def variable(name):
    return ctypes.c_int64.in_dll(ctypes.CDLL("libascendcl.so"), name)


def submit(task):
    """Run a piece of work, or record it."""
    if _state.recording is not None:
        return _state.recording.append(task)
    require(not _state.paused, HANGS)
    return task()


def is_replaying():
    """Whether a graph has tasks left to run."""
    return bool(_state.paused)


def _record_into(tasks):
    _state.recording = tasks
    variable("deferring").value = tasks is not None or bool(_state.paused)


@call("")
def synchronize():
    require(not _state.graph, "the host cannot wait for the device during a capture")
    require(not _state.paused, HANGS)


@call("iii")
def copy(target, source, size):
    submit(lambda: ctypes.memmove(target, source, size))


@call("iei")
def fill(target, value, size):
    submit(lambda: ctypes.memset(target, value, size))


@call("")
def aclmdlRICaptureBegin():
    _state.graph = variable("capturing").value = describe([])
    _record_into(described(_state.graph))


@call("-i")
def aclmdlRICaptureEnd(graph):
    ctypes.c_int64.from_address(graph).value = _state.graph
    _state.graph = variable("capturing").value = 0
    _record_into(None)


@call("")
def aclmdlRICaptureTaskGrpBegin():
    require(_state.graph, "a task group belongs to a capture")
    described(_state.graph).append(group := [])
    _record_into(group)


@call("-i")
def aclmdlRICaptureTaskGrpEnd(handle):
    ctypes.c_int64.from_address(handle).value = describe(_state.recording)
    _record_into(described(_state.graph))


@call("-i")
def aclmdlRICaptureTaskUpdateBegin(handle):
    _state.size = len(described(handle))
    described(handle).clear()
    _record_into(described(handle))


@call("")
def aclmdlRICaptureTaskUpdateEnd():
    size = len(_state.recording)
    _record_into(None)
    require(size == _state.size, "an update must have as many tasks as its group")


@call("i")
def aclmdlRIExecuteAsync(graph):
    require(not _state.paused, HANGS)
    _state.paused.extend(described(graph))
    _resume()


@call("i")
def aclmdlRIDestroy(graph):
    described(graph).clear()


@call("i")
def aclrtValueWait(address):
    submit(ctypes.c_int64.from_address(address))


@call("ii")
def aclrtValueWrite(address, value):
    def write():
        ctypes.c_int64.from_address(address).value = value

    if _state.recording is not None:
        return submit(write)
    write()
    return _resume()


def _resume():
    tasks = _state.paused
    try:
        while tasks and not (isinstance(tasks[0], ctypes.c_int64) and not tasks[0].value):
            if isinstance(task := tasks.popleft(), list):
                tasks.extendleft(reversed(task))
            elif callable(task):
                task()
    except Exception:
        tasks.clear()
        raise
    finally:
        _record_into(None)
