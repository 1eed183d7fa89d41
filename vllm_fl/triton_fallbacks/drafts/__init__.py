"""Twins for speculative decoding."""
