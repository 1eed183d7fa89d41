"""A worker extension that reads the ledger of the stand-in for CANN."""

import torch
from safetensors.torch import load_file

from cann import ledger
from support import fractal
from support.probe import Probe


class NPUProbe(Probe):
    def probe_npu(self):
        from vllm.distributed import get_tp_group
        from vllm.utils.platform_utils import is_pin_memory_available

        weights = dict(self.model_runner.get_model().named_parameters())
        weight = next(value for name, value in weights.items() if "o_proj" in name)
        return dict(
            devices=[str(weight.device), str(get_tp_group().device)],
            dtype=str(weight.dtype),
            fractal=list(fractal.before_the_call),
            pinned=is_pin_memory_available(),
        )

    def probe_load(self, folder):
        """As the worker extension of an RLHF trainer does."""
        model = self.model_runner.get_model()
        for weight in load_file(f"{folder}/model.safetensors").items():
            model.load_weights([weight])
        weight = next(model.model.layers[0].self_attn.o_proj.parameters()).data
        weight[16:32].copy_(weight.cpu()[16:32])  # some write a slice by themselves

    def probe_uses(self):
        """What the device did since the last call."""
        found = [tuple(use) for use in ledger.recent]
        ledger.recent.clear()
        return found

    def probe_launches(self):
        """How often the host has called on CANN since the last call, by function."""
        found = dict(ledger.launches)
        ledger.launches.clear()
        return found

    def probe_move(self):
        """Gives a weight new memory, and its old memory other contents."""
        weight = self.model_runner.get_model().model.layers[0].self_attn.o_proj.weight
        self.probe_kept, weight.data = weight.data, weight.data.clone()
        self.probe_kept.zero_()

    def probe_hook(self, is_on):
        """Watches a layer of the first rank only. Gives how often it has run."""
        if self.rank:
            return None
        if not is_on:
            self.probe_handle.remove()
            return len(self.probe_seen)
        seen = self.probe_seen = []
        layer = self.model_runner.get_model().model.layers[0]
        self.probe_handle = layer.register_forward_hook(lambda *_: seen.append(None))
        return 0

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
