"""Weight transfer from a trainer to a running engine.

Every vLLM process imports this package, so the senders load on first use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_fl.weight_transfer.errors import WeightTransferError

if TYPE_CHECKING:
    from vllm_fl.weight_transfer.trainer.senders import CollectiveSender, IPCSender

__all__ = ["CollectiveSender", "IPCSender", "WeightTransferError"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm_fl.weight_transfer.trainer import senders

    return getattr(senders, name)
