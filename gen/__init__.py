"""The generator: one file per operation, with its reference, bounds and cases."""
