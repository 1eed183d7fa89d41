"""Sleep mode without vLLM's compiled allocator."""
