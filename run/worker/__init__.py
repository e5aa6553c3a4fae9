"""The child's side: it loads the kernels, and launches them under guards."""
