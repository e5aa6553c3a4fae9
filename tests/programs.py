"""Builds the examples, with or without a one-line fault."""

import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
INCLUDE = f"-I{files('kernelgate.run.programs').joinpath('kernelgate.h').parent}"
CC = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", INCLUDE]


def examples_with(folder, name=None, right="", wrong=""):
    """A copy of the examples, where `wrong` stands for `right` in one file."""
    copy = shutil.copytree(EXAMPLES, folder / "examples")
    if name:
        text = (copy / name).read_text()
        assert text.count(right) == 1, right
        (copy / name).write_text(text.replace(right, wrong))
    return copy


def compiled(source, *flags):
    compiler = ["nvcc", "-arch=native", INCLUDE] if source.suffix == ".cu" else CC
    program = source.with_suffix("")
    subprocess.run([*compiler, *flags, source, "-o", program, "-lm"], check=True)
    return program


def c_example(folder, right="", wrong=""):
    return compiled(examples_with(folder, right and "rmsnorm.c", right, wrong) / "rmsnorm.c")
