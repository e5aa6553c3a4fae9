"""The generator's commands."""

import sys
from pathlib import Path

import click

from kernelgate.commands import PATH, ops_option, paths_argument
from kernelgate.errors import GateError


@click.command()
@click.argument("families", nargs=-1, metavar="[FAMILY]...")
@click.option(
    "-o", "folder", type=PATH, default="vectors", show_default=True, help="The folder to write to."
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    metavar="N",
    help="Draws other random inputs.",
)
@click.option(
    "--shape",
    "specs",
    multiple=True,
    metavar="SPEC",
    help="One family's hazards at a shape, such as 7x769,dtype=bf16. May be repeated.",
)
@click.option(
    "--hf-config", type=PATH, help="A model's kernels, from its config.json or its name on the hub."
)
@click.option(
    "--gguf", type=PATH, help="A model's kernels, from a GGUF file's tensors and metadata."
)
@click.option("--safetensors", type=PATH, help="The products or act, on a checkpoint's layers.")
@click.option(
    "--hf-model", metavar="NAME_OR_FOLDER", help="Run a model, and record its real activations."
)
@click.option("--prompt", metavar="TEXT", help="What --hf-model is given. It is not stored.")
@ops_option
def gen(
    families: tuple[str, ...],
    folder: Path,
    seed: int,
    specs: tuple[str, ...],
    ops: tuple[Path, ...],
    hf_model: str | None,
    prompt: str | None,
    **files: Path | None,
) -> None:
    """Write vector files: FAMILY.h5 for each family, or for all; from a model, for those it has."""
    from .build import generate
    from .sources import from_config, from_gguf, from_model, from_safetensors, from_shape

    if bool(specs) + sum(one is not None for one in (hf_model, *files.values())) > 1:
        raise GateError(
            "give only one of --shape, --hf-config, --hf-model, --gguf and --safetensors"
        )
    if prompt is not None and hf_model is None:
        raise GateError("--prompt goes with --hf-model")
    if ops and (hf_model or any(files.values())):
        raise GateError("--ops goes with --shape, but not with a model's files")
    source = from_shape.read(families, specs, ops) if specs else None
    if hf_model is not None:
        source = from_model.read(hf_model, prompt)
    readers = {"hf_config": from_config, "gguf": from_gguf, "safetensors": from_safetensors}
    for option, path in files.items():
        if path is not None:
            source = readers[option].read(path)
    generate(families, folder, seed, source, ops, [path for path in files.values() if path])


@click.command()
@paths_argument
@click.option(
    "--allclose",
    is_flag=True,
    help="For comparison, judge by allclose(1e-2, 1e-2) on normal random inputs instead.",
)
@ops_option
def audit(paths: tuple[Path, ...], allclose: bool, ops: tuple[Path, ...]) -> None:
    """Run the known mistakes and correct variants against vector files. Needs no GPU.

    Exit 1: a mistake survives, or a variant fails or never runs.
    """
    from .audit.audit import audit

    sys.exit(audit(paths, allclose, ops))


@click.command("import")
@click.argument("file", type=PATH)
@click.option("-o", "target", type=PATH, required=True, help="The vector file to write.")
def import_(file: Path, target: Path) -> None:
    """Make a vector file from FILE, an act_vectors.bin.

    Exit 1: it is written, but a stored y disagrees with the reference.
    """
    from .sources.act_bin import import_act_bin

    sys.exit(import_act_bin(file, target))


COMMANDS = (gen, audit, import_)
