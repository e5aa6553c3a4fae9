"""The commands that look into vector files, and the arguments that all commands share."""

import sys
from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)

paths_argument = click.argument("paths", nargs=-1, required=True, type=PATH)
ops_option = click.option(
    "--ops", multiple=True, type=PATH, metavar="FILE.py", help="Your own operations; repeatable."
)


@click.command()
@click.argument("path", type=PATH, required=False)
@click.argument("case", required=False)
@ops_option
def show(path: Path | None, case: str | None, ops: tuple[Path, ...]) -> None:
    """List the cases in PATH (a file or a folder), or describe those that match CASE.

    Without a PATH, list the operations.
    """
    import kernelgate.show

    if path is None:
        kernelgate.show.list_operations(ops)
    else:
        kernelgate.show.show(path, case)


@click.command()
@paths_argument
def verify(paths: tuple[Path, ...]) -> None:
    """Check that vector files are whole."""
    import kernelgate.show

    kernelgate.show.verify(paths)


@click.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
def diff(old: Path, new: Path) -> None:
    """List the cases that differ between two vector files, or two folders.

    Exit 0: they mean the same, whatever their last bits. Exit 1: they do not.
    """
    import kernelgate.diff

    sys.exit(kernelgate.diff.diff(old, new))


COMMANDS = (show, verify, diff)
