"""A chosen kernel, callable eagerly and under torch.compile."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from vllm_fl.ops import backends
from vllm_fl.ops.operators import OPERATORS, Operator

_LIBRARY = torch.library.Library("vllm_fl", "FRAGMENT")


class Operation:
    """The compiler sees into the reference, to fuse it, and any other kernel as one operator."""

    def __init__(self, op: str, module: str) -> None:
        kernel, operator = backends.kernels(module)[op], OPERATORS[op]
        self._function = kernel.function
        self._module = module
        self._overwrites = operator.overwrites if kernel.in_place else ()
        self._transparent = backends.is_reference(module) and operator.inlined
        self._transparent |= operator.arguments is None
        if not self._transparent:
            self._opaque = getattr(torch.ops.vllm_fl, f"{op}_" if self._overwrites else op).default

    def __call__(self, *args: Any) -> Any:
        if self._transparent or not torch.compiler.is_compiling():
            return self._function(*args)
        results = self._opaque(self._module, *args)
        return tuple(args[index] for index in self._overwrites) if self._overwrites else results


def _run(op: str, module: str, *args: Any) -> Any:
    results = backends.kernels(module)[op].function(*args)
    if isinstance(results, torch.Tensor):
        return results.contiguous()
    return tuple(result.contiguous() for result in results)


def _run_in_place(op: str, module: str, *args: Any) -> None:
    results = backends.kernels(module)[op].function(*args)
    for index, result in zip(OPERATORS[op].overwrites, results, strict=True):
        if result is not args[index]:  # a kernel may have worked on a contiguous copy
            args[index].copy_(result)


def _define(op: str, operator: Operator) -> None:
    if operator.arguments is None:
        return
    results = "Tensor" if operator.results == 1 else "(Tensor, Tensor)"
    _LIBRARY.define(f"{op}(str module, {operator.arguments}) -> {results}")
    _LIBRARY.impl(op, partial(_run, op), "CompositeExplicitAutograd")
    _LIBRARY.impl(op, lambda module, *args: operator.fake(*args), "Meta")
    if operator.overwrites:
        arguments = operator.arguments.split(", ")
        for index in operator.overwrites:
            arguments[index] = arguments[index].replace("Tensor", f"Tensor(a{index}!)")
        _LIBRARY.define(f"{op}_(str module, {', '.join(arguments)}) -> ()")
        _LIBRARY.impl(f"{op}_", partial(_run_in_place, op), "CompositeExplicitAutograd")
        _LIBRARY.impl(f"{op}_", lambda *args: None, "Meta")


for _op, _operator in OPERATORS.items():
    _define(_op, _operator)
