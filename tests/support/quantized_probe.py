"""A worker extension that weighs a quantized model."""

from support.probe import Probe


class QuantizedProbe(Probe):
    def probe_bytes(self):
        """Of every tensor that the decoder's layers or their methods hold."""
        import torch

        found = {}
        for name, layer in self.model_runner.get_model().named_modules():
            method = getattr(layer, "quant_method", None)
            if method is not None and ".layers." in name and not hasattr(layer, "kv_cache"):
                holders = (layer._parameters, layer._buffers, vars(layer), vars(method))
                held = [x for each in holders for x in each.values() if torch.is_tensor(x)]
                found |= {x.data_ptr(): x.untyped_storage().nbytes() for x in held}
        return sum(found.values())

    def probe_methods(self):
        layers = self.model_runner.get_model().named_modules()
        return {name: type(x.quant_method).__name__ for name, x in layers if name.endswith("_proj")}
