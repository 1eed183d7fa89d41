"""``Patch(during=...)``: a hook that runs only while another function is running.

It looks for that function among the callers. So the function itself stays untouched, a call that
was under way counts, and another thread, another task or a suspended generator does not.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

from patchkit._declare import Host, Patch, Target
from patchkit._runtime.applying.locate import Location, locate, place_now
from patchkit._runtime.attributes.functions import function_at, layers_behind


def only_during(patch: Patch, host: Host, hook: Any) -> Callable[..., Any]:
    """The hook behind its condition. Raises ``NotYet`` or ``Refusal``, as for a target."""
    assert patch.during
    is_running = _Caller(locate(replace(patch, target=patch.during, during=None), host)).is_running

    def gated(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if is_running() else original(*args, **kwargs)

    vars(gated)["__wrapped__"] = hook
    # The globals through which the hook reaches the original are looked for by this name.
    gated.__module__ = getattr(getattr(hook, "func", hook), "__module__", __name__)
    return gated


class _Caller:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._target: Target = location.target
        self._known: tuple[object, object] = (
            location.found,
            function_at(location.target, location.place, location.found),
        )

    def is_running(self) -> bool:
        # A reload or another patch may have put a different function there.
        value, (known, function) = place_now(self._location).find(), self._known
        if value is not known:
            function = layers_behind(value, self._target.name)[-1]
            self._known = value, function
        if type(function) is not FunctionType:
            return False
        # Not by the code's identity: an edit or a compiler gives the same function other code.
        name, line = function.__code__.co_name, function.__code__.co_firstlineno
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            is_namesake = code.co_name == name and code.co_firstlineno == line
            if is_namesake and frame.f_globals is function.__globals__:
                return True
            frame = frame.f_back
        return False
