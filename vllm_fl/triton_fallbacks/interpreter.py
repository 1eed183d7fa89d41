"""Runs the model runner's own Triton kernels under Triton's interpreter, which is slow but right.

This serves a kernel whose fallback is not in effect. ``TRITON_INTERPRET`` would not do: it is read
at import, and vLLM swaps Triton for a placeholder where there is no GPU. So each kernel's source is
run again with the real ``triton.language``. Importing this loads neither vLLM nor Triton.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from patchkit import RequiredPatchError
from vllm_fl import _machine, _patching
from vllm_fl._errors import UnsupportedFeatureError
from vllm_fl._log import warning_once

_RUNNER_PACKAGES = ("vllm.v1.worker.", "vllm.v1.sample.", "vllm.v1.spec_decode.")
_JIT = re.compile(r"^\s*@triton\.jit\b", re.MULTILINE)

launched: set[str] = set()
"""The names of the kernels that have run here for want of a fallback."""

_is_launching = ContextVar("is_launching", default=False)


class RunnerKernel:
    """An interpreted kernel: what ``@triton.jit`` returns in the model runner's packages.

    A model's own kernels are left out, since they are too slow to interpret.
    """

    def __init__(self, function: FunctionType) -> None:
        update_wrapper(self, function)
        self.fn, self.arg_names = function, list(inspect.signature(function).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if reason := why_unavailable() or _why_not(self.fn):
            raise self._refusal(reason)
        launched.add(self.fn.__name__)
        warning_once(f"vLLM's {self.fn.__name__} runs under Triton's interpreter, which is slower")
        try:
            interpret(self, grid, *args, **kwargs)
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise self._refusal(f"Triton's interpreter raised {cause}") from error

    def _refusal(self, reason: str) -> UnsupportedFeatureError:
        return UnsupportedFeatureError(
            f"vllm-fl cannot run vLLM's Triton kernel {self.fn.__module__}:{self.fn.__name__}: "
            f"it has no torch version in effect, and {reason}."
        )


@cache
def why_unavailable() -> str | None:
    """Return why no kernel can be interpreted in this process, or ``None``."""
    from vllm.platforms import current_platform

    if _machine.package_folder("triton") is None:
        return "Triton, whose interpreter could run it, is not installed"
    if current_platform.fl_device.runs_triton():  # the interpreter alters triton.language for good
        return "Triton's interpreter would break the kernels that Triton compiles for this device"
    try:
        _patching.require("Triton's interpreter")
    except RequiredPatchError as error:
        return str(error)
    return None


def interpret(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run ``kernel[grid](*args, **kwargs)``.

    Triton copies a device's tensors to the CPU and back.
    """
    import numpy

    token = _is_launching.set(True)
    try:
        with numpy.errstate(all="ignore"):  # kernels count on log(0) and the like
            _rebuilt(_source_function(kernel))[grid](*args, **kwargs)
    finally:
        _is_launching.reset(token)


def decorate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hook for ``triton.jit``, ``autotune`` and ``heuristics``.

    It makes each kernel of the model runner a ``RunnerKernel``, and leaves the others alone.
    """

    def apply(decorator: Callable[[Any], Any], function: Any) -> Any:
        if isinstance(function, RunnerKernel):  # its source holds its other decorators
            return function
        is_ours = inspect.isfunction(function) and function.__module__.startswith(_RUNNER_PACKAGES)
        return RunnerKernel(function) if is_ours else decorator(function)

    if args and callable(args[0]):
        return apply(lambda function: original(function, *args[1:], **kwargs), args[0])
    return partial(apply, original(*args, **kwargs))


def call_library_function(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hook for ``JITFunction.__call__``: lets interpreted kernels call ``tl.sum`` and the like."""
    if not _is_launching.get():
        return original(self, *args, **kwargs)
    return _interpreted(self.fn)(*args, **kwargs)


def bind_library_function(self: Any, instance: object, owner: type | None = None) -> Any:
    """Added as ``JITFunction.__get__``, so that an interpreted kernel can call ``x.sum()``.

    Otherwise only Triton's compiler binds such methods.
    """
    return MethodType(self, instance) if instance is not None and _is_launching.get() else self


@cache
def _interpreted(function: FunctionType) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _source_function(kernel: Any) -> Any:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


@cache
def _definition(function: FunctionType) -> tuple[ast.Module, dict[str, Any]]:
    """The kernel's source, and the globals that it names."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return tree, {name: scope[name] for name in names & scope.keys()}


def _helpers(function: FunctionType) -> dict[str, FunctionType]:
    found = {name: _source_function(value) for name, value in _definition(function)[1].items()}
    return {
        name: helper
        for name, helper in found.items()
        if inspect.isfunction(helper)
        and helper is not function
        and _JIT.search(inspect.getsource(helper))
    }


@cache
def _why_not(function: FunctionType) -> str | None:
    if "pointer_type" in ast.unparse(_definition(function)[0]):
        return "it reads a table of pointers, which Triton's interpreter cannot follow"
    return next(filter(None, map(_why_not, _helpers(function).values())), None)


@cache
def _rebuilt(function: FunctionType) -> Any:
    import triton
    import triton.language as tl

    def autotune(configs: list[Any], *args: Any, **kwargs: Any) -> Any:
        first = configs[0].kwargs
        return triton.heuristics({name: lambda _, name=name: first[name] for name in first})

    tree, named = _definition(function)
    decorators = dict(jit=lambda f=None, **_: _interpreted(f) if f else _interpreted)
    # The interpreter has no libdevice, and Triton's own stubs return None.
    libdevice = SimpleNamespace(isnan=lambda x: x != x)
    scope = {
        **named,
        **{name: _rebuilt(helper) for name, helper in _helpers(function).items()},
        **dict(__name__=function.__module__, tl=tl, libdevice=libdevice, tldevice=libdevice),
        "staticmethod": lambda kernel: kernel,  # the source of a class's kernel is run outside it
        "triton": SimpleNamespace(**vars(triton) | decorators | dict(autotune=autotune)),
    }
    exec(compile(tree, function.__code__.co_filename, "exec", dont_inherit=True), scope)
    return scope[function.__name__]
