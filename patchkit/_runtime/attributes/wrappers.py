"""The plain functions that ``Wrap`` installs.

Tracing compilers look through proxy objects to the function inside and so drop the patch, and
proxies cannot be pickled. Hence plain functions, which do nothing but call the hook.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator
from types import FunctionType
from typing import Any, cast

Function = Callable[..., Any]

_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")


def make_wrapper(hook: Function, original: Function) -> FunctionType:
    """A function of the original's kind, name and signature that calls the hook."""
    # A partial puts `original` in front of the arguments faster than a starred call does.
    wrapper = cast(FunctionType, _template(original)(functools.partial(hook, original)))
    # The private attributes stay behind: one of them may tell a compiler to run the original.
    functools.update_wrapper(wrapper, original, updated=())
    for name, value in getattr(original, "__dict__", {}).items():
        if not name.startswith("_") or name == "__isabstractmethod__":
            setattr(wrapper, name, value)
    for name in _CACHE_METHODS:
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    # Compilers cache by code object, and would take all wrappers that share one for the same.
    wrapper.__code__ = wrapper.__code__.replace(co_name=wrapper.__name__)
    return wrapper


def disarm(wrapper: FunctionType) -> None:
    """Make a wrapper call straight through, for those who still hold it after a revert."""
    (call,) = wrapper.__closure__ or ()
    call.cell_contents = vars(wrapper)["__wrapped__"]


def _template(original: Function) -> Callable[[Function], Function]:
    if inspect.iscoroutinefunction(original):
        return _coroutine
    if inspect.isasyncgenfunction(original):
        return _async_generator
    return _generator if inspect.isgeneratorfunction(original) else _plain


def _plain(call: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return wrapper


def _generator(call: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from call(*args, **kwargs))

    return wrapper


def _coroutine(call: Function) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return wrapper


def _async_generator(call: Function) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        # There is no `yield from` for these, so sending, throwing and closing are passed by hand.
        inner = call(*args, **kwargs)
        step = anext(inner)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                sent = yield item
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:
                step = inner.athrow(error)
            else:
                step = anext(inner) if sent is None else inner.asend(sent)

    return wrapper
