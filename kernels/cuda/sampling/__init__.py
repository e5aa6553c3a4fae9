"""Top-k, top-p and min-p, and the draw."""
