"""Makes a torch function launchable as a Triton kernel is, by ``kernel[grid](...)``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from vllm_fl._errors import SetupError

_Function = TypeVar("_Function", bound=Callable[..., None])


def kernel_arguments(ignored: str = "", optional: str = "") -> Callable[[_Function], _Function]:
    """A decorator that names the kernel's arguments which a fallback ignores, such as strides.

    ``optional`` names the function's own parameters that some releases' kernels lack.
    """

    def note(function: _Function) -> _Function:
        vars(function).update(ignored=ignored.split(), optional=optional.split())
        return function

    return note


class TritonFallback:
    """A torch function in a Triton kernel's place. It gets the launch arguments that it names.

    It spells them in lower case and without ``_ptr``, and may also ask for ``grid``. It does not
    fit a kernel with an argument that it neither takes nor ignores by name.
    """

    def __init__(self, kernel: Any, function: Callable[..., None]) -> None:
        # Without Triton, vLLM's stand-in for @triton.jit leaves a plain function.
        names = getattr(kernel, "arg_names", None) or inspect.signature(kernel).parameters
        self.kernel, self.arg_names = kernel, list(names)
        self._function = function
        wanted = inspect.signature(function).parameters
        self._parameter_for = {name: _plain(name) for name in names if _plain(name) in wanted}
        self._wants_grid = "grid" in wanted
        # Parameters with defaults count too, or a default would silently hide a renamed argument.
        offered = {"grid", *self._parameter_for.values(), *getattr(function, "optional", ())}
        if missing := [name for name in wanted if name not in offered]:
            raise SetupError(
                f"the fallback needs {', '.join(missing)}, which the kernel does not take"
            )
        known = {*wanted, *getattr(function, "ignored", ())}
        if unknown := [name for name in names if _plain(name) not in known]:
            raise SetupError(
                f"the kernel takes {', '.join(unknown)}, which the fallback does not know"
            )

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self.launch, grid)

    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        kwargs.update(zip(self.arg_names, args, strict=False))
        bound = {ours: kwargs[name] for name, ours in self._parameter_for.items() if name in kwargs}
        if self._wants_grid:
            bound["grid"] = grid
        self._function(**bound)


def _plain(name: str) -> str:
    return name.lower().removesuffix("_ptr")
