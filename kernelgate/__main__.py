"""The `gate` command.

Each command imports what it needs when it is called, so that `gate --help` stays quick.
"""

import io
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module

import click

from kernelgate import GateError, __version__
from kernelgate.errors import Stopped
from kernelgate.terminal import discard_output, printable

# By name: the two sides become subpackages only when they are installed.
_SIDES = ("kernelgate", "kernelgate.gen", "kernelgate.run", "kernelgate.run.hunt")


@click.group(
    commands=[one for side in _SIDES for one in import_module(f"{side}.commands").COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="kernelgate")
def gate() -> None:
    """Check LLM kernels against golden vectors.

    \b
    Exit 0: nothing failed, and each kernel passed a case.
    Exit 1: a kernel failed, raised, crashed or hung.
    Exit 2: the gate could not do its job.
    """


def _stop(signal_number: int, _frame: object = None) -> None:
    raise Stopped(128 + signal_number)


def _stop_anyway(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exit that a signal raises inside a finalizer, and h5py runs many of those."""
    if isinstance(stop := unraisable.exc_value, Stopped):
        signal.signal(signal.SIGALRM, lambda *_: _stop(stop.args[0] - 128))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    sys.unraisablehook = _stop_anyway
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, no text may end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        gate(prog_name="gate")
    except Stopped:
        with suppress(OSError):
            print("gate: stopped by a signal, before the end", file=sys.stderr)
        raise
    except (GateError, OSError) as error:
        _give_up(*map(printable, [f"gate: {error}", *getattr(error, "__notes__", ())]))
    except Exception:
        _give_up(traceback.format_exc())


def _give_up(*lines: str) -> None:
    """Exit with 2, even where nothing can be printed. Python's own 1 would blame the kernel."""
    with suppress(OSError):
        print(*lines, sep="\n", file=sys.stderr, flush=True)
    for stream in filter(None, [sys.stdout, sys.stderr]):
        try:
            stream.flush()
        except OSError:
            discard_output(stream)
    sys.exit(2)


if __name__ == "__main__":
    main()
