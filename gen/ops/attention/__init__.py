"""Attention and the KV cache. docs/attention.md has the contracts and the derivations."""
