"""Our ``WeightTransferEngine`` classes, which vLLM's factory builds in each worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from vllm_fl.compat import weight_transfer as compat
from vllm_fl.compat.weight_engine import WeightTransferEngine
from vllm_fl.weight_transfer import protocol
from vllm_fl.weight_transfer.errors import BYPASS_REMEDY, WeightTransferError
from vllm_fl.weight_transfer.protocol import Weight, columns
from vllm_fl.weight_transfer.trainer import calls
from vllm_fl.weight_transfer.transport import broadcasts, ipc
from vllm_fl.weight_transfer.transport.collective import WorkerGroup
from vllm_fl.weight_transfer.transport.memory import Memory, SharedMemory

Load = Callable[[list[Weight]], object]


class Engine(WeightTransferEngine):
    """The base of our weight transfer engines. All constructor arguments go to vLLM's class."""

    supports_draft_weight_update = False

    barred = False
    """Whether calls are refused: there is a coordinator, and the present call is not its own."""

    def start_weight_update(self) -> None:
        self._refuse_if_barred("start_weight_update")
        compat.start_reload(self.model)

    def finish_weight_update(self) -> None:
        self._refuse_if_barred("finish_weight_update")
        compat.finish_reload(self.model, self.model_config, self.device)

    def refuse(self, reason: str) -> None:
        """Tell the trainer that the update which it is about to send will not be received."""

    def end_update(self) -> bool:
        """Drop what is kept between the parts of an update. False if a part was still due."""
        return True

    def _refuse_if_barred(self, call: str) -> None:
        if self.barred:
            reason = f"{call} was called on the worker's engine directly; {BYPASS_REMEDY}"
            self.refuse(reason)
            raise WeightTransferError(reason)


class GlooWeightTransferEngine(Engine):
    """Receives weights by broadcast over gloo."""

    init_info_cls = protocol.CollectiveInitInfo
    update_info_cls = protocol.CollectiveUpdateInfo

    trainer_init = staticmethod(calls.open_group)
    trainer_send_weights = staticmethod(calls.broadcast_weights)

    _group: WorkerGroup | None = None
    _previous: protocol.UpdateInfo | None = None

    def init_transfer_engine(self, init_info: protocol.CollectiveInitInfo) -> None:
        self.shutdown()
        parallel = self.parallel_config
        index = parallel.data_parallel_index * parallel.world_size + parallel.rank
        workers = (parallel.data_parallel_index + 1) * parallel.world_size
        self._group = WorkerGroup(self._transport(), init_info, index, workers)

    def parse_update_info(self, update_dict: dict[str, Any]) -> protocol.UpdateInfo:
        info: protocol.UpdateInfo = super().parse_update_info(update_dict)
        if not info.names and self._previous is not None:  # vLLM's way to say "the same again"
            return replace(info, **columns(self._previous.specs))
        return info

    def receive_weights(
        self, update_info: protocol.UpdateInfo, load_weights: Load | None = None
    ) -> None:
        self._refuse_if_barred("receive_weights")
        if self._group is None or not self._group.connected:
            raise WeightTransferError("no trainer is connected; call init_weight_transfer_engine")
        if update_info.names:
            self._previous = update_info
            self._group.receive(update_info.specs, load_weights or self.model.load_weights)

    def refuse(self, reason: str) -> None:
        if self._group is not None:
            self._group.refuse(reason)

    def shutdown(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = self._previous = None

    def _transport(self) -> type[broadcasts.Broadcasts]:
        return broadcasts.Gloo


class SharedMemoryWeightTransferEngine(Engine):
    """Receives weights through shared host memory."""

    init_info_cls = protocol.InitInfo
    update_info_cls = protocol.IPCUpdateInfo
    transports: ClassVar[tuple[type[Memory], ...]] = (SharedMemory,)

    trainer_send_weights = staticmethod(calls.share_weights)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reader = ipc.Reader([kind() for kind in self.transports])

    def init_transfer_engine(self, init_info: protocol.InitInfo) -> None:
        self._reader.reset()

    def receive_weights(
        self, update_info: protocol.IPCUpdateInfo, load_weights: Load | None = None
    ) -> None:
        self._refuse_if_barred("receive_weights")
        self._reader.receive(update_info, load_weights or self.model.load_weights)

    def end_update(self) -> bool:
        complete = not self._reader.inside_stream
        self._reader.reset()
        return complete

    def shutdown(self) -> None:
        self._reader.reset()
