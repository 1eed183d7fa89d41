"""Compares our torch fallbacks with the Triton code of vLLM's that they replace."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Callable
from enum import EnumMeta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_fl import _patching
from vllm_fl.probes import engines
from vllm_fl.triton_fallbacks import interpreter, registry
from vllm_fl.triton_fallbacks.launch import TritonFallback

ROUNDS = 12
"""How often a probe draws random inputs."""


def integers(low: int, high: int, *shape: int) -> Tensor:
    """Return a random int32 tensor."""
    return torch.randint(low, high, shape, dtype=torch.int32)


def fallback_probe(name: str, *drivers: Callable[[], object]) -> Callable[[], None]:
    """Return a probe for ``Fallbacks.<name>``. It compares each launch that the drivers cause."""

    def probe() -> None:
        fallback = registry.in_place_of_kernel(name)
        assert isinstance(fallback, TritonFallback), "vLLM's own kernel is still in place"
        launch, has_written = fallback.launch, []

        def both(grid: Any, /, *args: Any, **kwargs: Any) -> None:
            given = (args, kwargs)
            before, theirs = (_mapped(_copy_on_host, given) for _ in range(2))
            # Meta tensors have no values, so a fallback that would sync raises here.
            meta_args, meta_kwargs = _mapped(_on_meta, given)
            launch(grid, *meta_args, **meta_kwargs)
            launch(grid, *args, **kwargs)
            interpreter.interpret(fallback.kernel, grid, *map(_pointers, theirs[0]), **theirs[1])
            _assert_close(given, theirs)
            has_written.append(not all(map(torch.equal, _tensors(before), _tensors(theirs))))

        vars(fallback)["launch"] = both
        with engines.scratch():
            for driver in drivers:
                driver()
        assert any(has_written), f"none of {len(has_written)} launches wrote anything"

    return probe


def repeated(driver: Callable[[], object]) -> Callable[[], object]:
    """Return a driver that runs this one ``ROUNDS`` times."""
    return lambda: [driver() for _ in range(ROUNDS)]


def compare_function(target: str, *args: Any) -> None:
    """Assert that the patched function at ``module:name`` matches vLLM's own, without a sync."""
    _patching.apply("worker")  # so that this process's own record knows of the interpreter
    ours, copies = pkgutil.resolve_name(target), _mapped(_copy_on_host, args)
    ours(*_mapped(_on_meta, args))
    _assert_close((ours(*args), args), (unpatched(target)(*copies), copies))


def unpatched(target: str) -> Any:
    """Return vLLM's own definition at ``module:name``, from a second run of the module's code."""
    name, _, path = target.partition(":")
    module = importlib.import_module(name)
    spec: Any = module.__spec__
    found = importlib.util.module_from_spec(spec)
    exec(spec.loader.get_code(name), vars(found))
    # A member of an enum equals no member of its second definition.
    vars(found).update({k: v for k, v in vars(module).items() if isinstance(v, EnumMeta)})
    for part in path.split("."):
        found = getattr(found, part)
    return found


def assert_nothing_interpreted() -> None:
    """Assert that no kernel has run under Triton's interpreter."""
    assert not interpreter.launched, f"{', '.join(interpreter.launched)} ran under the interpreter"


def _assert_close(ours: object, theirs: object) -> None:
    torch.testing.assert_close(_tensors(ours), _tensors(theirs), equal_nan=True, check_device=False)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**_mapped(function, vars(value)))
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value: object) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, value)
    return found


def _copy_on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU with the same strides, which a kernel gets as arguments."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor)


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta")


def _pointers(value: object) -> object:
    """Convert a fallback's list of tensors to the table of addresses that the kernel takes."""
    if isinstance(value, list):
        return torch.tensor([tensor.data_ptr() for tensor in value], dtype=torch.uint64)
    return value
