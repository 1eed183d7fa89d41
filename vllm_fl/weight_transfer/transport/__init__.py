"""The transports that carry the weights' bytes. The trainer and the workers both use them."""
