"""What the worker does to vLLM's model runner: start-up checks, warm-up, and stand-ins for CUDA."""
