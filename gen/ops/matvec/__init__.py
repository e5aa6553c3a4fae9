"""Products with weights in GGUF blocks."""
