"""The `gate` command. Only this module knows both the generator and the runner.

Each command imports what it needs when it is called, so that `gate --help` stays quick.
"""

import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import click

import kernelgate.commands
import kernelgate.gen.commands
import kernelgate.run.commands
from kernelgate import GateError, __version__
from kernelgate.commands import PATH
from kernelgate.run.commands import promise_option, select_option
from kernelgate.run.options import Options
from kernelgate.terminal import printable

if TYPE_CHECKING:
    from kernelgate.run.catalog import Catalog


def load_catalog() -> "Catalog":
    from kernelgate.gen.build import operations
    from kernelgate.gen.diagnose import diagnose
    from kernelgate.run.catalog import Catalog

    return Catalog(diagnose, operations)


@click.command()
@click.argument("file", type=PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["raw", "safetensors", "act-bin"]),
    default="raw",
    show_default=True,
)
@click.option("-o", "target", type=PATH, required=True, help="A new folder; for act-bin, a file.")
@select_option
@promise_option
def export(file: Path, form: str, target: Path, patterns: list[str], promises: list[str]) -> None:
    """Write the cases of FILE for a host without Python. `gate check` judges its outputs."""
    from kernelgate.gen.act_bin import export_act_bin
    from kernelgate.run.export import export_folders
    from kernelgate.run.plan import selected

    options = Options([file], patterns=patterns, promises=promises)
    if form != "act-bin":
        export_folders(options, target, as_safetensors=form == "safetensors")
    elif promises:
        raise GateError("act-bin has no place for --promise; raw and safetensors do")
    else:
        _refuse_overwriting(file, target)
        with selected(options) as selection:
            export_act_bin(selection, target)


@click.command("import")
@click.argument("file", type=PATH)
@click.option("-o", "target", type=PATH, required=True, help="The vector file to write.")
def import_(file: Path, target: Path) -> None:
    """Make a vector file from FILE, an act_vectors.bin.

    Exit 1: it is written, but a stored y disagrees with the reference.
    """
    from kernelgate.gen.act_bin import import_act_bin

    _refuse_overwriting(file, target)
    sys.exit(import_act_bin(file, target))


def _refuse_overwriting(source: Path, target: Path) -> None:
    if source.resolve() == target.resolve():
        raise GateError(f"{target}: -o would overwrite the file that is read")


@click.group(
    commands=[
        *kernelgate.commands.COMMANDS,
        *kernelgate.gen.commands.COMMANDS,
        *kernelgate.run.commands.COMMANDS,
        export,
        import_,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "obj": load_catalog},
)
@click.version_option(__version__, prog_name="kernelgate")
def gate() -> None:
    """Check LLM kernels against golden vectors.

    \b
    Exit 0: something passed and nothing failed.
    Exit 1: a kernel failed, raised, crashed or hung.
    Exit 2: the gate could not do its job.
    """


def _exit_anyway(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exit that a signal raises inside a finalizer, and h5py runs many of those."""
    if isinstance(stop := unraisable.exc_value, SystemExit):
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(stop.code))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    # As exceptions, these signals run the clean-up of workers and partial files.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.unraisablehook = _exit_anyway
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
