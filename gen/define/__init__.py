"""What an operation is made of: its formula, axes, bounds and cases."""
