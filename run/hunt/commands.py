"""The `hunt` command."""

import math
import sys
from pathlib import Path
from typing import Any

import click

from kernelgate.commands import PATH
from kernelgate.errors import GateError

from ..commands import TakesProgram, run, run_options

_AS_IN_RUN = (
    "impl", "ops", "stop_at_failure", "json_path", "junit_path", "html_path", "shard",
    "known_failures", "profiles", "promises", "stress", "workers", "device", "timeout",
)  # fmt: skip
_USUAL_SECONDS = 60


@click.command(cls=TakesProgram, params=[one for one in run.params if one.name in _AS_IN_RUN])
@click.argument("names", nargs=-1, metavar="[OP]...")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    metavar="S",
    help=f"How long to hunt.  [default: {_USUAL_SECONDS}, or until --cases]",
)
@click.option("--cases", type=click.IntRange(1), metavar="N", help="Stop after so many cases.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    metavar="N",
    help="Draws other cases.",
)
@click.option(
    "-o", "folder", type=PATH, default="finds", show_default=True, help="Where failing cases go."
)
def hunt(
    names: tuple[str, ...],
    seconds: float | None,
    cases: int | None,
    seed: int,
    folder: Path,
    **given: Any,
) -> None:
    """Try kernels on new cases of each OP, or of all that they implement. Shrink those that fail.

    Each find says where it fails, and becomes a vector file for `gate run`.
    """
    if seconds is not None and math.isnan(seconds):  # no range excludes it
        raise GateError("--seconds: nan is no number of seconds")
    from ..pool.runners import open_runner

    options = run_options(**given)
    with open_runner(options) as runner:
        from .hunt import Terms, run_hunt

        limits = seconds or (math.inf if cases else _USUAL_SECONDS), cases or math.inf
        status = run_hunt(options, Terms(names, *limits, seed, folder), runner)
    sys.exit(status)


COMMANDS = (hunt,)
