"""Tells what has become of each patch: in this process, and to ``patchkit status``."""
