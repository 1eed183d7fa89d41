"""Where ``runtime.cpp`` enters Python."""

import ctypes
import os
import re
import traceback

import torch

from cann import aclop, attention, faults, graphs, hccl, ledger, recurrent, vendor  # noqa: F401
from cann.calls import CALLS, call, decode
from cann.operands import Refusal, require

_INVALID = 161002
_WORK = re.compile(r"\w+(GetWorkspaceSize|Operation)|aclopCompile\w+|Hccl(All|Broad|Re|Send)\w*")
_GRAPH_CALL = re.compile(r"aclmdlRI\w+|aclrtValue\w+|\w+GetMaxWorkspaceSize")
_last_error = ctypes.create_string_buffer(4096)


def enter(name, inside, words, floats):
    ledger.thread.inside = [operator for operator in inside.split() if "::" in operator]
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if name not in CALLS:
                ledger.note_unknown(name.removesuffix("GetWorkspaceSize"))
            require(name in CALLS, "the stand-in has no such function")
            require(not faults.is_on(name), "it was told to fail")
            signature, function = CALLS[name]
            arguments, is_work = list(decode(signature, words, floats)), _WORK.fullmatch(name)
            if is_work or _GRAPH_CALL.fullmatch(name):
                ledger.launches[name] += 1
            if not is_work:
                return function(*arguments) or 0
            graphs.submit(ledger.in_context(function, arguments))
            return 0
    except Exception as error:
        cause = str(error) if isinstance(error, Refusal) else traceback.format_exc()
        _last_error.value = f"{name.removesuffix('GetWorkspaceSize')}: {cause}".encode()[-4095:]
        if name.endswith("Operation"):
            # On a chip it fails on another thread, after its call has returned, and for good.
            os.write(2, _last_error.value + f"\n{name} setup failed!\n".encode())
            os._exit(1)
        return _INVALID


@call("")
def aclGetRecentErrMsg():
    return ctypes.addressof(_last_error)


call("")(ledger.wait)
