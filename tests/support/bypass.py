"""A worker extension that updates the model by itself, in the two steps that SkyRL's takes."""

import torch

from support.probe import Probe


class Bypass(Probe):
    def open_reload(self, *names):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import initialize_layerwise_reload

        model = self.model_runner.get_model()
        zeros = [(name, torch.zeros_like(model.get_parameter(name))) for name in names]
        with set_current_vllm_config(self.vllm_config), torch.device(self.device):
            initialize_layerwise_reload(model)
            model.load_weights(zeros)

    def open_reload_in_place(self):
        from vllm.model_executor.model_loader.reload import start_reload

        start_reload(self.model_runner.get_model())

    def receive(self, update_info):
        engine, model = self.weight_transfer_engine, self.model_runner.get_model()
        engine.receive_weights(engine.parse_update_info(update_info), model.load_weights)

    def echo(self, word):
        return word
