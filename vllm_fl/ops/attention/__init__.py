"""The operator ``attention``: a step's plan, the cache, the reference and the trial."""
