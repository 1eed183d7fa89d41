"""The probe, with what CUDA itself says about a worker."""

import torch

from support.probe import Probe


class GPUProbe(Probe):
    def probe_devices(self):
        from vllm.distributed import get_tp_group

        weight = next(self.model_runner.get_model().parameters())
        return [str(owner.device) for owner in (self, get_tp_group(), weight)]

    def probe_card(self):
        card = torch.cuda.get_device_properties(self.device)
        return [card.name, f"GPU-{card.uuid}"]
