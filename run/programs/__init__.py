"""Kernels in other languages: the protocol, case folders and exports."""
