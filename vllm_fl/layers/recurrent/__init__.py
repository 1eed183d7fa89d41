"""Layers that keep a state for each request in place of keys: linear attention, Mamba and kin."""
