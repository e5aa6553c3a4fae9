"""The `gate` command. Only this module knows both the generator and the runner.

Each command imports what it needs when it is called, so that `gate --help` stays quick.
"""

import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from kernelgate import GateError, __version__
from kernelgate.run.options import DEFAULT_TIMEOUT_SECONDS, Options
from kernelgate.terminal import printable

PATH = click.Path(path_type=Path, readable=False)

paths_argument = click.argument("paths", nargs=-1, required=True, type=PATH)
select_option = click.option(
    "-k", "patterns", multiple=True, metavar="GLOB", help="Only cases whose id matches; repeatable."
)
json_option = click.option("--json", "json_path", type=PATH, help="Write the results here.")
device_option = click.option(
    "--device", type=click.IntRange(0), metavar="N", help="Which GPU to use.  [default: the first]"
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=DEFAULT_TIMEOUT_SECONDS,
    show_default=True,
    metavar="S",
    help="Seconds that one case may take, compiling included.",
)
IMPL_HELP = "The bundled CUDA or NumPy kernels, or your own file."
IMPL_METAVAR = "cuda|cpu|FILE.py"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kernelgate")
def gate() -> None:
    """Check LLM kernels against golden vectors.

    \b
    Exit 0: something passed and nothing failed.
    Exit 1: a kernel failed, raised, crashed or hung.
    Exit 2: the gate could not do its job.
    """


@gate.command()
@click.argument("families", nargs=-1, metavar="[FAMILY]...")
@click.option("-o", "folder", type=PATH, default="vectors", show_default=True, help="Where to.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, metavar="N")
def gen(families: tuple[str, ...], folder: Path, seed: int) -> None:
    """Write vector files: FAMILY.h5 for each family, or for all."""
    from kernelgate.gen.build import generate

    generate(families, folder, seed)


@gate.command()
@paths_argument
@click.option("--impl", default="cuda", show_default=True, metavar=IMPL_METAVAR, help=IMPL_HELP)
@select_option
@click.option("-x", "stop_at_failure", is_flag=True, help="Stop at the first failure.")
@json_option
@click.option("--strict", is_flag=True, help="Fail if any case is skipped.")
@click.option("--stress", is_flag=True, help="Add the slow guards: races, streams, huge sizes.")
@click.option(
    "--known-failures",
    type=PATH,
    metavar="FILE",
    help="Lines of 'GLOB  reason': these cases may fail, and are counted apart.",
)
@device_option
@timeout_option
def run(**options: Any) -> None:
    """Launch kernels on the cases in PATHS (files or folders), and give each case a verdict."""
    from kernelgate.gen.diagnose import diagnose
    from kernelgate.run.session import run_gate

    sys.exit(run_gate(Options(**options), diagnose))


@gate.command()
@paths_argument
@click.option(
    "--impl",
    "impls",
    multiple=True,
    default=["cuda"],
    show_default=True,
    metavar=IMPL_METAVAR,
    help=f"{IMPL_HELP} Repeat it to compare.",
)
@select_option
@json_option
@device_option
@timeout_option
def bench(impls: tuple[str, ...], **options: Any) -> None:
    """Check kernels, then time them on the model-sized cases, or on those that -k selects."""
    from kernelgate.run.bench import run_bench

    sys.exit(run_bench([Options(impl=impl, **options) for impl in impls]))


@gate.command()
@click.argument("file", type=PATH)
@click.argument("case", required=False)
def show(file: Path, case: str | None) -> None:
    """List the cases in FILE, or describe those that match CASE."""
    import kernelgate.show

    kernelgate.show.show(file, case)


@gate.command()
@paths_argument
def verify(paths: tuple[Path, ...]) -> None:
    """Check that vector files are whole."""
    import kernelgate.show

    kernelgate.show.verify(paths)


@gate.command()
@paths_argument
@click.option(
    "--allclose",
    is_flag=True,
    help="For comparison, judge by allclose(1e-2, 1e-2) on normal random inputs instead.",
)
def audit(paths: tuple[Path, ...], allclose: bool) -> None:
    """Run the known mistakes and correct variants against vector files. Needs no GPU.

    Exit 1: a mistake survives, or a variant fails or never runs.
    """
    import kernelgate.gen.audit

    sys.exit(kernelgate.gen.audit.audit(paths, allclose))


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
