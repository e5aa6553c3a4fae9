"""The runner: launches kernels in a worker process, guards them and reports."""
