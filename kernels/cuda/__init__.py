"""CUDA kernels with thin CuPy launchers: a folder for each family, over runtime/ and include/."""


def notes() -> list[str]:
    """For the run's header."""
    from .runtime.launch import why_portable  # the plans can be imported without CuPy

    return [reason] if (reason := why_portable()) else []
