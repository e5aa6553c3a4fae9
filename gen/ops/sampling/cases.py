"""The cases of filter_logits and sample. A few rows of logits repeat, under other settings."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import cycle, product
from typing import Annotated, NamedTuple

import click
import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F32, I32, cast, label, type_of

from ...define.draws import Draws
from ...define.geometry import Width, require
from ...define.kinds import Values
from ...define.operation import Arrays, Draft, Stage
from ...define.popular import VOCABULARIES

TYPES = F32, BF16
PATHS = (24, 256, 1001, 4096, 20000, 151936)  # kernels choose a path by the vocabulary
_LONG = 50000  # a longer row has fewer settings
_MOST_ROWS = 1 << 20
_SMALL_BATCHES = (1, 4096), (3, 20000), (1, 151936), (4, 151936)  # of B and V


class Setting(NamedTuple):
    temperature: float = 1
    top_k: int = 0  # a negative one counts back from V + 2
    top_p: float = 1
    min_p: float = 0


S = Setting
MIXED = (
    S(0.7, 50, 0.9), S(1, 2), S(1, 0, 0.9), S(0, 5, 0.5, 0.1), S(0.5, 0, 0.65), S(2, 8, 0.7, 0.55),
    S(1.3, 1025, 0.95), S(1, 0, 1, 0.07), S(0.8),
    S(1, 1), S(1, 0, 0), S(0.05, 3), S(1.7, 65, 0.3), S(0.9, 0, 0.8, 0.3), S(3, -3), S(1, 0, 1, 1),
    S(1, -1, 0.5), S(4, 5, 0.5), S(1.5, 65538), S(0.01, -2, 0.99), S(1.1, 2**31 - 1, 0.999),
)  # fmt: skip
# Engines choose a kernel by what the whole batch asks for.
ALIKE = {
    "plain": (S(), S(0.6), S(1.5)),
    "greedy": (S(0), S(0, 1), S(0, 0, 0)),
    "top-k": (S(1, 1), S(1, 3), S(1, 7), S(1, 20), S(1, 40), S(1, 64)),
    "large-top-k": (S(1, 129), S(2, 256), S(1, 1000), S(2, 1024), S(3, 2049), S(1, 9000)),
    "top-p": (S(1, 0, 0.1), S(1, 0, 0.5), S(1, 0, 0.8), S(0.6, 0, 0.95), S(1, 0, 0.9), S(1, 0, 0)),
    "top-k-top-p": (S(0.6, 20, 0.95), S(1, 4, 0.6), S(0.7, 40, 0.8)),
    "min-p": (S(1, 0, 1, 0.05), S(1.5, 0, 1, 0.7), S(3, 0, 1, 0.0013)),
}


def _leading(v: Values, places: np.ndarray, gap: float) -> np.ndarray:
    """Each row's tokens at these places lead by far, and each is `gap` under the one before."""
    x, places = v.x / 2 - 20, np.broadcast_to(places % v.n, (len(v.x), places.shape[-1]))
    for row, own in zip(x, places, strict=True):
        distinct = own[np.sort(np.unique(own, return_index=True)[1])]
        row[distinct] = 4 - gap * np.arange(len(distinct))
    return x


