"""vLLM's ``WeightTransferEngine``, or ``object`` on releases before 0.16, which lack it."""

try:
    from vllm.distributed.weight_transfer.base import WeightTransferEngine
except ModuleNotFoundError as error:
    if error.name != "vllm.distributed.weight_transfer":
        raise
    WeightTransferEngine = object

__all__ = ["WeightTransferEngine"]
