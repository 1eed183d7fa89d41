"""vLLM's base class for weight transfer, which releases before 0.16 neither have nor ask for."""

try:
    from vllm.distributed.weight_transfer.base import WeightTransferEngine
except ModuleNotFoundError as error:
    if error.name != "vllm.distributed.weight_transfer":
        raise
    WeightTransferEngine = object

__all__ = ["WeightTransferEngine"]
