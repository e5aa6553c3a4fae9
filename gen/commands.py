"""The generator's commands."""

import sys
from pathlib import Path

import click

from kernelgate.commands import PATH, paths_argument


@click.command()
@click.argument("families", nargs=-1, metavar="[FAMILY]...")
@click.option("-o", "folder", type=PATH, default="vectors", show_default=True, help="Where to.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, metavar="N")
def gen(families: tuple[str, ...], folder: Path, seed: int) -> None:
    """Write vector files: FAMILY.h5 for each family, or for all."""
    from kernelgate.gen.build import generate

    generate(families, folder, seed)


@click.command()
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


COMMANDS = (gen, audit)
