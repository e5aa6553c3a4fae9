"""The small steps between the large kernels."""
