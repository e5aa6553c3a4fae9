"""CUDA kernels with thin CuPy launchers."""
