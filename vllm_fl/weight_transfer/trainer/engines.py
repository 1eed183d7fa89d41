"""The engines that vLLM's trainer factory builds, from 0.27. They take vLLM's own init infos."""

from __future__ import annotations

from collections import deque
from typing import Any

from vllm.distributed.weight_transfer.base import TrainerWeightTransferEngine

from vllm_fl._errors import some
from vllm_fl.compat import weight_transfer as compat
from vllm_fl.weight_transfer.errors import WeightTransferError
from vllm_fl.weight_transfer.protocol import Spec
from vllm_fl.weight_transfer.trainer import clients
from vllm_fl.weight_transfer.trainer.senders import CollectiveSender, IPCSender, Sender


class _TrainerEngine(TrainerWeightTransferEngine):
    _sender: Sender | None = None

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> _TrainerEngine:
        if source is None:
            raise WeightTransferError("the trainer's engine needs a source of weights")
        metadata = compat.source_metadata(source)
        if elsewhere := [m.name for m in metadata if 0 not in (getattr(m, "owners", None) or [0])]:
            raise WeightTransferError(
                f"only the trainer's rank 0 can send weights, and it lacks {some(elsewhere)}"
            )
        engine = cls(client=client, source=source, is_sender=init_info.is_sender)
        engine.rank = init_info.rank
        engine._sender = engine._connect(init_info)
        return engine

    def send_weights(self) -> None:
        weights = compat.source_weights(self.source)
        if self._sender is None:
            deque(weights, maxlen=0)  # gathering a sharded tensor needs every rank
            return
        metadata = compat.source_metadata(self.source)
        self._sender.stream([Spec(m.name, m.dtype, tuple(m.shape)) for m in metadata], weights)

    def shutdown(self) -> None:
        if self._sender is not None:
            self._sender.close()

    def _connect(self, info: Any) -> Sender | None:
        raise NotImplementedError


class CollectiveTrainerEngine(_TrainerEngine):
    """The trainer's engine for the ``nccl`` backend, on a ``CollectiveSender``."""

    def _connect(self, info: Any) -> Sender | None:
        if not self.is_sender:
            return None
        return CollectiveSender(
            self.client,
            world_size=info.world_size,
            master_address=info.master_address,
            master_port=info.master_port,
            packed=info.packed,
            buffer_size=info.packed_buffer_size_bytes,
        )


class IPCTrainerEngine(_TrainerEngine):
    """The trainer's engine for the ``ipc`` backend, on an ``IPCSender``."""

    def _connect(self, info: Any) -> Sender:
        client = RankZeroClient(self.client, self.is_sender)
        return IPCSender(client, packed=info.packed, buffer_size=info.packed_buffer_size_bytes)


class RankZeroClient:
    """A client that every trainer rank calls. Only the sending rank reaches the engine."""

    def __init__(self, client: Any, is_sender: bool) -> None:
        self._client = client
        self._is_sender = is_sender

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        if self._is_sender:
            self._client.init_weight_transfer_engine(init_info)

    def start_weight_update(self) -> None:
        clients.call_on_one_rank(lambda: self._client.start_weight_update(), self._is_sender)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        update = clients.gather_handles(update_info)
        clients.call_on_one_rank(lambda: self._client.update_weights(update), self._is_sender)

    def finish_weight_update(self) -> None:
        clients.call_on_one_rank(lambda: self._client.finish_weight_update(), self._is_sender)
