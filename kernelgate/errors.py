"""The exceptions that users meet."""


class GateError(Exception):
    """The gate could not do its job. The command prints the message and exits with 2."""


class Stopped(SystemExit):
    """A signal ends the command. As an exception, it cleans up workers and partial files."""


class Unsupported(Exception):
    """Raised by a kernel to skip a case; the message is the reason."""


class OutsideDomain(Unsupported):
    """A skip that is by design, as those that a kernel's `takes` asks for."""


class Mismatch(AssertionError):
    """Raised by `Case.check` when outputs break a rule."""
