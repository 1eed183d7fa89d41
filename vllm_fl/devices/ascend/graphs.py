"""An NPU's graphs, with tasks that each replay launches again to update their host values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch_npu
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_fl.devices.ascend import chips

_captured: WeakSet[Graph] = WeakSet()
_capturing: list[Graph] = []


class CaptureError(RuntimeError):
    """Some work cannot be captured. The message says which."""


class Graph:
    """The counterpart of ``torch.cuda.CUDAGraph``."""

    def __init__(self) -> None:
        self._graph = chips.npu().NPUGraph()
        self._updates: list[tuple[Callable[[], None], Any, Any]] = []
        self.was_replayed = False

    @property
    def is_dropped(self) -> bool:
        return self._graph is None

    @contextmanager
    def capture(self, pool: Any = None) -> Iterator[None]:
        """Capture a block's work, on the current stream. That must not be the default one."""
        chips.npu().synchronize()
        self._graph.capture_begin(pool)
        _capturing.append(self)
        try:
            with _WithoutHost():  # type: ignore[no-untyped-call]
                yield
        finally:
            _captured.add(_capturing.pop())
            self._graph.capture_end()

    def replay(self) -> None:
        npu, stream = chips.npu(), _update_stream()
        if self._updates:
            stream.wait_stream(npu.current_stream())  # the last replay may still need its tasks
        self._graph.replay()
        self.was_replayed = True
        with npu.stream(stream):
            for launch, handle, event in self._updates:
                npu.graph_task_update_begin(stream, handle)
                launch()
                npu.graph_task_update_end(stream)
                event.record(stream)


def launch_with_updates(launch: Callable[..., None], *tensors: Tensor) -> None:
    """Call ``launch(*tensors)``, which runs one operator. A graph calls it again at each replay.

    The replay waits for that call, so the operator sees the host values of that moment.
    """
    if not _capturing:
        return launch(*tensors)
    npu = chips.npu()
    stream, event = npu.current_stream(), npu.ExternalEvent()
    event.wait(stream)
    event.reset(stream)
    npu.graph_task_group_begin(stream)
    try:
        launch(*tensors)
    finally:
        handle = npu.graph_task_group_end(stream)
    # Weak references, so that later layers and other graphs reuse this memory of the pool.
    again = partial(launch, *map(torch_npu._C._weak_ref_tensor, tensors))
    return _capturing[-1]._updates.append((again, handle, event))


def any_was_replayed() -> bool:
    """Whether one of the graphs that are held now has been replayed."""
    return any(graph.was_replayed for graph in _captured)


def drop_all() -> None:
    """Free every graph, because memory that they read is about to move."""
    if _captured:
        chips.npu().synchronize()
    while _captured:
        graph = _captured.pop()
        graph._graph, graph._updates = None, []


@cache
def _update_stream() -> Any:
    return chips.npu().Stream()


class _WithoutHost(TorchDispatchMode):
    """Refuses an operator that moves values between the host and the device.

    A graph would freeze an upload, and a download would leave the capture in a broken state.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        is_copy = func.overloadpacket.__name__ in ("copy_", "to", "_to_copy")
        places = {x.type for x in leaves if isinstance(x, torch.device)}
        places |= {x.device.type for x in leaves if isinstance(x, Tensor) and (x.dim() or is_copy)}
        reads = torch.Tag.data_dependent_output in func.tags
        if places >= {"cpu", "npu"} or (reads and not args[0].is_cpu):
            raise CaptureError(f"{func} moves values between the host and the device")
        return func(*args, **(kwargs or {}))
