"""Torch fallbacks for the Triton kernels of vLLM's model runners.

A fallback writes what its kernel writes. It never reads a value back from a device, since that
would sync: ragged work is done over a whole buffer, under a mask.

Where a fallback's patch is not in effect, vLLM's own kernel runs through ``interpreter``.
"""
