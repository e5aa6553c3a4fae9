"""`gate report`, and the options of `gate run` that lead to it."""

import gc
import re
import sys
from pathlib import Path

import click

from kernelgate.commands import PATH

from .targets import WritesReports


def _shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


shard_option = click.option(
    "--shard",
    default="1/1",
    callback=_shard,
    metavar="I/N",
    help="Run part I of N parts of equal cost, for `gate report` to merge.",
)
junit_option = click.option("--junit", "junit_path", type=PATH, help="Write JUnit XML here.")
html_option = click.option("--html", "html_path", type=PATH, help="Write a web page here.")


@click.command(cls=WritesReports)
@click.argument("results", nargs=-1, required=True, type=PATH, metavar="RESULT.json...")
@junit_option
@html_option
def report(results: tuple[Path, ...], junit_path: Path | None, html_path: Path | None) -> None:
    """Merge the --json results of shards and hosts into one table of operation by GPU.

    Exit 2: a shard is missing, repeated, incomplete or from another run.
    """
    from .write import report_on

    gc.disable()  # it makes many objects and no garbage, so collecting only costs time
    sys.exit(report_on(results, junit_path, html_path))
