"""CPU graphs: captures the operators that a function runs, and replays them without its Python.

As with a CUDA graph, views and allocations happen once. What is left is a flat list of operators
and kernels on buffers with fixed addresses.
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

from vllm_fl.ops.tensors import storage_id

Call = Callable[[], Any]
Surround = Callable[[], AbstractContextManager[Any]]

_STATELESS = ("aten", "mkldnn")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_WITH_OUT = ("add", "sub", "mul", "neg", "cat")
_READS = ("tolist", "numpy", "__array__", "__dlpack__")

recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
"""The active recorder, for kernels that bypass torch. They may write only to new tensors."""


class CaptureError(Exception):
    """The function cannot be captured: with other values, it might do something else."""


@dataclass(frozen=True)
class TensorRef:
    """A tensor's storage and layout. It does not keep the tensor alive."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Node:
    """One captured operator or kernel call."""

    name: str
    prepare: Callable[..., Call]
    arguments: tuple[Any, ...]
    """For a torch operator: its arguments, its keywords, and its new results by index."""


Fuse = Callable[[list[Node], Counter[int]], Iterable[Node]]
"""A fusion pass over the nodes. It also gets the number of uses of each storage."""


@dataclass(frozen=True)
class CPUGraph:
    """A captured function."""

    inputs: dict[str, Tensor]
    calls: list[Call]
    result: Any
    storages: list[torch.UntypedStorage]
    """Keeps the buffers alive, since a kernel's call holds only addresses."""

    def replay(self, inputs: Mapping[str, Any]) -> Any:
        """Run the graph on new inputs, and return a copy of its result."""
        for name, buffer in self.inputs.items():
            buffer.copy_(inputs[name])
        for call in self.calls:
            call()
        return tree_map_only(Tensor, Tensor.clone, self.result)


def capture(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    constants: Iterable[Tensor],
    opaque: Mapping[str, Surround],
    fuse: Fuse | None = None,
) -> CPUGraph:
    """Run ``function(**inputs)`` and capture it. It may read only the inputs and ``constants``.

    ``opaque`` names the other libraries' operators that it may call, each with what to enter around
    it while recording. They are called anew each time, so they may read anything.
    """
    given = {name: x.clone() for name, x in inputs.items() if isinstance(x, Tensor)}
    recording = _Recorder([*constants], [*given.values()], opaque)
    token = recorder.set(recording)
    try:
        with _NoReading(recording), recording:
            result = recording.places(function(**{**inputs, **given}))
    finally:
        recorder.reset(token)
    if recording.problem:  # the function swallowed the CaptureError
        raise CaptureError(recording.problem)
    if not all(storage.expired() for storage, _ in recording.made.values()):
        raise CaptureError("it keeps a tensor for later")
    if fuse:
        named = _places([result, *(node.arguments for node in recording.nodes)])
        recording.nodes = [*fuse(recording.nodes, Counter(place.storage for place in named))]
    return _lay_out(recording, given, result)


class _Recorder(TorchDispatchMode):
    def __init__(
        self, constants: list[Tensor], inputs: list[Tensor], opaque: Mapping[str, Surround]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._opaque = opaque
        self.given = {storage_id(x): x.untyped_storage() for x in (*constants, *inputs)}
        self.made: dict[int, tuple[StorageWeakRef, int]] = {}
        self.nodes: list[Node] = []
        self.problem: str | None = None

    def refuse(self, problem: str) -> NoReturn:
        self.problem = problem
        raise CaptureError(problem)

    def places(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._place, tree)

    def note(self, name: str, prepare: Callable[..., Call], *arguments: Any) -> None:
        self.nodes.append(Node(name, prepare, self.places(arguments)))

    def _place(self, x: Tensor) -> TensorRef:
        key, size = storage_id(x), x.untyped_storage().nbytes()
        if key not in self.given and self.made.get(key, (None, None))[1] != size:
            self.refuse("it reads a tensor that is neither an input nor a weight")
        return TensorRef(key, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op._schema.name
        if op.namespace not in _STATELESS and name not in self._opaque:
            self.refuse(f"it calls {name}")
        names = [argument.name for argument in op._schema.arguments]
        named = dict(zip(names, args, strict=False)) | kwargs
        writes = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(storage_id(x) not in self.made for x in _tensors([*map(named.get, writes)])):
            self.refuse(f"its {name} writes to a tensor that outlives the call")
        token = recorder.set(None)
        try:
            with self._opaque.get(name, nullcontext)():
                result = op(*args, **kwargs)
        finally:
            recorder.reset(token)
        sources, results = _tensors(named), _tensors(result)
        # Without a tensor among its arguments, as for `promote_types`, the result is a constant.
        if sources and len(results) < sum(leaf is not None for leaf in tree_leaves(result)):
            self.refuse(f"it reads a value, by {name}")
        old = set(map(storage_id, sources))
        fresh = {index: x for index, x in enumerate(results) if storage_id(x) not in old}
        for x in fresh.values():
            self.made[storage_id(x)] = (
                StorageWeakRef(x.untyped_storage()),
                x.untyped_storage().nbytes(),
            )
        if fresh or name in self._opaque or (writes and torch.Tag.inplace_view not in op.tags):
            if (short := op.overloadpacket.__name__) not in _ALLOCATIONS:
                self.note(short, partial(_prepare, op), args, kwargs, fresh)
        elif any(not x.is_floating_point() for x in sources[1:]):
            self.refuse(f"it reads a value, by {name}")  # a view whose bounds are a tensor
        return result


class _NoReading(TorchFunctionMode):
    """Refuses the calls that read a tensor's values without going through torch's dispatcher."""

    def __init__(self, recording: _Recorder) -> None:
        self._recording = recording

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", None) in _READS:
            self._recording.refuse(f"it reads values, by {call.__name__}")
        return call(*args, **kwargs or {})


def _lay_out(recording: _Recorder, inputs: dict[str, Tensor], result: Any) -> CPUGraph:
    """Assign buffers to the nodes. One is reused after its last use, so all layers share a set."""
    last = {
        place.storage: index
        for index, used in enumerate([*(node.arguments for node in recording.nodes), result])
        for place in _places(used)
        if place.storage in recording.made
    }
    ending: dict[int, list[int]] = defaultdict(list)
    for key, index in last.items():
        ending[index].append(key)
    storages = dict(recording.given)
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)

    @cache
    def view(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
        return torch.empty(0, dtype=dtype).set_(storage, *geometry)

    def tensor(place: TensorRef) -> Tensor:
        if place.storage not in storages:
            size = recording.made[place.storage][1]
            # NaN, so that a write which the recording has missed will show.
            spare = free[size] or [torch.full((size,), -1, dtype=torch.int8).untyped_storage()]
            storages[place.storage] = spare.pop()
        return view(storages[place.storage], place.dtype, place.offset, place.shape, place.strides)

    calls = []
    for index, node in enumerate(recording.nodes):
        calls.append(node.prepare(*tree_map_only(TensorRef, tensor, node.arguments)))
        for key in ending[index]:
            free[recording.made[key][1]].append(storages[key])
    return CPUGraph(inputs, calls, tree_map_only(TensorRef, tensor, result), [*storages.values()])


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
            raise CaptureError("a shape in it depends on values")
        buffer.copy_(x)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _places(tree: Any) -> list[TensorRef]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, TensorRef)]
