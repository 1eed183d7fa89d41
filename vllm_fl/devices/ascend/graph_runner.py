"""Full decode graphs in Model Runner V2: when they are safe, and when to capture them again.

vLLM's ``CudaGraphManager`` chooses the sizes and pads the batches. The ``npu.graphs-*`` patches
give it an NPU's graphs. If a trial or a capture fails, the engine goes on eagerly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import GraphCaptureContext, get_tp_group

from patchkit import RequiredPatchError
from vllm_fl import _patching
from vllm_fl._log import info_once
from vllm_fl.compat.layers import AttentionCGSupport
from vllm_fl.devices.ascend import attention, chips, graph_trial, graphs
from vllm_fl.layers.attention import TorchAttentionBackend, TorchAttentionMetadataBuilder
from vllm_fl.layers.quantization import expansion
from vllm_fl.ops.attention.metadata import AttentionMetadata, GraphInputs
from vllm_fl.ops.manager import current

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata
    from vllm.v1.core.sched.output import SchedulerOutput


class AscendAttentionBackend(TorchAttentionBackend):
    """Our attention backend, with metadata that a graph can be captured with."""

    @staticmethod
    def get_builder_cls() -> type[AscendMetadataBuilder]:
        return AscendMetadataBuilder


class AscendMetadataBuilder(TorchAttentionMetadataBuilder):
    """Builds each step's metadata, and keeps its lengths for a replay."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionMetadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        self._lengths = step.lengths
        return step

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> AttentionMetadata:
        common = common_attn_metadata
        inputs = GraphInputs(common.seq_lens, lambda: self._lengths)
        return replace(self.build(0, common), slots=common.slot_mapping, graph_inputs=inputs)


def check(vllm_config: VllmConfig) -> None:
    """Turn graphs off, unless the model's layers allow them and its kernels pass in one.

    It runs after loading, and again before a capture: routers choose kernels at their first call.
    """
    if vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return None
    if reason := _why_not(vllm_config):
        return _turn_off(vllm_config, reason, info_once)
    manager = current()
    tried = [choice.spec for choice in manager.choices if choice.backend == "vendor"]
    specs = map(graph_trial.spec_for, tried if manager.policy.trial else ())
    for spec in specs:  # one at a time, since each may take the whole time limit
        for problem in manager.problems([spec], graph_trial.__name__).values():
            return _turn_off(vllm_config, f"in a graph, {spec['of']} {problem}", manager.complain)
    return None


def _try_collectives(device: torch.device, dtype: torch.dtype) -> None:
    """Raise ``CaptureError`` on every rank, unless replayed collectives give the eager results."""
    group, rows = get_tp_group(), torch.zeros(4, 256, dtype=dtype, device=device)

    def exchange() -> torch.Tensor:
        return torch.cat((group.all_reduce(rows.clone()), group.all_gather(rows, dim=0)))

    with capture_stream(None):
        exchange()
        with capture(None, graph := graphs.Graph()):
            replayed = exchange()
        rows.fill_(group.rank_in_group + 1)
        graph.replay()
        is_equal = replayed.cpu().equal(exchange().cpu())
    if not all(_from_each_rank(is_equal)):
        raise graphs.CaptureError("collectives that give other results when they are replayed")


def _from_each_rank(value: Any) -> list[Any]:
    group = get_tp_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def _why_not(vllm_config: VllmConfig) -> str | None:
    try:
        _patching.require("NPU graphs")
    except RequiredPatchError as error:
        return str(error)
    manager = current()
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        if not hasattr(layer, "get_attn_backend"):
            continue
        if layer.get_attn_backend() is not AscendAttentionBackend:
            return f"the attention of {name} is planned on the host"
        if manager.backend(layer.impl.spec) != "vendor":
            return f"the attention of {name} runs in plain torch"
        slides = 0 < (layer.impl.window or 0) < vllm_config.model_config.max_model_len
        if refusal := attention.graph_refusal(layer.impl.spec, slides):
            return f"in {name}, {refusal}"
    syncing = (choice.spec.op for choice in manager.choices if manager.kernel(choice.spec).syncs)
    used = (op for op in syncing if op != "quantized_grouped_linear")  # those weights are expanded
    return next((f"the reference for {op} waits for the device" for op in used), None)


def _turn_off(vllm_config: VllmConfig, reason: str, log: Callable[[str], None]) -> None:
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    log(f"Ascend {chips.current().family}: runs eagerly, without graphs: {reason}")


class _Captured:
    """What a runner's graphs depend on, as it was when they were captured."""

    def __init__(self, runner: Any) -> None:
        layers = list(runner.get_model().modules())
        self._tensors = [d for each in layers for d in (each._parameters, each._buffers) if d]
        self._hooks = [d for each in layers for d in (each._forward_hooks, each._forward_pre_hooks)]
        self._graphs = list(runner.cudagraph_manager.graphs.values())
        self._addresses = self._locate()
        self.hooks = self.count_hooks()

    def _locate(self) -> list[int]:
        return [x.data_ptr() for each in self._tensors for x in each.values() if x is not None]

    def count_hooks(self) -> int:
        return sum(map(len, self._hooks))

    def is_stale(self) -> bool:
        return any(graph.is_dropped for graph in self._graphs) or self._locate() != self._addresses


