"""Packed formats of weights, for the references."""
