"""Where vectors come from besides the default cases: a typed shape, or a model's files."""
