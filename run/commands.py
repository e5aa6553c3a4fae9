"""The runner's commands."""

import sys
from collections.abc import Callable
from typing import Any

import click

from kernelgate.commands import PATH, paths_argument
from kernelgate.run.options import DEFAULT_TIMEOUT_SECONDS, Options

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


@click.command()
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
@click.pass_obj
def run(load_diagnose: Callable[[], Any], /, **options: Any) -> None:
    """Launch kernels on the cases in PATHS (files or folders), and give each case a verdict."""
    from kernelgate.run.session import run_gate

    sys.exit(run_gate(Options(**options), load_diagnose()))


@click.command()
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


COMMANDS = (run, bench)
