"""A coarse picture of where in an output the wrong elements lie, small enough for a result file."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from kernelgate.tiled import Shape

SHADES = 9
_MOST_CELLS = (32, 96)


class ErrorMap(TypedDict):
    """The output as a matrix, whose columns are its last axis, cut into cells of about one size."""

    output: str
    shape: list[int]
    axes: list[str]
    # A digit a cell: the ninths of it that are wrong, rounded up, so that a lone element shows.
    # No rows if the fault lies in the output as a whole, as a gain does.
    cells: list[str]


def error_map(output: str, shape: Shape, axes: Sequence[str], wrong: np.ndarray | None) -> ErrorMap:
    cells = [] if wrong is None else _cells(wrong.reshape(-1, shape[-1] if shape else 1))
    return {"output": output, "shape": list(shape), "axes": list(axes), "cells": cells}


def _cells(wrong: np.ndarray) -> list[str]:
    rows, columns = (
        np.linspace(0, size, min(size, most) + 1, dtype=int)
        for size, most in zip(wrong.shape, _MOST_CELLS, strict=True)
    )
    bands = np.array([band.sum(axis=0) for band in np.split(wrong, rows[1:-1])])
    counts = np.add.reduceat(bands, columns[:-1], axis=1)
    shades = -(-SHADES * counts // np.outer(np.diff(rows), np.diff(columns)))
    return ["".join(map(str, row)) for row in shades.tolist()]
