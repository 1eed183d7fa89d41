"""``Patch(during=...)``: a hook that runs only while another function is running.

It looks for that function among the callers. So a call that was under way counts, and another
thread, another task or a suspended generator does not.
"""

from __future__ import annotations

import gc
import inspect
import sys
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any

from patchkit._declare import Host, Patch, Target
from patchkit._runtime.applying.locate import Location, locate, place_now
from patchkit._runtime.attributes.functions import function_at, layers_behind
from patchkit._runtime.attributes.wrappers import ConditionalHook
from patchkit._runtime.imports.inspection import running_frames


def only_during(patch: Patch, host: Host, hook: Any) -> ConditionalHook:
    """The hook behind its condition. Raises ``NotYet`` or ``Refusal``, as for a target."""
    assert patch.during
    caller = _Caller(locate(replace(patch, target=patch.during, during=None), host))
    return ConditionalHook(hook, caller.is_running)


class _Caller:
    _under_way: CodeType | None
    """The function's code from before it was marked, while a call from then may be running."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._target: Target = location.target
        self._learn(location.found, function_at(location.target, location.place, location.found))
        if not any(frame.f_code is self._under_way for frame in running_frames()):
            self._under_way = None

    def _learn(self, value: object, function: object) -> None:
        constant = unmarked = None
        if type(function) is FunctionType and _shares_its_frames(function):
            from patchkit._runtime.undo.bodies import mark

            unmarked, constant = function.__code__, mark(function)
        self._known, self._under_way = (value, function, constant), unmarked

    def is_running(self) -> bool:
        # A reload or another patch may have put a different function at the target.
        value = place_now(self._location).find()
        if value is not self._known[0]:
            self._learn(value, layers_behind(value, self._target.name)[-1])
        _, function, constant = self._known
        if type(function) is not FunctionType:
            return False
        # Match by name and line: an edit or a compiler may give the function other code.
        name, line = function.__code__.co_name, function.__code__.co_firstlineno
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            is_namesake = code.co_name == name and code.co_firstlineno == line
            if is_namesake and frame.f_globals is function.__globals__:
                if constant is None or constant in code.co_consts:
                    return True
                if code is self._under_way and _has_closure_of(frame, function):
                    return True
            frame = frame.f_back
        self._under_way = None  # every later call of it runs the marked code
        return False


def _has_closure_of(frame: FrameType, function: FunctionType) -> bool:
    closure = inspect.getclosurevars(function).nonlocals
    return all(frame.f_locals.get(name) is value for name, value in closure.items())


def _shares_its_frames(function: FunctionType) -> bool:
    """Whether another function's frames may have the same name, line and globals."""
    code = function.__code__
    if code.co_flags & inspect.CO_NESTED or "<" in code.co_name + code.co_filename[:1]:
        return True
    return sum(type(holder) is FunctionType for holder in gc.get_referrers(code)) > 1
