"""Files on disk: trees of Python source, the cache, and the lock file."""
