"""Judges what a plugin does with the host's classes and functions, once it has imported them."""
