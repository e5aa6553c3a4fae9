"""The cases of the four products: each kind of values, on each path, with each type and option."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import product, starmap
from typing import Any, ClassVar, Protocol

from kernelgate.tiled import Shape

from ...define.operation import Arrays, Draft, Operation
from ...define.popular import MANY_ROWS
from ..crossing import Geometry, case_id, crossed, distinct, on_paths, settled, some
from ..layers import popular_layers
from .values import BANDED, VALUES, Kind, Values, for_a_shape

Options = Mapping[str, Any]
_PERIOD = 7 * 256  # of the codes along a long K
_LONG = 65792


class Layer(Geometry, Protocol):
    """A product's geometry."""

    op: ClassVar[str]
    multiples: ClassVar[tuple[int, int]]  # of which N and K must be, with some options

    @property
    def m(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def k(self) -> int: ...

    def params(self) -> dict[str, Any]: ...

    def shapes(self, m: int, n: int, period: int) -> dict[str, Shape]:
        """Of the inputs, with `period` terms of the weights' codes."""

    def columns(self, about: int) -> int:
        """How many outputs a tile of the weights may have."""

    def inputs(self, v: Values) -> Arrays: ...


KINDS = VALUES | {
    "banded": BANDED,
    "model": Kind("A layer of a real model: many waves of blocks, and long sums."),
    "rows": for_a_shape("Row counts on both sides of every tile height and dispatch threshold."),
    "tails": for_a_shape("N and K that fill no whole vector, tile or block of scales."),
    "large": for_a_shape("More tiles than one wave of the grid covers."),
    "many-rows": for_a_shape("One row or column more than a counter or a grid's axis holds."),
    "deep": for_a_shape("A K that is split, or that has more scales than are fetched at once."),
    "long": for_a_shape("More terms than a 16-bit index holds."),
    "popular": for_a_shape("A popular width may have a kernel of its own."),
}


def draft(layer: Layer, name: str, whole_k: bool = False) -> Draft:
    """A case stores a prime number of rows and of columns, and repeats them."""
    m, n, k, kind = layer.m, layer.n, layer.k, KINDS[name]
    is_long = k > 1 << 15 or name in ("popular", "deep")
    rows = min(m, 3 if is_long else 29 if kind.has_every_code and k <= 1024 else 13)
    about = 7 if is_long else 61 if k <= 1024 or name in ("model", "large") else 19
    columns, period = min(n, layer.columns(about)), k if whole_k or k <= 2048 else _PERIOD
    return Draft(
        case_id(layer.op, layer, name),
        kind.hazard,
        lambda draw: layer.inputs(Values(kind, draw, rows, columns, k, period)),
        layer.params(),
        repeated={**layer.shapes(m, n, k), "y": (m, n)},
        tiles=layer.shapes(rows, columns, period),
        flops=2 * m * n * k if name == "model" else None,
    )


def on_any_weights(layer: Layer) -> Iterator[Draft]:
    """The kinds that lie in the activations alone, so that a real layer may replace the weights."""
    kinds = ["model", "one-hot", *["banded"] * (layer.m > 1)]
    return (draft(*point, whole_k=True) for point in crossed(layer, kinds))


# Kernels choose a path by M: one row, a few, a tile of 16, up to 64, up to 256, prefill, and
# what lies between the last two.
_PATHS = ((1,), (4, 2, 3), (8, 16, 7, 12, 5), (32, 64, 17, 48, 33), (128, 65, 256, 129, 96, 200),
          (2048, 1030, 4096, 2049, 4100), (384, 640, 257, 1024, 512))  # fmt: skip
_ROWS = (2, 3, 6, 8, 9, 15, 16, 17, 24, 31, 32, 33, 49, 63, 64, 65, 127, 128, 129, 192, 255, 257,
         384, 512, 513, 1024, 1025, 8192)  # fmt: skip
# And by what divides N and K: nothing, 16 or 32, or 64. Each is a few (N, K), which take turns.
_TAILS = (((33, 161), (129, 769), (251, 1001), (137, 100)),
          ((144, 272), (400, 416), (48, 160), (208, 224)),
          ((192, 320), (320, 576), (576, 192), (64, 704)))  # fmt: skip
_SHORT = ((1, 1), (7, 3), (8, 32), (24, 96), (16, 16), (48, 80), (64, 64), (128, 64), (64, 128))
_LAYERS = ((14336, 4096), (2048, 7168))


def _fitted(geometry: Any, m: int, n: int, k: int) -> Layer:
    n, k = (math.ceil(size / of) * of for size, of in zip((n, k), geometry.multiples, strict=True))
    return geometry(m, n, k)


def _points(
    geometry: Any, timed: Iterable[Options], plain: Options | None
) -> Iterator[tuple[Layer, str]]:
    usual = geometry(1, 256, 512)
    yield from on_paths(usual, [kind for kind in VALUES if kind != "same-sign"], _PATHS)
    yield from on_paths(geometry(1, 256, 2048), ["same-sign"], _PATHS)  # long enough to stall
    # Few tiles and a long K: kernels split it.
    kinds = ["same-sign", "exact", "ordinary"]
    yield from on_paths(geometry(1, 128, 8192), kinds, [(1, 24, 4, 130)])
    yield from on_paths(geometry(1, 64, 4352), ["deep"], [(8, 16, 12), (1030,)])
    for m in 1, 9, 40:
        yield from some(_fitted(geometry, m, 64, 4353), "deep", 3)
    if plain:  # so long that 16-bit accumulators show, even if each has an eighth of it
        yield from crossed(geometry(2, 64, _LONG, **plain), ["same-sign"])
    for m in _ROWS:
        yield from some(geometry(m, 256, 384), "rows", 2)
    for (turn, path), (step, shapes) in product(enumerate(_PATHS), enumerate(_TAILS)):
        for place in range(len(settled(usual, usual.choices()[0]))):
            m, (n, k) = path[(place + step) % len(path)], shapes[(place + turn) % len(shapes)]
            points = list(crossed(_fitted(geometry, m, n, k), ["tails"], turn + step))
            yield points[place % len(points)]
    for (n, k), m in product(_SHORT, (1, 13, 40, 300)):
        yield from some(_fitted(geometry, m, n, k), "tails")
    for m, k in zip((1, 4, 9, 40, 130, 1030), (48, 16, 144, 80, 272, 1040), strict=True):
        yield from some(geometry(m, 136, k), "tails", 2)
    for place, (k, n) in enumerate(popular_layers(32, few=128)):
        yield from some(geometry((1, 3, 17)[place % 3] if n * k < 1 << 22 else 1, n, k), "popular")
    for m in 1, 70:
        yield from some(geometry(m, 64, _LONG), "long", 2)
    for count in MANY_ROWS[6::3]:
        yield from some(_fitted(geometry, count, 16, 32), "many-rows")
        yield from some(_fitted(geometry, 2, count, 32), "many-rows")
    for m, n, k in (1, 32768, 512), (13, 20736, 256), (60, 8448, 512), (2100, 4352, 256):
        yield from some(geometry(m, n, k), "large", 4)
    for m, n, k in (3, 2048, 4096), (40, 1024, 6144), (300, 1280, 4096):
        yield from some(geometry(m, n, k), "banded", 2)
    # With 4,096 rows these take NumPy too long: `make bench` generates them.
    for options, (n, k), m in product(timed, _LAYERS, (1, 16, 64, 256)):
        yield geometry(m, n, k, **options), "model"


def with_cases(
    formula: Operation, geometry: Any, timed: Iterable[Options], plain: Options | None = None
) -> Operation:
    """`timed` are the options of the cases that `gate bench` times, and `plain` those of the cases
    that tell a 16-bit accumulator from the 16-bit parts which the profile `half` admits."""

    def at_shape(layer: geometry) -> Iterator[Draft]:
        kinds = ["model", *list(VALUES)[1:], *["banded"] * (layer.m > 1)]
        return starmap(draft, crossed(layer, kinds))

    return formula.using(
        family="gemm",
        derives_models=False,
        cases=lambda: distinct(starmap(draft, _points(geometry, timed, plain))),
        at_shape=at_shape,
    )