def _anywhere(v: Values, count: int) -> np.ndarray:
    """The two ends come first or second."""
    places = v.draw.integers("places", (len(v.x), count), 0, v.n - 1)
    places[:, :2] = np.resize([[-1, 0], [v.n // 2, -1], [0, -1]], (len(v.x), 2))
    return places


def _zeros(v: Values) -> np.ndarray:
    """Zeros of both signs lead, or follow one or two tokens."""
    x = _leading(v, _anywhere(v, 11), 0)
    return np.where(x == 4, np.where(v.column == v.last, v.by_row(-0.0, 0.5, 0), v.x * 0), x)


def _near_equal(v: Values) -> np.ndarray:
    step = 2.0**-17 if v.dtype == F32 else 2.0**-7 / max(v.n - 1, 1)
    rising = 1 + np.floor((v.column - v.last) * step * 2**20) / 2**20
    scattered = 3 + np.ldexp(np.rint(v.x * 40), -16 if v.dtype == F32 else -6)
    return np.where(v.row == 1, scattered, v.by_row(1, 0, -1) * rising) + (v.column == v.last) / 64


def _degenerate(v: Values) -> np.ndarray:
    has_nan = (v.row == 1) & (v.anywhere("nan") | (v.column == v.last))
    return np.select([has_nan, v.row == 2], [np.nan, -np.inf], v.x)


KINDS: dict[str, tuple[str, Stage]] = {
    "ordinary": ("Ordinary logits.", lambda v: v.x),
    "leaders": ("A few likely tokens, the first and last among them: each counts.",
        lambda v: _leading(v, _anywhere(v, 70), 1 / 8)),
    "clustered": ("The leaders are neighbours or a stride apart, so one thread may hold them all.",
        lambda v: _leading(v, -1 - v.by_row(1, 1024, 32) * np.arange(70), 1 / 32)),
    "ties": ("Equal logits lie across every cut.", lambda v: np.rint(v.x * v.by_row(0.5, 0, 2))),
    "zeros": ("A few tied leaders, which are zeros of either sign.", _zeros),
    "near-equal": ("Logits that one bin or a few bits cannot tell apart, the largest last.",
        _near_equal),
    "long-tail": ("Many small terms hold much of the sum.", lambda v: np.where(
        v.anywhere("head"), 0.7 * v.n.bit_length() + v.by_row(0, 2, -2), v.x / 8)),
    "masked": ("Fewer live tokens than top_k, and blocks that see only -inf.", lambda v: np.where(
        v.by_row(v.column >= v.n - 3, v.few(), v.column == v.n // 2), v.x / 4 - 3, -np.inf)),
    "finite-masks": ("Masks of the type's lowest value, or of -10,000.", lambda v: np.where(
        v.few(), v.x / 2, v.by_row(type_of(v.dtype).limits[0], -1e4, -1e30))),
    "far": ("Peaks far above and below 0.", lambda v: v.x + v.by_row(-120, 95, -17)),
    "spread": ("Small probabilities keep their relative accuracy.",
        lambda v: v.draw.uniform("spread", v.x.shape) * v.by_row(15, 40, 500)),
    "degenerate-rows": ("A row with NaN, or all masked, changes no other.", _degenerate),
}  # fmt: skip
_EXTREME = (
    S(1e-3), S(1, 0, 0.9995), S(1, 0, 1, 1e-5), S(2e-4, 0, 0.9), S(50, 30), S(1, 60, 0.999, 5e-4),
)  # fmt: skip
_FLAT = "Many tokens of like probability show a uniform of few bits.", lambda v: v.x / 16
_RARE = "Tokens that a uniform of 16 bits draws too often.", lambda v: -21.0 * (v.column % 3 != 1)
_DOZEN = (
    "The last token that is kept is so likely that 512 draws show its loss.",
    lambda v: _leading(v, _anywhere(v, 12), 1 / 32),
)
_EDGES = {  # each cut lies just past the tenth or eleventh of the dozen
    "plain": S(), "top-k": S(1, 11), "top-p": S(1, 0, 0.86), "min-p": S(1, 0, 1, 0.73),
    "top-k-top-p": S(1, 11, 0.845),
}  # fmt: skip
_ZIPF = (
    "Every tenfold of ranks is as likely as the next, so few draws show a wrong temperature.",
    lambda v: -np.log1p((v.column + 9) * 7919 % v.n) / 2,
)
_SLOPES = {
    "plain": S(0.5), "top-k": S(0.5, 50), "top-p": S(0.5, 0, 0.9), "min-p": S(0.5, 0, 1, 1.1e-4),
    "top-k-top-p": S(0.5, 4000, 0.95),
}  # fmt: skip


@dataclass(frozen=True)
class Rows:
    name: str
    kind: tuple[str, Stage]
    dtype: np.dtype
    vocabulary: int
    settings: Sequence[Setting]
    rows: int = 0  # by default, one for each setting
    stored: int = 3  # of logits; it divides the number of settings


def _inputs(own: Rows, is_sample: bool, draw: Draws) -> Arrays:
    n, rows, draw = own.vocabulary, own.rows or len(own.settings), draw.shared("sampling")
    settings = own.settings[:rows]
    shape = min(own.stored, rows), n
    row, column = np.arange(shape[0])[:, None], np.arange(n)
    x = 2.5 * draw.normal("logits", shape)
    logits = own.kind[1](Values(x, row, column, n - 1, draw, own.dtype, {}, 1))
    t, k, p, ratio = np.array(settings).T
    return {
        "logits": cast(np.broadcast_to(logits, shape).copy(), own.dtype),
        # A rule on frequencies sees all rows at once, so one input is stored whole.
        "temperature": cast(np.resize(t, rows) if is_sample else t, F32),
        "top_k": np.where(k < 0, np.maximum(n + 2 + k, 0), k).astype(I32),
        "top_p": cast(p, F32),
        "min_p": cast(ratio, F32),
    }


def _draft(op: str, own: Rows) -> Draft:
    rows, n = own.rows or len(own.settings), own.vocabulary
    case, is_sample = f"{op}/{label(own.dtype)}/{own.name}/{rows}x{n}", op == "sample"
    tiles: dict[str, tuple[int, ...]] = dict.fromkeys(S._fields, (min(len(own.settings), rows),))
    tiles |= {"logits": (min(own.stored, rows), n)} | (
        {"temperature": (rows,)} if is_sample else {}
    )
    shapes = {
        **dict.fromkeys([*S._fields, "ids"], (rows,)),
        "logits": (rows, n),
        "probs": (rows, n),
    }
    del shapes["probs" if is_sample else "ids"]
    seed = zlib.crc32(case.encode()) >> 1 if n % 3 else 0
    return Draft(
        case,
        own.kind[0],
        partial(_inputs, own, is_sample),
        {"seed": seed} if is_sample else {},
        repeated=shapes,
        tiles=tiles,
        flops=4 * rows * n if own.name.startswith("model") else None,
    )


def _mixed(n: int, turn: int = 0) -> Sequence[Setting]:
    """Each turn, another row of logits meets each setting; long rows get the rest in turn."""
    some = MIXED if n <= _LONG else (*MIXED[:6], *MIXED[6 + turn % 5 * 3 :][:3])
    return (*some[turn % 3 :], *some[: turn % 3])


def _both() -> Iterator[Rows]:
    leaders, ordinary = KINDS["leaders"], KINDS["ordinary"]
    for turn, ((name, kind), n, dtype) in enumerate(product(KINDS.items(), PATHS, TYPES)):
        settings = _mixed(n, turn + turn // 12)
        if n == 1001:  # for engines in which min-p is a call of its own
            settings = [one._replace(min_p=0) for one in settings]
        yield Rows(name, kind, dtype, n, settings)
    for (name, settings), n, dtype in product(ALIKE.items(), (256, 4096, 151936), TYPES):
        yield Rows(name, ("Every row has the same filters.", leaders[1]), dtype, n, settings)
        if "top" in name and n != 4096:
            yield Rows(f"{name}-ties", KINDS["ties"], dtype, n, settings)
    fine = "Close logits at each cut show a rounded setting.", lambda v: (v.row - v.column) / 8192
    yield Rows("fine-steps", fine, F32, 4096, (S(1, 0, 1, 0.7), S(1, 0, 0.7), S(0.7, 0, 1, 0.9)))
    hazard = "Settings that are nearly off, or nearly greedy, still count."
    for n, dtype in *product((256, 4096), TYPES), (65540, F32):
        own = hazard, lambda v: (_leading(v, _anywhere(v, 70), 1 / 4) - 4) / v.by_row(256, 1, 1)
        yield Rows("extreme-settings", own, dtype, n, _EXTREME)
    hazard = "Vocabularies that fill no whole vector, warp or block."
    for n, dtype in product((2, 3, 7, 31, 33, 128, 255, 257, 1023, 1025, 2050, 8193), TYPES):
        yield Rows("tails", (hazard, leaders[1]), dtype, n, _mixed(n, n))
    hazard = "The vocabularies of models, and those past a 16-bit index."
    for n, dtype in zip(
        sorted({*VOCABULARIES, 50257, 65537, 262143, 262144}), cycle((F32, BF16, BF16))
    ):
        own = (hazard, lambda v: v.ends(14, 14.5))
        yield Rows("vocabulary", own, dtype, n, MIXED[:4], stored=1)
    hazard = "More rows than a wave of blocks covers, or than a grid's second axis holds."
    for dtype, rows, n in (F32, 70001, 5), (BF16, 66000, 64), (BF16, 4099, 1032), (F32, 273, 20000):
        yield Rows("many-rows", (hazard, leaders[1]), dtype, n, MIXED, rows)
    for dtype, rows, n in (F32, 36, 151936), (BF16, 147, 20000):
        yield Rows("many-rows", (hazard, leaders[1]), dtype, n, _mixed(n), rows)
    for setting, dtype in zip(MIXED[:8], cycle(TYPES)):
        name = "alone-{:g}-{}-{:g}-{:g}".format(*setting)
        yield Rows(
            name, ("One row, which many blocks may share.", leaders[1]), dtype, 151936, [setting], 1
        )
    for rows, k in product((1, 64), (50, 0)):
        own = "A step of decoding.", ordinary[1]
        yield Rows(f"model-k{k}", own, F32, 151936, [S(1, k, 0.9)] * 3, rows)


def _repeated(own: Rows, elements: int) -> Rows:
    """With as many copies of its rows as fit."""
    copies = min(max(elements // (own.vocabulary * len(own.settings)), 2), 2048)
    return own if own.rows else replace(own, rows=copies * len(own.settings))


def _frequencies(dtype: np.dtype, n: int) -> Iterator[Rows]:
    hazard = "Each kept token is drawn as often as it should be, whatever other rows draw."
    settings = S(0.7, 4, 0.9), S(0.3, 0, 0.7), S(1.5, 0, 1, 0.75)
    rows = 3 * min(max((1 << 22) // n, 64), 1 << 14)
    yield Rows("frequencies", (hazard, KINDS["leaders"][1]), dtype, n, settings, rows)
    yield Rows("flat", _FLAT, dtype, n, [S()], max(rows // 2, 256), stored=1)
    if n <= _LONG:
        yield Rows("flat-top-k", _FLAT, dtype, n, [S(1, n * 3 // 4)], rows // 2, stored=1)


def _few_copies(dtype: np.dtype) -> Iterator[Rows]:
    """Blocks share the long rows of a small batch. So few draws show only a gross fault."""
    head = (
        "At this temperature one token outweighs all the others.",
        lambda v: 6.0 * (v.column == 9),
    )
    for rows, kind, setting in (
        (8, _FLAT, S(1, 2048)), (16, _FLAT, S()), (20, head, S(0.3)), (32, _FLAT, S(1, 0, 0.9)),
    ):  # fmt: skip
        yield Rows("few-copies", kind, dtype, 40960, [setting], rows, stored=1)


def _pooled(types: Sequence[np.dtype], n: int, rows: int) -> Iterator[Rows]:
    """Copies of one row. The runner pools the draws of a small batch over many seeds."""
    for prefix, kind, settings in ("edge", _DOZEN, _EDGES), ("zipf", _ZIPF, _SLOPES):
        for (name, setting), dtype in zip(settings.items(), cycle(types)):
            yield Rows(f"{prefix}-{name}", kind, dtype, n, [setting], rows, stored=1)


def _few_rows() -> Iterator[Rows]:
    own = "Each row of a small batch has its own logits and settings.", KINDS["leaders"][1]
    settings = S(1, 40, 0.95), S(2.5, 12, 0.55), S(0.5, 0, 1, 0.3), S(0)
    for dtype, rows, n in (F32, 2, 4096), (F32, 3, 1001), (BF16, 4, 20000), (BF16, 2, 151936):
        yield Rows("few-rows", own, dtype, n, settings[:rows], rows, stored=rows)


def filter_drafts() -> Iterator[Draft]:
    for dtype in TYPES:
        basic = "Two tokens of 0.6 and 0.4: the temperature comes first.", lambda v: -0.4 * v.column
        yield _draft("filter_logits", Rows("basic", basic, dtype, 2, [S(0.5, 0, 0.65)], stored=1))
    yield from (_draft("filter_logits", own) for own in _both())


def sample_drafts() -> Iterator[Draft]:
    coin = "A coin, tossed past 65,536 times.", lambda v: 20 - 0.375 * v.column
    every = [
        *(_repeated(own, 1 << 20) for own in _both()),
        *(own for n, dtype in product(PATHS, TYPES) for own in _frequencies(dtype, n)),
        *(own for dtype in TYPES for own in _few_copies(dtype)),
        *(own for n in (4096, 20000, 151936) for own in _pooled(TYPES, n, 512)),
        *(own for rows, n in _SMALL_BATCHES for own in _pooled(TYPES[::-1], n, rows)),
        *_few_rows(),
        *(Rows("coin", coin, dtype, 2, [S()], 140000, stored=1) for dtype in TYPES),
        Rows("rare", _RARE, F32, 4, [S()], _MOST_ROWS, stored=1),
    ]
    yield from (_draft("sample", own) for own in every)


@dataclass(frozen=True)
class Sampling:
    rows: Annotated[int, click.IntRange(1, _MOST_ROWS)]
    vocabulary: Width
    _: KW_ONLY
    dtype: Annotated[str | None, click.Choice(["f32", "bf16"], case_sensitive=False)] = None
    # Those of the timed case. If any is given, the other cases' first row has them too.
    temperature: Annotated[float | None, click.FloatRange(0, 100), (0.0, 0.6, 1.0)] = None
    top_k: Annotated[int | None, click.IntRange(0, 2**31 - 1), (0, 1, 20, 64, 300, 5000)] = None
    top_p: Annotated[float | None, click.FloatRange(0, 1), (0.0, 0.5, 0.95, 1.0)] = None
    min_p: Annotated[float | None, click.FloatRange(0, 1), (0.05, 0.5)] = None

    def __post_init__(self) -> None:
        is_tiny = 0 < (self.temperature or 0) < 1e-6
        require(not is_tiny, "a temperature under 1e-6 may overflow float32; 0 is greedy")

    @property
    def work(self) -> int:
        return 3 * min(self.rows, len(_mixed(self.vocabulary))) * self.vocabulary


def _at_shape(g: Sampling) -> Iterator[Rows]:
    given = {name: value for name in S._fields if (value := getattr(g, name)) is not None}
    n, asked = g.vocabulary, S(**given) if given else MIXED[0]
    for dtype in [DTYPES[g.dtype]] if g.dtype else TYPES:
        yield Rows("model", KINDS["ordinary"], dtype, n, [asked] * 3, g.rows)
        for turn, (name, kind) in enumerate(KINDS.items()):
            mixed = _mixed(n, turn) if g.rows > 3 else (*MIXED[turn:], *MIXED[:turn])
            yield Rows(name, kind, dtype, n, (asked, *mixed[1:]) if given else mixed, g.rows)


def filters_at(g: Sampling) -> Iterator[Draft]:
    return (_draft("filter_logits", own) for own in _at_shape(g))


def samples_at(g: Sampling) -> Iterator[Draft]:
    """Frequencies need many rows, so their cases have as many as they need."""
    types = [DTYPES[g.dtype]] if g.dtype else TYPES
    counted = [own for dtype in types for own in _frequencies(dtype, g.vocabulary)]
    counted += _pooled(types, g.vocabulary, g.rows)
    return (_draft("sample", own) for own in (*_at_shape(g), *counted))
