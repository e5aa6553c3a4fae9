"""The `gate` command. Only this module knows both the generator and the runner.

Each command imports what it needs when it is called, so that `gate --help` stays quick.
"""

import signal
import sys
import traceback
from typing import Any

import click

import kernelgate.commands
import kernelgate.gen.commands
import kernelgate.run.commands
from kernelgate import GateError, __version__
from kernelgate.terminal import printable


def _load_diagnose() -> Any:
    """The runner names known mistakes through this function of the generator's."""
    from kernelgate.gen.diagnose import diagnose

    return diagnose


@click.group(
    commands=[
        *kernelgate.commands.COMMANDS,
        *kernelgate.gen.commands.COMMANDS,
        *kernelgate.run.commands.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "obj": _load_diagnose},
)
@click.version_option(__version__, prog_name="kernelgate")
def gate() -> None:
    """Check LLM kernels against golden vectors.

    \b
    Exit 0: something passed and nothing failed.
    Exit 1: a kernel failed, raised, crashed or hung.
    Exit 2: the gate could not do its job.
    """


def main() -> None:
    # As exceptions, these signals run the clean-up of workers and partial files.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        gate(prog_name="gate")
    except GateError as error:
        lines = [f"gate: {error}", *getattr(error, "__notes__", ())]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # Python's own 1 would blame the kernel


if __name__ == "__main__":
    main()
