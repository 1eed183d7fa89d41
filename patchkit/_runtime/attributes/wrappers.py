"""The plain functions that ``Wrap`` installs.

Tracing compilers look through proxy objects to the function inside and so drop the patch, and
proxies cannot be pickled. Hence plain functions, which do nothing but call the hook.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from types import FunctionType
from typing import Any, cast

Function = Callable[..., Any]

_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")


class ConditionalHook:
    """A hook that takes only the calls which are made while a condition holds."""

    def __init__(self, hook: Function, holds: Callable[[], bool]) -> None:
        self.__wrapped__, self.holds = hook, holds


def make_wrapper(hook: Function | ConditionalHook, original: Function) -> FunctionType:
    """A function of the original's kind, name and signature that calls the hook."""
    if isinstance(hook, ConditionalHook):
        wrapper = _conditional(hook, original)
    else:
        # A partial puts `original` in front of the arguments faster than a starred call does.
        wrapper = cast(FunctionType, _template(original)(functools.partial(hook, original)))
    # Private attributes are not copied: one of them may tell a compiler to run the original.
    functools.update_wrapper(wrapper, original, updated=())
    for name, value in getattr(original, "__dict__", {}).items():
        if not name.startswith("_") or name == "__isabstractmethod__":
            setattr(wrapper, name, value)
    for name in _CACHE_METHODS:
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    # Compilers cache by code object, and would take all wrappers that share one for the same.
    code, flags = wrapper.__code__, getattr(getattr(original, "__code__", None), "co_flags", 0)
    flags = code.co_flags | flags & inspect.CO_ITERABLE_COROUTINE
    wrapper.__code__ = code.replace(co_name=wrapper.__name__, co_flags=flags)
    return wrapper


def disarm(wrapper: FunctionType) -> None:
    """Make a wrapper call straight through, for those who still hold it after a revert."""
    (call,) = wrapper.__closure__ or ()
    call.cell_contents = vars(wrapper)["__wrapped__"]


def _conditional(hook: ConditionalHook, original: Function) -> FunctionType:
    """A wrapper that calls the hook while its condition holds, and otherwise the original.

    It must decide when it is called, and a generator or a coroutine would run nothing until later.
    So it is a plain function with the original's flags, which only ``inspect`` reads from 3.11 on.
    """
    hooked = cast(FunctionType, _template(original)(functools.partial(hook.__wrapped__, original)))
    holds = hook.holds

    def call(*args: Any, **kwargs: Any) -> Any:
        return hooked(*args, **kwargs) if holds() else original(*args, **kwargs)

    plain = cast(FunctionType, _plain(call))
    flags = getattr(getattr(original, "__code__", None), "co_flags", 0)
    flags = hooked.__code__.co_flags | flags & inspect.CO_ITERABLE_COROUTINE
    hooked.__code__ = hooked.__code__.replace(co_flags=flags)
    if sys.version_info >= (3, 11):
        code = plain.__code__.replace(co_flags=flags)
        return FunctionType(code, plain.__globals__, closure=plain.__closure__)
    if inspect.iscoroutinefunction(original):
        from asyncio import coroutines

        vars(plain)["_is_coroutine"] = vars(coroutines)["_is_coroutine"]
    return plain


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
        made = call(*args, **kwargs)
        inner = aiter(await made if inspect.isawaitable(made) else made)
        step = _first_step(inner)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                sent = yield item
            except GeneratorExit:
                if hasattr(inner, "aclose"):
                    await inner.aclose()
                raise
            except BaseException as error:
                if not hasattr(inner, "athrow"):
                    raise
                step = inner.athrow(error)
            else:
                step = anext(inner) if sent is None else inner.asend(sent)

    return wrapper


def _first_step(inner: AsyncIterator[Any]) -> Awaitable[Any]:
    """Start the async generator without registering it with the event loop.

    The loop would otherwise close it while the wrapper is closing it too.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, hooks.finalizer and _leave_to_wrapper)
    try:
        return anext(inner)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _leave_to_wrapper(inner: object) -> None:
    """A finalizer that does nothing: the loop closes the wrapper, which closes ``inner``."""
