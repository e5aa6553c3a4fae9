"""Compiles and launches the kernels of every family."""
