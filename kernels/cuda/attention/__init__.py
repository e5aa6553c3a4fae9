"""Attention and the KV cache. plan.py chooses among portable.cu, hopper.cu and plain.cu."""
