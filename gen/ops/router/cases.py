"""The router's cases."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import BF16, F32, cast, label

from ...define.draws import Draws
from ...define.geometry import Count, Flag, require
from ...define.operation import Arrays, Draft
from ..rows_cases import down_rows

Edit = Callable[[Draws, np.ndarray, int], None]  # changes normal logits in place, given k


@dataclass(frozen=True)
class Router:
    """A model's router. Its bias is uniform over a range, in steps of an eighth of that range."""

    experts: int
    k: int
    options: Mapping[str, Any] = field(default_factory=dict)
    bias: tuple[float, float] | None = None


def _sigmoid(**options: Any) -> dict[str, Any]:
    return {"scoring": "sigmoid", **options}


REQUIRED = Router(512, 10)
QWEN3 = Router(128, 8)
MIXTRAL = Router(8, 2)
QWEN2 = Router(60, 4, {"renormalize": False})
DEEPSEEK_V3 = Router(256, 8, _sigmoid(scale=2.5, groups=8, top_groups=4), (-0.1, 0.1))
MODELS = {
    "deepseek-v3": DEEPSEEK_V3,
    "glm-4.5": Router(160, 8, _sigmoid(scale=2.5), (-0.1, 0.1)),
    "kimi-k2": Router(384, 8, _sigmoid(scale=2.827, groups=1, top_groups=1), (-0.1, 0.1)),
    "qwen2-moe": QWEN2,
    "deepseek-v2-lite": Router(64, 6, {"renormalize": False}),
    "llama4": Router(16, 1, _sigmoid(renormalize=False)),
    "ernie-4.5": Router(64, 6, {}, (-0.02, 0.02)),
    "sigmoid": Router(128, 8, _sigmoid()),
    "scaled-softmax": Router(128, 8, {"scale": 16.0}),
    "scaled-raw": Router(160, 6, {"renormalize": False, "scale": 16.0}),
    "biased-raw": Router(128, 8, {"renormalize": False}, (-0.02, 0.02)),
    "biased-raw-sigmoid": Router(72, 5, _sigmoid(renormalize=False, scale=0.5), (-0.5, 0.5)),
    "grouped-softmax": Router(160, 6, {"groups": 8, "top_groups": 3}),
    "spelled-out": Router(8, 2, {"scoring": "softmax", "renormalize": True, "scale": 1.0}),
}


