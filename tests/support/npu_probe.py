"""A worker extension that reads the simulated NPU's counters."""

import torch
import torch_npu

from support.probe import Probe


class NPUProbe(Probe):
    def probe_npu(self):
        """What the device did since the last call."""
        from vllm.utils.platform_utils import is_pin_memory_available

        model = self.model_runner.get_model()
        weight = next(p for name, p in model.named_parameters() if "o_proj" in name)
        found = dict(calls=dict(torch_npu.calls), reads=dict(torch_npu.reads))
        found |= dict(device=str(weight.device), dtype=str(weight.dtype))
        found |= dict(format=torch_npu.get_npu_format(weight), pinned=is_pin_memory_available())
        torch_npu.calls.clear()
        torch_npu.reads.clear()
        return found

    def probe_collectives(self):
        from vllm.distributed import get_tp_group

        group = get_tp_group()
        sent, summed = (torch.tensor([2**40 + self.rank], device=self.device) for _ in range(2))
        largest = summed.clone()
        work = torch.distributed.all_reduce(
            largest, torch.distributed.ReduceOp.MAX, group.device_group, async_op=True
        )
        work.wait()
        found = group.broadcast(sent, src=1), group.all_reduce(summed), largest
        return [tensor.item() for tensor in found]
