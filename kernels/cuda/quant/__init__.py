"""Quantizing to GGUF blocks, and back."""
