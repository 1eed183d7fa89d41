"""The model census: which of vLLM's architectures follow transformers on this plugin."""
