"""The layers that vLLM is given. They call the kernels that the dispatcher chose."""