@dataclass
class _State:
    pool: Any = None
    captured: _Captured | None = None
    may_replay: bool = True
    has_tried_collectives: bool = False
    ranks_may_differ: bool = False


_state = _State()


def note_access() -> None:
    """Note that other code gets hold of the model, which it may change on some ranks only."""
    _state.ranks_may_differ = True


@contextmanager
def capture_stream(original: Any, *args: Any, **kwargs: Any) -> Iterator[GraphCaptureContext]:
    """Hook for vLLM's ``graph_capture``: moves to a stream of its own, as a capture must."""
    npu = chips.npu()
    before, stream = npu.current_stream(), npu.Stream()
    stream.wait_stream(before)
    try:
        with npu.stream(stream):
            yield GraphCaptureContext(stream)
    finally:
        before.wait_stream(stream)


def new_graph(original: Any) -> graphs.Graph:
    """Hook for ``torch.cuda.CUDAGraph``."""
    return graphs.Graph()


@contextmanager
def capture(original: Any, graph: graphs.Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Hook for ``torch.cuda.graph``. Raises ``CaptureError`` on every rank if one has failed."""
    problem = None
    try:
        with graph.capture(_state.pool):
            yield
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
    if any(problems := _from_each_rank(problem)):
        raise graphs.CaptureError(next(filter(None, problems)))


def capture_model(original: Callable[..., int], self: Any, *args: Any, **kwargs: Any) -> int:
    """Hook for the runner's ``capture_model``: turns graphs off if a capture fails."""
    graphs.drop_all()
    self.cudagraph_manager.graphs.clear()
    # A new pool each time: the allocator does not take up one whose graphs are all gone.
    _state.pool, _state.captured = chips.npu().graph_pool_handle(), None
    check(config := self.vllm_config)
    if config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        return 0
    try:
        if get_tp_group().world_size > 1 and not _state.has_tried_collectives:
            _try_collectives(self.device, config.model_config.dtype)
            _state.pool, _state.has_tried_collectives = chips.npu().graph_pool_handle(), True
        # vLLM compiles a few helpers. Inside a capture, dynamo would give up on them for good.
        with torch.compiler.set_stance("force_eager"):
            size = original(self, *args, **kwargs)
    except graphs.CaptureError as error:
        graphs.drop_all()
        _turn_off(config, f"a capture failed with {error}", current().complain)
        return 0
    if self.cudagraph_manager.graphs and not kwargs.get("profile_only"):
        _state.captured = _Captured(self)
    return size


def execute_model(
    original: Callable[..., Any],
    self: Any,
    scheduler_output: SchedulerOutput,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hook for the runner's ``execute_model``: captures stale graphs again, or avoids them."""
    if (captured := _state.captured) and scheduler_output.total_num_scheduled_tokens:
        expansion.finish()  # a replay runs no layer's Python
        is_hooked, is_stale = captured.count_hooks() != captured.hooks, captured.is_stale()
        if _state.ranks_may_differ:  # a graph pads its batch, so all ranks replay or none does
            is_hooked, is_stale = map(
                any, zip(*_from_each_rank((is_hooked, is_stale)), strict=True)
            )
            _state.ranks_may_differ = is_hooked
        if is_hooked:
            info_once("the model has a new forward hook, so it runs eagerly while that stays")
        elif is_stale:
            self.capture_model()
        _state.may_replay = not is_hooked and _fits_one_call(self, scheduler_output)
    return original(self, scheduler_output, *args, **kwargs)


def _fits_one_call(runner: Any, scheduler_output: SchedulerOutput) -> bool:
    """Whether a batch has no more blocks than the cache, as the fused operator's manual asks."""
    new = [request.num_computed_tokens for request in scheduler_output.scheduled_new_reqs]
    lengths = [*new, *scheduler_output.scheduled_cached_reqs.num_computed_tokens]
    # Each request may have a row of padding beside it, and the operator sees each block as two.
    blocks = sum(length // runner.cache_config.block_size + 2 for length in lengths)
    return chips.current().fractal or blocks < 2 * runner.kv_cache_config.num_blocks


def dispatch(
    original: Callable[..., Any],
    self: Any,
    num_reqs: int,
    num_tokens: int,
    uniform_token_count: int | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Hook for ``CudaGraphManager.dispatch``: hides that a batch only decodes, to stay eager."""
    uniform = uniform_token_count if _state.captured and _state.may_replay else None
    return original(self, num_reqs, num_tokens, uniform, *args, **kwargs)
