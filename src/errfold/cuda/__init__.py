"""Loading, aggregating and sorting arrays on an NVIDIA GPU, without copying them to the host."""
