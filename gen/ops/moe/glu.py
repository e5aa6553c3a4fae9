"""glu: y = f(min(gate, limit)) · (clamp(up, ±limit) + beta), all [T, N].

    silu        f = g · sigmoid(alpha · g)
    gelu        f = g / 2 · (1 + erf(g / √2))
    gelu_tanh   f = g / 2 · (1 + tanh(√(2 / π) · (g + 0.044715 g³)))

f32:  float32 arithmetic; f may be rounded once before the product.
half: every step may be rounded.
fast: as f32, with the hardware's tanh.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product, starmap
from typing import Annotated, Any, Literal, get_args

import click
import numpy as np

from kernelgate.dtypes import DTYPES, F16, F32, F64, cast, rounded

from ...define import kinds
from ...define.draws import Draws
from ...define.faults import changed, narrowed
from ...define.geometry import Count, FloatType, require
from ...define.kinds import Values, kind
from ...define.marks import may_estimate
from ...define.operation import Arrays, Draft, operation
from ...define.popular import FFN_WIDTHS, MANY_ROWS
from ...define.roundings import to_bf16, to_f16
from ...define.traced import erf, may_round
from ..crossing import Choices, case_id, crossed, distinct, some
from ..edits import FAST_TANH

Function = Literal["silu", "gelu", "gelu_tanh"]
Limit = Annotated[float | None, click.FloatRange(2.0**-4, 1000), (7.0, 10.0)]
Alpha = Annotated[float, click.FloatRange(0.25, 4), (1.702,)]
Beta = Annotated[float, click.FloatRange(-16, 16), (1.0,)]
GPT_OSS: dict[str, Any] = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}


@operation(gate="rows n", up="rows n", y="rows n")
def glu(
    gate: Any,
    up: Any,
    *,
    kind: Function,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Any:
    g, u = (gate, up) if limit is None else (np.minimum(gate, limit), np.clip(up, -limit, limit))
    if kind == "silu":
        share = 1 / (1 + np.exp(-(alpha * g)))
    elif kind == "gelu":
        share = (1 + erf(g * math.sqrt(0.5))) * 0.5
    else:
        cubic = 0.044715 * g * g * g
        tanh = may_estimate(np.tanh(math.sqrt(2 / math.pi) * (g + cubic)), "fast")
        share = (1 + tanh) * 0.5
    f, factor = may_round(g * share), u + beta
    return f * factor


def options_of(g: Any) -> dict[str, float]:
    """A geometry's limit, alpha and beta, where they are not the defaults."""
    given = {name: getattr(g, name) for name in GPT_OSS}
    return {name: value for name, value in given.items() if value != glu.signature.options[name]}


@dataclass(frozen=True)
class Glu:
    t: Count
    n: Count
    _: KW_ONLY
    dtype: FloatType = None
    kind: Annotated[str | None, click.Choice(get_args(Function))] = None
    limit: Limit = None
    alpha: Alpha = 1.0
    beta: Beta = 0.0

    def __post_init__(self) -> None:
        require(self.alpha == 1 or self.kind in (None, "silu"), "only silu has an alpha")

    def choices(self) -> tuple[Choices, Choices]:
        return {"dtype": ("bf16", "f16", "f32"), "kind": get_args(Function)}, {}


def _by_column(v: Values, *regimes: Any) -> np.ndarray:
    """Each row has them all, and the last column of the first row has the first."""
    return np.choose((v.column - v.last + v.row) % len(regimes), regimes)


def _extreme_gates(v: Values) -> np.ndarray:
    far, size = (11, -11) if v.dtype == F16 else (50, -40)
    even = v.draw.uniform("even", v.x.shape)
    return _by_column(
        v, 14 + 6 * even, 8 * even, -12 + 8 * even, 120 * even, np.ldexp(v.x, far),
        np.ldexp(v.x, size), np.rint(v.x) * 7, -v.x * v.x, np.ldexp(v.x, size - 6),
    )  # fmt: skip


def _extreme_ups(v: Values) -> np.ndarray:
    """Large where the gate is small, and small where it is large."""
    far = 11 if v.dtype == F16 else 40
    return _by_column(
        v, 20 + v.x, 8 * v.x, 300 * v.x, v.x, np.ldexp(v.x, -far - 5), np.ldexp(v.x, far),
        np.rint(v.x), v.x / 16 - 1, v.x,
    )  # fmt: skip


