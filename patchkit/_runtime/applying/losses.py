"""Warnings about what a replacement throws away."""

from __future__ import annotations

import linecache
import sys
from types import FunctionType
from typing import Any

from patchkit._runtime.applying.locate import Location
from patchkit._runtime.attributes.descriptors import LruCache, inner_layers


def describe_losses(location: Location, original: object, value: object) -> list[str]:
    """What a replacement throws away, other than the host's own code."""
    losses = []
    if type(original) is LruCache and not hasattr(value, "cache_clear"):
        losses.append(f"{location.target} had a cache and cache_clear; the replacement has neither")
    if stranger := _foreign_wrapper(location, original):
        losses.append(f"a wrapper that {stranger} had put on {location.target} no longer runs")
    return losses


def _foreign_wrapper(location: Location, original: Any) -> str | None:
    """The author of a wrapper that the host's source does not put there as a decorator."""
    chain = inner_layers(original)
    if len(chain) < 2 or type(innermost := chain[-1]) is not FunctionType:
        return None
    code = innermost.__code__
    first_line = linecache.getline(code.co_filename, code.co_firstlineno).lstrip()
    if not first_line.startswith(("def ", "async def ")):
        return None
    for wrapper in chain[:-1]:
        author: str = type(wrapper).__module__
        if type(wrapper) is FunctionType:
            author = wrapper.__globals__.get("__name__", "")
        package = author.partition(".")[0]
        ours = (location.module.partition(".")[0], "patchkit")
        if package not in ours and package not in sys.stdlib_module_names:
            return author
    return None