def _spots(draw: Draws, x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """An index of `count` distinct random experts in each row."""
    order = np.argsort(draw.words("spots", x.shape), axis=1, kind="stable")
    return np.arange(len(x))[:, None], order[:, :count]


def _all_equal(draw: Draws, x: np.ndarray, k: int) -> None:
    x[:] = down_rows([0, 1, -3.5, 0.3], len(x))


def _twelve_way_tie(draw: Draws, x: np.ndarray, k: int) -> None:
    x[::2] *= 0.75  # so that the tie lies across the cut in most of these rows
    x[_spots(draw, x, 12)] = 2


def _one_dominant(draw: Draws, x: np.ndarray, k: int) -> None:
    x[:] = 0
    x[_spots(draw, x, 1)] = 20


def _near_ties(draw: Draws, x: np.ndarray, k: int) -> None:
    """The leaders are evenly spaced: by one float32 step in some rows, by thousands in others."""
    x -= 3
    gap = np.ldexp(1.0, down_rows([-22, -18, -17, -16, -14, -12, -10, -6], len(x)))
    leaders = min(k + 4, x.shape[1])
    x[_spots(draw, x, leaders)] = 2 + gap * np.arange(leaders)


def _few_values(draw: Draws, x: np.ndarray, k: int) -> None:
    x[:] = np.rint(x)


def _signed_zeros(draw: Draws, x: np.ndarray, k: int) -> None:
    x[:] = np.where(np.abs(x) < 1, 0 * x, -np.abs(x))


def _clustered(draw: Draws, x: np.ndarray, k: int) -> None:
    """Winners are neighbours or a stride apart, from either end: one thread may hold them all."""
    for row, stride in zip(x, np.resize([1, -1, 32, -32, 16, -8, 4, -64], len(x)), strict=True):
        row[::stride][: k + 1] += 6


def _sorted(draw: Draws, x: np.ndarray, k: int) -> None:
    x[:] = np.sort(x, axis=1) * down_rows([1, -1, 3], len(x))


def _shifted(draw: Draws, x: np.ndarray, k: int) -> None:
    x += down_rows([100, -110, 0, -8, 12, -14, -200], len(x))


def _spread(draw: Draws, x: np.ndarray, k: int) -> None:
    x *= down_rows([8, 30, 200, 2.0**-8], len(x))


def _huge(draw: Draws, x: np.ndarray, k: int) -> None:
    """On a coarse grid: at this size only a tie or a vanishing score has a float32 meaning."""
    x[1::2] = -np.abs(x[1::2]) - 1
    x[:] = np.ldexp(np.rint(64 * x), down_rows([11, 34, 94], len(x)))


def _masked(draw: Draws, x: np.ndarray, k: int) -> None:
    half = x.shape[1] // 2
    x[0::4, :half] = x[1::4, half:] = x[2::4, ::2] = -np.inf


def _few_unmasked(draw: Draws, x: np.ndarray, k: int) -> None:
    x[_spots(draw, x, x.shape[1] - max(1, k // 2))] = -np.inf


def _non_finite_rows(draw: Draws, x: np.ndarray, k: int) -> None:
    x[1::10], x[3::10, 5 % x.shape[1]], x[5::10, -1], x[7::10], x[8::10, 0] = (
        np.nan, np.nan, np.inf, -np.inf, -np.nan,
    )  # fmt: skip


def _flat(draw: Draws, x: np.ndarray, k: int) -> None:
    x *= down_rows([0, 1, 2.0**-7], len(x))


def _tied_groups(draw: Draws, x: np.ndarray, k: int, size: int = 32) -> None:
    """Groups are alike, except that in odd rows the later half win by two equal leaders."""
    x[:] = np.tile(x[:, :size], x.shape[1] // size)
    first, second = size // 10, size * 5 // 8
    x[1::2, first::size] = x[1::2, second::size] = 5
    x[1::2, second : x.shape[1] // 2 : size] = 4.5


REQUIRED_KINDS: dict[str, tuple[str, Edit | None]] = {
    "normal": ("Ordinary logits.", None),
    "all-equal": ("Every expert ties: the smallest indices win.", _all_equal),
    "twelve-way-tie": ("A tie across the k-th place: the smallest indices win.", _twelve_way_tie),
    "one-dominant": ("Tiny weights must be as accurate as large ones.", _one_dominant),
    "near-ties": ("Keys that only float32 tells apart.", _near_ties),
}
KINDS: dict[str, tuple[str, Edit | None]] = {
    "all-equal": REQUIRED_KINDS["all-equal"],
    "near-ties": REQUIRED_KINDS["near-ties"],
    "few-values": ("Ties at every place, within and across threads.", _few_values),
    "signed-zeros": ("+0 and -0 tie, above negative logits.", _signed_zeros),
    "clustered": ("One thread or one warp holds all the winners.", _clustered),
    "sorted": ("Each expert in turn displaces the best so far, or none does.", _sorted),
    "shifted": ("Rows far from 0, where exp overflows or every score underflows.", _shifted),
    "spread": ("Most scores underflow or saturate, and ids must stay distinct.", _spread),
    "huge": ("Logits beyond any finite sentinel, and beyond f16.", _huge),
    "masked": ("Whole slices of a row are -inf.", _masked),
    "few-unmasked": ("Fewer than k finite logits: -inf cannot mark the chosen.", _few_unmasked),
    "non-finite-rows": ("A NaN row has distinct ids, and changes no other.", _non_finite_rows),
}


def _inputs(draw: Draws, router: Router, tokens: int, dtype: np.dtype, edit: Edit | None) -> Arrays:
    logits = draw.normal("logits", (tokens, router.experts))
    if edit:
        edit(draw, logits, router.k)
    if router.bias is None:
        return {"logits": cast(logits, dtype)}
    low, high = router.bias
    bias = low + (high - low) / 8 * draw.integers("bias", router.experts, 0, 8)
    return {"logits": cast(logits, dtype), "bias": cast(bias, F32)}


def draft(
    name: str,
    hazard: str,
    router: Router,
    tokens: int,
    dtype: np.dtype = F32,
    edit: Edit | None = None,
    *,
    stored: int | None = None,
    timed: bool = False,
) -> Draft:
    """A case of `tokens` rows, which repeat the first `stored`."""
    experts, k = router.experts, router.k
    shapes = {"logits": (tokens, experts), "ids": (tokens, k), "weights": (tokens, k)}
    return Draft(
        f"router/{label(dtype)}/{name}/t{tokens}-e{experts}-k{k}",
        hazard,
        partial(_inputs, router=router, tokens=stored or tokens, dtype=dtype, edit=edit),
        {"k": k, **router.options},
        repeated=shapes if stored else {},
        flops=4 * tokens * experts if timed else None,
    )


def drafts() -> Iterator[Draft]:
    for name, (hazard, edit) in REQUIRED_KINDS.items():
        timed = edit is None
        yield from (draft(name, hazard, REQUIRED, 64, t, edit, timed=timed) for t in (F32, BF16))
    for name, (hazard, edit) in KINDS.items():
        yield draft(name, hazard, REQUIRED, 11, F32, edit)
        yield draft(name, hazard, QWEN3, 11, BF16, edit)
        yield draft(f"qwen2-moe/{name}", hazard, QWEN2, 11, F32, edit)
        yield draft(f"deepseek-v3/{name}", hazard, DEEPSEEK_V3, 11, F32, edit)
        # A few experts share a warp with other tokens, and very many outgrow its registers.
        yield draft(name, hazard, MIXTRAL, 11, F32, edit)
        yield draft(name, hazard, Router(1100, 6), 11, BF16, edit)
    for name in "few-values", "shifted", "spread", "non-finite-rows":
        hazard, edit = KINDS[name]
        for model, dtype in ("sigmoid", BF16), ("llama4", F32), ("ernie-4.5", F32):
            yield draft(f"{model}/{name}", hazard, MODELS[model], 11, dtype, edit)
    for name, router in MODELS.items():
        yield from (draft(name, "A combination of options.", router, 13, t) for t in (F32, BF16))
    yield from _combinations()
    yield from _tails()
    yield from _groups()

    hazard = "Only nearly equal scores of over 2^14 · k experts bring their sum under the clamp."
    for experts, k, dtype in (16384, 1, BF16), (20000, 1, F32), (36000, 2, BF16):
        yield draft("clamp", hazard, Router(experts, k), 3, dtype, _flat)
    hazard = "More tokens than one wave of blocks covers."
    yield draft("large", hazard, REQUIRED, 8192, stored=61, timed=True)
    yield draft("large", hazard, QWEN3, 8192, BF16, stored=61, timed=True)
    yield draft("deepseek-v3/large", hazard, DEEPSEEK_V3, 8192, stored=61, timed=True)
    yield draft("deepseek-v3/decode", "One token.", DEEPSEEK_V3, 1, timed=True)
    yield draft("large", "More tokens than grid.y holds.", MIXTRAL, 70001, stored=61)


def _combinations() -> Iterator[Draft]:
    hazard = "No option may depend on another, though in models they come together."
    both = False, True
    for scoring, biased, grouped, raw in product(("softmax", "sigmoid"), both, both, both):
        options: dict[str, Any] = {"scoring": scoring, "renormalize": not raw, "scale": 1.5}
        options |= {"groups": 4, "top_groups": 2} if grouped else {}
        name = scoring + "-biased" * biased + "-grouped" * grouped + "-raw" * raw
        bias = (-0.05, 0.05) if biased else None
        yield draft(f"options/{name}", hazard, Router(48, 5, options, bias), 13)
    yield draft("options/top-1", "One sigmoid, renormalised, is 1.", Router(16, 1, _sigmoid()), 13)
    wide = replace(DEEPSEEK_V3, experts=1104)
    yield draft("options/wide", "Every option, on the path of very many experts.", wide, 13)


def _last_wins(draw: Draws, x: np.ndarray, k: int) -> None:
    x[::2, -1] += 4
    x[1::3] -= 6  # padding of zeros would win


def _tails() -> Iterator[Draft]:
    hazard = "Counts of experts and of winners that fill no whole warp or vector."
    for experts, k in (1, 1), (7, 7), (33, 3), (65, 33), (255, 16), (513, 9), (1030, 64):
        for dtype in F32, BF16:
            yield draft("tails", hazard, Router(experts, k), 7, dtype, _last_wins)
    for experts, k in (2, 1), (31, 5), (32, 32), (127, 17), (257, 2), (1024, 8), (2049, 22):
        raw = Router(experts, k, {"renormalize": False})
        yield draft("raw-tails", hazard, raw, 7, F32, _last_wins)
    for tokens in 1, 2, 3, 5, 31, 33, 129, 257:
        router = QWEN3 if tokens < 32 else MIXTRAL
        yield draft("tokens", "Token counts that fill no whole block.", router, tokens)


_BIASES = (
    ("negative-bias", "Keys are negative, so 0 cannot mask a group.", (-3, -2), None),
    ("large-bias", "Keys near 30 lose their scores in 16 bits.", (30, 30.1), None),
    ("bias-rules", "Weights must not follow a bias that outweighs scores.", (-2, 2), None),
    ("tied-groups", "Groups tie: the smallest indices win.", (0.25, 0.25), _tied_groups),
)


def _groups() -> Iterator[Draft]:
    hazard = "Counts and sizes of groups that are no power of two, or leave just k experts."
    for experts, groups, top_groups, k in (
        (8, 4, 2, 4), (15, 3, 1, 2), (60, 5, 2, 7), (64, 32, 5, 6), (96, 4, 4, 8),
        (128, 2, 1, 8), (256, 16, 3, 8), (384, 8, 3, 12),
    ):  # fmt: skip
        router = Router(experts, k, _sigmoid(groups=groups, top_groups=top_groups), (-0.2, 0.2))
        yield draft(f"groups-{top_groups}-of-{groups}", hazard, router, 13)
    for name, hazard, bias, edit in _BIASES:
        router = replace(DEEPSEEK_V3, bias=bias)
        yield from (draft(f"deepseek-v3/{name}", hazard, router, 13, t, edit) for t in (F32, BF16))


_Experts = Annotated[int, click.IntRange(1, 1 << 16)]


@dataclass(frozen=True)
class RouterGeometry:
    tokens: Count
    experts: _Experts
    _: KW_ONLY
    k: Annotated[int, click.IntRange(1, 1024)]
    dtype: Annotated[str | None, click.Choice(["f32", "bf16"], case_sensitive=False)] = None
    scoring: Annotated[str, click.Choice(["softmax", "sigmoid"])] = "softmax"
    renormalize: Flag = True
    scale: Annotated[float, click.FloatRange(2.0**-10, 2.0**10)] = 1.0
    bias: Flag = False
    groups: Annotated[int, click.IntRange(1, 256)] = 1
    top_groups: _Experts = 1

    def __post_init__(self) -> None:
        size, rest = divmod(self.experts, self.groups)
        require(not rest, f"{self.experts} experts do not divide into {self.groups} groups")
        require(self.groups == 1 or size > 1, "a group needs two experts")
        require(self.top_groups <= self.groups, "top_groups is more than groups")
        left = size * self.top_groups
        require(self.k <= left, f"k is more than the {left} experts that it chooses from")


def at_shape(g: RouterGeometry) -> Iterator[Draft]:
    # An option at its default is left out, so that a kernel without it is not skipped.
    names = "scoring", "renormalize", "scale"
    options = {n: getattr(g, n) for n in names if getattr(g, n) != getattr(RouterGeometry, n)}
    if g.groups > 1:
        options |= {"groups": g.groups, "top_groups": g.top_groups}
    spread = 0.1 if g.scoring == "sigmoid" else 1 / g.experts  # about that of the scores
    router = Router(g.experts, g.k, options, (-spread, spread) if g.bias else None)
    kinds = [(name, *kind, router) for name, kind in (REQUIRED_KINDS | KINDS).items()]
    kinds.append(("tails", "The last expert wins, and padding must not.", _last_wins, router))
    for name, hazard, bias, edit in _BIASES:
        if g.groups > 1 if edit else g.bias:
            tied = edit and partial(edit, size=g.experts // g.groups)
            kinds.append((name, hazard, tied, replace(router, bias=bias if g.bias else None)))
    stored = min(g.tokens, 31 if g.experts <= 1024 else 11)
    for dtype in F32, BF16:
        if g.dtype in (None, label(dtype)):
            for name, hazard, change, each in kinds:
                timed = name == "normal"
                yield draft(name, hazard, each, g.tokens, dtype, change, stored=stored, timed=timed)
