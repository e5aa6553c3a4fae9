"""The parent's side of the workers: processes, deadlines and restarts."""
