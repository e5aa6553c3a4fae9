"""Products with GGUF weights."""
