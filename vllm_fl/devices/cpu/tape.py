"""Records what a function does to tensors, and repeats that without the function's Python.

It is to the CPU what a graph is to CUDA. Views and allocations happen once, and what is left is a
flat list of operators and kernels on buffers that stay where they are.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Call = Callable[[], Any]
Surround = Callable[[], AbstractContextManager[Any]]

_STATELESS = ("aten", "mkldnn")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_WITH_OUT = ("add", "sub", "mul", "neg", "cat")
_READS = ("tolist", "numpy", "__array__", "__dlpack__")

recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
"""For kernels that torch does not see. They may write only to what the function has allocated."""


class UnrepeatableError(Exception):
    """With other values, the function might do something else."""


@dataclass(frozen=True)
class Place:
    """Stands for a tensor, and does not keep it alive."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Step:
    name: str
    prepare: Callable[..., Call]
    arguments: tuple[Any, ...]
    """For an operator of torch's: its arguments, its keywords, and its new results by number."""


Fuse = Callable[[list[Step], Counter[int]], Iterable[Step]]
"""Gives fewer steps that do the same. It is told how often each storage is named."""


@dataclass(frozen=True)
class Tape:
    inputs: dict[str, Tensor]
    calls: list[Call]
    result: Any
    storages: list[torch.UntypedStorage]
    """A kernel's call holds only addresses."""

    def play(self, inputs: Mapping[str, Any]) -> Any:
        for name, buffer in self.inputs.items():
            buffer.copy_(inputs[name])
        for call in self.calls:
            call()
        return tree_map_only(Tensor, Tensor.clone, self.result)


def record(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    constants: Iterable[Tensor],
    opaque: Mapping[str, Surround],
    fuse: Fuse | None = None,
) -> Tape:
    """Runs ``function(**inputs)``. Beside those, it may read only ``constants``.

    ``opaque`` names the other libraries' operators that it may call, each with what to enter around
    it while recording. They are called anew each time, so they may read anything.
    """
    given = {name: x.clone() for name, x in inputs.items() if isinstance(x, Tensor)}
    notes = _Recorder([*constants], [*given.values()], opaque)
    token = recorder.set(notes)
    try:
        with _NoReading(notes), notes:
            result = notes.places(function(**{**inputs, **given}))
    finally:
        recorder.reset(token)
    if notes.problem:  # the function has caught it
        raise UnrepeatableError(notes.problem)
    if not all(storage.expired() for storage, _ in notes.made.values()):
        raise UnrepeatableError("it keeps a tensor for later")
    if fuse:
        named = _places([result, *(step.arguments for step in notes.steps)])
        notes.steps = [*fuse(notes.steps, Counter(place.storage for place in named))]
    return _lay_out(notes, given, result)


class _Recorder(TorchDispatchMode):
    def __init__(
        self, constants: list[Tensor], inputs: list[Tensor], opaque: Mapping[str, Surround]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._opaque = opaque
        self.given = {_key(x): x.untyped_storage() for x in (*constants, *inputs)}
        self.made: dict[int, tuple[StorageWeakRef, int]] = {}
        self.steps: list[Step] = []
        self.problem: str | None = None

    def refuse(self, problem: str) -> NoReturn:
        self.problem = problem
        raise UnrepeatableError(problem)

    def places(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._place, tree)

    def note(self, name: str, prepare: Callable[..., Call], *arguments: Any) -> None:
        self.steps.append(Step(name, prepare, self.places(arguments)))

    def _place(self, x: Tensor) -> Place:
        key, size = _key(x), x.untyped_storage().nbytes()
        if key not in self.given and self.made.get(key, (None, None))[1] != size:
            self.refuse("it reads a tensor that is neither an input nor a weight")
        return Place(key, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op._schema.name
        if op.namespace not in _STATELESS and name not in self._opaque:
            self.refuse(f"it calls {name}")
        names = [argument.name for argument in op._schema.arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        writes = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(_key(x) not in self.made for x in _tensors([*map(named.get, writes)])):
            self.refuse(f"its {name} writes to a tensor that outlives the call")
        token = recorder.set(None)
        try:
            with self._opaque.get(name, nullcontext)():
                result = op(*args, **kwargs)
        finally:
            recorder.reset(token)
        sources, results = _tensors(named), _tensors(result)
        if len(results) < sum(leaf is not None for leaf in tree_leaves(result)):
            self.refuse(f"it reads a value, by {name}")
        old = set(map(_key, sources))
        fresh = {index: x for index, x in enumerate(results) if _key(x) not in old}
        for x in fresh.values():
            self.made[_key(x)] = StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()
        if fresh or name in self._opaque or (writes and torch.Tag.inplace_view not in op.tags):
            if (short := op.overloadpacket.__name__) not in _ALLOCATIONS:
                self.note(short, partial(_prepare, op), args, kwargs, fresh)
        elif any(not x.is_floating_point() for x in sources[1:]):
            self.refuse(f"it reads a value, by {name}")  # a view whose bounds are a tensor
        return result


class _NoReading(TorchFunctionMode):
    """These pass the dispatcher by."""

    def __init__(self, notes: _Recorder) -> None:
        self._notes = notes

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", None) in _READS:
            self._notes.refuse(f"it reads values, by {call.__name__}")
        return call(*args, **kwargs or {})


def _lay_out(notes: _Recorder, inputs: dict[str, Tensor], result: Any) -> Tape:
    """A buffer serves again after its last use, so all the layers of a model share one's."""
    last = {
        place.storage: index
        for index, used in enumerate([*(step.arguments for step in notes.steps), result])
        for place in _places(used)
        if place.storage in notes.made
    }
    ending: dict[int, list[int]] = defaultdict(list)
    for key, index in last.items():
        ending[index].append(key)
    storages = dict(notes.given)
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)

    @cache
    def view(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
        return torch.empty(0, dtype=dtype).set_(storage, *geometry)

    def tensor(place: Place) -> Tensor:
        if place.storage not in storages:
            size = notes.made[place.storage][1]
            # NaN, so that a write which the recording has missed will show.
            spare = free[size] or [torch.full((size,), -1, dtype=torch.int8).untyped_storage()]
            storages[place.storage] = spare.pop()
        return view(storages[place.storage], place.dtype, place.offset, place.shape, place.strides)

    calls = []
    for index, step in enumerate(notes.steps):
        calls.append(step.prepare(*tree_map_only(Place, tensor, step.arguments)))
        for key in ending[index]:
            free[notes.made[key][1]].append(storages[key])
    return Tape(inputs, calls, tree_map_only(Place, tensor, result), [*storages.values()])


def _prepare(op: Any, args: Any, kwargs: Any, results: dict[int, Tensor]) -> Call:
    name = op.overloadpacket.__name__
    if not results:
        return partial(op, *args, **kwargs)
    if name in _WITH_OUT:
        return partial(getattr(torch, name), *args, **kwargs, out=results[0])
    if name in ("clone", "contiguous", "to") and isinstance(args[0], Tensor):
        return partial(results[0].copy_, args[0])
    return partial(_store, partial(op, *args, **kwargs), results)


def _store(call: Call, results: dict[int, Tensor]) -> None:
    found = call()
    for index, buffer in results.items():
        x = found if isinstance(found, Tensor) else _tensors(found)[index]
        if x.shape != buffer.shape:
            raise UnrepeatableError("a shape in it depends on values")
        buffer.copy_(x)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _places(tree: Any) -> list[Place]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Place)]


def _key(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)