def _every_gate(v: Values) -> np.ndarray:
    """Every 16-bit value from 2^-9 to 2^7, of both signs; or in f16, every eighth."""
    place = v.row * v.n + v.column
    return np.ldexp(1 + place % 128 / 128, place // 256 % 16 - 9) * (1 - 2 * (place // 128 % 2))


_ORDINARY: dict[str, Any] = {"gate": lambda v: 3 * v.x, "up": lambda v: 4 * v.x}
_KINDS = {
    "model": kind("A model's width.", **_ORDINARY),
    "ordinary": kind("Ordinary values, some of them past the limit.", **_ORDINARY),
    "extremes": kind(
        "Gates where exp or a cube overflows, the negative tail, zeros and subnormals.",
        gate=_extreme_gates,
        up=_extreme_ups,
    ),
    "sweep": kind("A table or a polynomial may be wrong in one stretch.", gate=_every_gate),
    "tails": kind("Widths that fill no whole vector, warp or block.", **_ORDINARY),
    "many-rows": kind("One row more than a counter or a grid's axis holds.", **_ORDINARY),
}


def _draft(g: Glu, name: str) -> Draft:
    own = _KINDS[name].plus({"kind": g.kind, **options_of(g)})
    rows, n = (g.t, g.n) if name == "sweep" else (min(g.t, 5), min(g.n, 509 if g.t < 3 else 127))
    made = kinds.draft(
        glu.using(typical={"kind": g.kind}),
        name,
        own,
        DTYPES[str(g.dtype)],
        {"rows": g.t, "n": g.n},
        {"rows": rows, "n": n},
    )

    def milder(draw: Draws) -> Arrays:
        """In `half`, a sigmoid's exp overflows f16 at 11, which a row of small results shows."""
        gate, up = (values.astype(F32) for values in made.inputs(draw).values())
        return {"gate": cast(gate.clip(-2, 100), F16), "up": cast(up, F16)}

    flops = 8 * g.t * g.n if name == "model" else None
    return replace(
        made, id=case_id("glu", g, name), flops=flops, milder=[milder] * (g.dtype == "f16")
    )


def _points() -> Iterator[tuple[Glu, str]]:
    options: list[Any] = [{}, {"limit": 10.0}, GPT_OSS, {"limit": 2.0, "beta": 1.0}]
    paths = (1, 14336), (1, 1001), (33, 768), (16, 8200), (1030, 256), (515, 333)
    for (t, n), own in product(paths, options):
        yield from crossed(Glu(t, n, **own), ["extremes"] + ["ordinary"] * (n in (14336, 256)))
    for own in options[:3]:  # wide rows in prefill; and rows that end in half a vector
        yield from crossed(Glu(130, 8208, kind="silu", **own), ["ordinary"])
        yield from crossed(Glu(40, 1028, **own), ["tails"])
    for key, value in ("alpha", 1.702), ("beta", -0.5), ("limit", 0.5), ("limit", 100.0):
        own = {key: value}
        yield from crossed(Glu(7, 256, **own), ["extremes"])
    yield from crossed(Glu(16, 256), ["sweep"])
    widths = 1, 2, 3, 4, 7, 8, 12, 31, 33, 100, 129, 1023, 1025, 1028, 2049, 4097, 65537, 131080
    for place, n in enumerate([*widths, *FFN_WIDTHS]):
        g = Glu((3, 1, 9)[place % 3], n, **options[place % 4])
        yield from some(g, "tails", 2 if n in widths else 1)
    for t in MANY_ROWS[::3]:
        yield from some(Glu(t, 8), "many-rows", 2)
    # 8,192 rows are of an expert's width, since NumPy takes too long over a dense layer's.
    for t, n in (1, 14336), (64, 14336), (8192, 2048):
        yield Glu(t, n, dtype="bf16", kind="silu"), "model"


def _cases() -> Iterable[Draft]:
    return distinct(starmap(_draft, _points()))


def _at_shape(g: Glu) -> Iterator[Draft]:
    return starmap(_draft, crossed(g, ["model", "extremes"]))


def _as(kind: str, other: str) -> dict[str, Any]:
    return {"kind": lambda value: other if value == kind else value}


def _gelu_by_sigmoid(g: np.ndarray, share: np.ndarray, kind: str) -> np.ndarray:
    inner = np.float32(math.sqrt(8 / math.pi)) * g * (1 + np.float32(0.044715) * g * g)
    return 1 / (1 + np.exp(-inner)) if kind == "gelu_tanh" else share


_CORRECT: dict[str, Any] = {
    "gelu_tanh as g · sigmoid(2 · inner)": {"share": _gelu_by_sigmoid},
    "float64 throughout": {
        "y": lambda gate, up, kind, alpha, beta, g, u: glu(
            g.astype(F64), u.astype(F64), kind=kind, alpha=alpha, beta=beta
        )
    },
}
_WRONG: dict[str, Any] = {
    "gate and up are swapped":
        {"y": lambda gate, up, kind, alpha, beta: glu(up, gate, kind=kind, alpha=alpha, beta=beta)},
    "gelu is gelu_tanh": _as("gelu", "gelu_tanh"),
    "gelu_tanh is gelu": _as("gelu_tanh", "gelu"),
    "gelu_tanh is silu": _as("gelu_tanh", "silu"),
    "gelu is g · sigmoid(1.702 g)":
        {"share": lambda share, g, kind: 1 / (1 + np.exp(-1.702 * g)) if kind == "gelu" else share},
    "f is the sigmoid alone": {"f": lambda share: share},
    "the sigmoid overflows as e / (1 + e)":
        {"share": lambda share, g, alpha: share + 0 * np.exp(alpha * g)},
    "the cube is taken in f16": {"share": lambda share, g: share + 0 * to_f16(g**3)},
    "gates under -10 give 0": {"share": lambda share, g: share * (g > -10)},
    "the sigmoid's argument is clamped to ±10": {"share": lambda share: share.clip(4.54e-5)},
    "alpha scales the gate outside the sigmoid too": {"f": lambda f, alpha: f * alpha},
    "alpha is rounded to bf16": {"alpha": lambda alpha: float(to_bf16(alpha))},
    "the gate is clamped from below too": {"g": lambda g, limit: g.clip(-limit)},
    "the gate is not clamped": {"g": lambda gate, limit: gate},
    "up is clamped only from above": {"u": lambda up, limit: np.minimum(up, limit)},
    "the limit applies after f": {"f": lambda gate, limit, kind, alpha:
        np.minimum(glu(gate, 1, kind=kind, alpha=alpha), limit)},
    "beta is added before the clamp":
        {"factor": lambda up, beta, limit: (up + beta).clip(-limit, limit)},
    "beta is added to the product": {"y": lambda f, u, beta: f * u + beta},
    "the limit is always 7": {"limit": lambda limit: 7.0},
    "the limit is lost past the last whole vector": {"g": lambda g, gate, limit:
        np.where(np.arange(g.shape[1]) < g.shape[1] & -8, g, gate)},
    "gate passes through f16": {"gate": lambda gate: to_f16(gate).astype(F32)},
    "up passes through bf16": {"up": lambda up: to_bf16(up).astype(F32)},
}  # fmt: skip
_WRONG_UNLESS_FAST: dict[str, Any] = FAST_TANH | {
    "the square is taken in f16": {"cubic": lambda g: 0.044715 * to_f16(g * g) * g},
}
_WRONG_IN_F32: dict[str, Any] = {
    "the sigmoid or 1 + tanh is rounded to the tensors' type": {"share": narrowed},
    "up + beta is rounded to the tensors' type": {"factor": narrowed},
    "gate · up is rounded first":
        {"y": lambda g, factor, share, dtype: rounded(g * factor, dtype) * share},
}  # fmt: skip

OPERATION = glu.using(
    family="moe",
    typical={"kind": "silu", "limit": 7.0},
    separable=["rows", "n"],
    cases=_cases,
    at_shape=_at_shape,
    profiles=["f32", "half", "fast"],
    variants=changed(glu, _CORRECT) + changed(glu, FAST_TANH, "fast"),
    mistakes=[
        *changed(glu, _WRONG),
        *changed(glu, _WRONG_IN_F32, "f32"),
        *changed(glu, _WRONG_UNLESS_FAST, "f32", "half"),
    ],
)
