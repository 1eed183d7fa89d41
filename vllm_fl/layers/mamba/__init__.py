"""Layers with a recurrent state in place of a KV cache: Mamba, linear attention, short
convolutions.
"""
