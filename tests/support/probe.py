"""A worker extension through which tests look inside a live worker."""

import inspect
from functools import partial

import torch


class Probe:
    def probe_patches(self):
        from vllm_fl import _patching

        reports = [engine.report() for engine in _patching._engines.values()]
        return {entry.id: str(entry.status) for report in reports for entry in report}

    def probe_attention(self):
        from vllm_fl.compat.layers import AttentionImpl

        def shape(function):
            parameters = inspect.signature(function).parameters.values()
            return [f"{p.name} {p.kind} {p.default}" for p in parameters]

        return {
            name: {
                "backend": type(layer.impl).__name__,
                "opaque": not layer.use_direct_call,
                "same_signature": shape(type(layer.impl).forward) == shape(AttentionImpl.forward),
            }
            for name, layer in self.vllm_config.compilation_config.static_forward_context.items()
            if hasattr(layer, "impl")
        }

    def probe_cpu_kernels(self):
        """Whether every layer has decoded with our kernel, and whether both matmuls build."""
        from vllm_fl.devices.cpu import jit as cpu

        layers = self.vllm_config.compilation_config.static_forward_context.values()
        decoded = {
            "scoring" in vars(layer.impl._heads) for layer in layers if hasattr(layer, "impl")
        }
        built = (bool(cpu.load(name, torch.float32, 0, False)) for name in ("gemv", "gemm"))
        return [decoded == {True}, *built]

    def probe_dtypes(self):
        """The dtypes of the model's matrices."""
        return sorted(
            {str(p.dtype) for p in self.model_runner.get_model().parameters() if p.ndim > 1}
        )

    def probe_graphs(self):
        return len(getattr(vars(self.model_runner.get_model()).get("fl_replayer"), "graphs", ()))

    def probe_load(self, folder, moved):
        """``moved`` first gives each weight other memory, as some trainers' extensions do."""
        from safetensors.torch import load_file

        model = self.model_runner.get_model()
        for parameter in model.parameters() if moved else ():
            parameter.data = parameter.data.clone()
        model.load_weights(load_file(f"{folder}/model.safetensors").items())

    def probe_steer(self, how):
        """Makes the first MLP give zeros, or undoes that. ``calls`` counts its steps."""
        layer = next(x for x in self.model_runner.get_model().modules() if hasattr(x, "mlp"))

        def zeros(x):
            self.calls += 1
            return x * 0

        self.calls = 0
        if how == "hook":
            self.undo = layer.mlp.register_forward_hook(lambda _, inputs, y: zeros(y)).remove
        elif how == "layer":
            self.undo, layer.mlp = partial(setattr, layer, "mlp", layer.mlp), torch.nn.Identity()
            layer.mlp.forward = zeros
        else:
            self.undo()

    def probe_calls(self):
        return self.calls

    def probe_operators(self):
        return self.fl_operators.manager.as_json()["operators"]

    def probe_compile_key(self):
        from vllm import envs

        return envs.compile_factors()["VLLM_FL_COMPILE_KEY"]

    def probe_threads(self):
        return torch.get_num_threads()
