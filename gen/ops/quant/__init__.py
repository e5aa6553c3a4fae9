"""GGUF's block codecs."""
