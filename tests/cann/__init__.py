"""A stand-in for CANN, the libraries beneath torch_npu, so that the published wheel runs here.

torch_npu is untouched: its adapters choose each kernel, and decide shapes, dtypes, formats and
errors. What they then ask of CANN is computed on the CPU, held to ``operators.toml`` and noted in
the ledger. That says nothing of CANN's own numerics, of the order of streams, or of speed.

``CANN_SOC`` names the chip, as ``torch.npu.get_device_name()`` would. It claims to be CANN 9.1.0.
"""
