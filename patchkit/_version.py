VERSION = "0.2.0"
"""Of both builds. A test holds the root's ``pyproject.toml`` to it."""
