"""The version of both builds. A test holds the root's ``pyproject.toml`` to it."""

VERSION = "0.2.0"
