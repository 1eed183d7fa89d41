"""The import system: learning that a module has run, asking about modules, and aliasing them."""
