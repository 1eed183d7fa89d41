"""Several workers: the device communicator, their placement, and their agreement on kernels."""
