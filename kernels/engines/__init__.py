"""Adapters that put an installed engine through the gate: `--impl torch`, and so on.

An adapter calls the engine's own entry points. It changes layouts and bases, and computes nothing.
"""
