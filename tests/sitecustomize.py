"""For each process that a test starts: collecting garbage takes a sixth of importing vLLM."""

import gc

gc.set_threshold(50_000)
