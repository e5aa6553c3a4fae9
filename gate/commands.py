"""The commands that look into vector files, and the arguments that all commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)

paths_argument = click.argument("paths", nargs=-1, required=True, type=PATH)


@click.command()
@click.argument("file", type=PATH)
@click.argument("case", required=False)
def show(file: Path, case: str | None) -> None:
    """List the cases in FILE, or describe those that match CASE."""
    import kernelgate.show

    kernelgate.show.show(file, case)


@click.command()
@paths_argument
def verify(paths: tuple[Path, ...]) -> None:
    """Check that vector files are whole."""
    import kernelgate.show

    kernelgate.show.verify(paths)


COMMANDS = (show, verify)
