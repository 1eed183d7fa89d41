"""Layers with a recurrent state instead of a KV cache: Mamba, linear attention, short conv."""
