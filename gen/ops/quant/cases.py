"""The inputs and cases of quantize."""

from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F32, cast

from ...define.draws import Draws
from ...define.operation import Draft
from ...formats.gguf import row_bytes
from .dequantize import POPULAR_AND_TALL, QuantGeometry

QTYPES = ("q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "q8_K", "q8_0")

Values = Callable[[Draws, tuple[int, int]], np.ndarray]


def _uniform(low: float, high: float) -> Values:
    return lambda draw, shape: draw.uniform("x", shape, low, high)


def _normal(scale: float) -> Values:
    return lambda draw, shape: scale * draw.normal("x", shape)


def _heavy_tails(draw: Draws, shape: tuple[int, int]) -> np.ndarray:
    return draw.normal("x", shape) * draw.normal("size", shape)


def _sizes(span: int, low: int, high: int) -> Values:
    def values(draw: Draws, shape: tuple[int, int]) -> np.ndarray:
        exponents = draw.integers("size", (shape[0], shape[1] // span), low, high)
        return np.ldexp(draw.normal("x", shape), np.repeat(exponents, span, axis=1))

    return values


def _outliers(draw: Draws, shape: tuple[int, int]) -> np.ndarray:
    """Each block has its peak at another value, the last among them, and half are negative."""
    x = draw.normal("x", shape).reshape(-1, 256)
    block = np.arange(len(x))
    x[block, (255 - 3 * block) % 256] = np.where(block % 2, 20, -20)
    return x.reshape(shape)


def _degenerate(draw: Draws, shape: tuple[int, int]) -> np.ndarray:
    x = draw.normal("x", shape).reshape(-1, 256)
    x[0::8], x[2::8, 32:96], x[4::8] = 0, 0, x[4::8, :1]
    x[6::16, :-1], x[14::16, :32] = 0, -np.abs(x[14::16, :1])
    return x.reshape(shape)


def _vanishing(draw: Draws, shape: tuple[int, int]) -> np.ndarray:
    exponents = np.resize([0, -20, -30, -45, -64, -100, -125], (shape[0], 1))
    return np.ldexp(draw.signs("sign", shape) * draw.uniform("x", shape, 1, 2), exponents)


DISTRIBUTIONS: dict[str, tuple[str, Values]] = {
    "uniform-0.01": ("Small values, whose d is an f16 subnormal.", _uniform(-0.01, 0.01)),
    "uniform-1": ("The plain round trip.", _uniform(-1, 1)),
    "uniform-100": ("Large values: limits follow the scale.", _uniform(-100, 100)),
    "normal": ("Weights as a model has them, where a search gains most.", _normal(0.05)),
    "heavy-tails": ("Most values lie far below their group's peak.", _heavy_tails),
    "positive": ("The stored minimum is subtracted, and cannot be negative.", _uniform(0.5, 1)),
    "negative": ("The peak and the maximum are both negative.", _uniform(-1, -0.5)),
    "group-sizes": ("Each group has its own scale, down to the smallest.", _sizes(32, -5, 0)),
    "block-sizes": ("Each block has its own d.", _sizes(256, -4, 10)),
    "outliers": ("A block's peak may be anywhere, and negative.", _outliers),
    "degenerate": ("Zero, constant and one-value blocks must not divide by zero.", _degenerate),
    "vanishing": ("d underflows, and the reciprocal of a scale overflows.", _vanishing),
    "huge": ("Values past f16's range, whose d still fits it.", _normal(1e5)),
}
_SHAPES = {
    "popular": ("The widths of popular models may have kernels of their own.", _heavy_tails),
    "many-rows": ("One row more than a counter or a grid's axis holds.", _heavy_tails),
}


def draft(qtype: str, name: str, rows: int, cols: int, hazard: str | None = None) -> Draft:
    """A big case stores 7 rows and repeats them. It is timed, unless its shape is its hazard."""
    big, (own_hazard, values) = rows * cols > 1 << 17, (DISTRIBUTIONS | _SHAPES)[name]
    stored = min(rows, 7) if big else rows
    scope = f"quantize/{name}/{stored}x{cols}"
    return Draft(
        f"quantize/{qtype}/{name}/{rows}x{cols}",
        hazard or own_hazard,
        lambda draw: {"x": cast(values(draw.shared(scope), (stored, cols)), F32)},
        {"qtype": qtype},
        repeated={"x": (rows, cols), "q": (rows, row_bytes(qtype, cols))},
        flops=rows * cols if big and name not in _SHAPES else None,
    )


def drafts() -> Iterator[Draft]:
    for qtype in QTYPES:
        for name in DISTRIBUTIONS:
            yield draft(qtype, name, 128 if name == "normal" else 32, 1024)
        hazard = "Block counts that fill no whole warp, and rows that start at odd addresses."
        for rows, blocks in (1, 1), (3, 7), (37, 3):
            yield draft(qtype, "normal", rows, blocks * ggml.block_shape(qtype)[0], hazard)
        yield draft(qtype, "normal", 1031, 2048, "Many waves of blocks.")
    for qtype, name in zip(cycle(QTYPES), DISTRIBUTIONS):  # each in a few long rows, with a tail
        yield draft(qtype, name, 3, 33 * 256)
    yield from (draft(*case) for case in POPULAR_AND_TALL)


def at_shape(g: QuantGeometry) -> Iterator[Draft]:
    unfit = ("block-sizes", "outliers", "degenerate") if g.cols % 256 else ()
    for qtype in QTYPES:
        if g.qtype in (None, qtype) and g.cols % ggml.block_shape(qtype)[0] == 0:
            names = (name for name in DISTRIBUTIONS if name not in unfit)
            yield from (draft(qtype, name, g.rows, g.cols) for name in names)
