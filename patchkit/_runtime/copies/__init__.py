"""The copies of a patched name that ``from module import name`` left in other modules."""
