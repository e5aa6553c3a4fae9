"""Float32 NumPy kernels: the real gate, on a machine without a GPU."""
