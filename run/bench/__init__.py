"""`gate bench`."""
