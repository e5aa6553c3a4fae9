"""The router's cases."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import accumulate, cycle, product
from typing import Annotated, Any, NamedTuple

import click
import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import BF16, F32, cast, label

from ...define import popular
from ...define.draws import Draws
from ...define.geometry import Count, Flag, require
from ...define.kinds import Values, as_drawn
from ...define.operation import Arrays, Draft

Bias = Callable[[Draws, "Router"], np.ndarray]
DTYPES = F32, BF16


@dataclass(frozen=True)
class Router:
    experts: int
    k: int
    options: Mapping[str, Any] = field(default_factory=dict)
    bias: Bias | None = None

    @property
    def group_size(self) -> int:
        return self.experts // self.options.get("groups", 1)


def _steps(low: float, high: float) -> Bias:
    """Nine levels, so that biases tie too."""
    return lambda draw, r: low + (high - low) / 8 * draw.integers("bias", r.experts, 0, 8)


def _spread_of(r: Router) -> float:
    """A bias of about this size competes with the scores."""
    return 0.1 if r.options.get("scoring") == "sigmoid" else 1 / r.experts


def _mirrored(draw: Draws, r: Router, centre: float = 0) -> np.ndarray:
    """The first and the last expert have one bias, and so have the first and the last group."""
    bias, index = _steps(-1, 1)(draw, r), np.arange(r.experts)
    return centre + _spread_of(r) * bias[np.minimum(index, index[::-1])]


def _finite_for(draw: Draws, r: Router, counts: list[int]) -> np.ndarray:
    """Negative for so many experts of each group in turn, and -inf for the rest."""
    by_group = np.resize(counts, (r.experts // r.group_size, 1))
    is_finite = draw.permutation("finite", r.group_size) < by_group
    return np.where(is_finite.ravel(), _mirrored(draw, r, -5), -np.inf)


def _sigmoid(**options: Any) -> dict[str, Any]:
    return {"scoring": "sigmoid", **options}


REQUIRED = Router(512, 10)
QWEN3 = Router(128, 8)
MIXTRAL = Router(8, 2)
QWEN2 = Router(60, 4, {"renormalize": False})
DEEPSEEK_V3 = Router(256, 8, _sigmoid(scale=2.5, groups=8, top_groups=4), _steps(-0.1, 0.1))
MODELS = {
    "deepseek-v3": DEEPSEEK_V3,
    "glm-4.5": Router(160, 8, _sigmoid(scale=2.5), _steps(-0.1, 0.1)),
    "kimi-k2": Router(384, 8, _sigmoid(scale=2.827, groups=1, top_groups=1), _steps(-0.1, 0.1)),
    "qwen2-moe": QWEN2,
    "deepseek-v2-lite": Router(64, 6, {"renormalize": False}),
    "llama4": Router(16, 1, _sigmoid(renormalize=False)),
    "ernie-4.5": Router(64, 6, {}, _steps(-0.02, 0.02)),
    "sigmoid": Router(128, 8, _sigmoid()),
    "scaled-softmax": Router(128, 8, {"scale": 16.0}),
    "scaled-raw": Router(160, 6, {"renormalize": False, "scale": 16.0}),
    "biased-raw": Router(128, 8, {"renormalize": False}, _steps(-0.02, 0.02)),
    "biased-raw-sigmoid": Router(72, 5, _sigmoid(renormalize=False, scale=0.5), _steps(-0.5, 0.5)),
    "grouped-softmax": Router(160, 6, {"groups": 8, "top_groups": 3}),
    "spelled-out": Router(8, 2, {"scoring": "softmax", "renormalize": True, "scale": 1.0}),
}


@dataclass(frozen=True)
class Logits(Values):
    router: Router

    def ranks(self) -> np.ndarray:
        """Each row's experts, numbered in a random order."""
        return self.draw.words("spots", self.x.shape).argsort(kind="stable").argsort()


def _near_ties(v: Logits) -> np.ndarray:
    """The leaders are evenly spaced: by one float32 step in some rows, by thousands in others."""
    gap = np.ldexp(1.0, v.by_row(-22, -18, -17, -16, -14, -12, -10, -6))
    return np.where(v.ranks() < v.router.k + 4, 2 + gap * v.ranks(), v.x - 3)


def _clustered(v: Logits) -> np.ndarray:
    """Winners are neighbours or a stride apart, from either end: one thread may hold them all."""
    stride = v.by_row(1, -1, 32, -32, 16, -8, 4, -64)
    steps, rest = np.divmod(np.where(stride > 0, v.column, v.last - v.column), abs(stride))
    return v.x + 6 * ((rest == 0) & (steps <= v.router.k))


def _huge(v: Logits) -> np.ndarray:
    """On a coarse grid: at this size only a tie or a vanishing score has a float32 meaning."""
    return np.ldexp(np.rint(64 * v.by_row(v.x, -np.abs(v.x) - 1)), v.by_row(11, 34, 94))


def _masked(v: Logits) -> np.ndarray:
    is_early = v.column < v.n // 2
    return np.where(v.by_row(is_early, ~is_early, v.column % 2 == 0, False), -np.inf, v.x)


def _non_finite_rows(v: Logits) -> np.ndarray:
    x = v.x
    x[1::10], x[3::10, 5 % v.n], x[8::10, 0] = np.nan, np.nan, -np.nan
    x[5::10, -1], x[7::10] = np.inf, -np.inf
    return x


def _tied_groups(v: Logits) -> np.ndarray:
    """Groups are alike, except that in odd rows the later half win by two equal leaders."""
    size = v.router.group_size
    x, first, second = np.tile(v.x[:, :size], v.n // size), size // 10, size * 5 // 8
    x[1::2, first::size] = x[1::2, second::size] = 5
    x[1::2, second : v.n // 2 : size] = 4.5
    return x


def _last_wins(v: Logits) -> np.ndarray:
    """Every third row is so low that a padding of zeros would win."""
    return v.x + v.by_row(4, 0) * (v.column == v.last) - v.by_row(0, 6, 0)


def _duels(v: Logits) -> np.ndarray:
    """The first and the last expert contest the k-th place; in odd rows, the first and the last
    group contest the last place among groups. Near 0, even bf16 holds the tiny gap between them.
    """
    x, r, gap = v.x - 20, v.router, v.by_row(*np.repeat([2**-18, -(2**-17), 2**-16, 2**-13], 2))
    x[::2, 1 : r.k], x[:, 0], x[:, -1:] = 1, 0, gap
    if r.group_size == r.experts:
        x[1::2, -r.k : -1] = 1
    else:
        clear = np.arange(1, r.options["top_groups"]) * r.group_size
        x[1::2, [*clear, *clear + 1]], x[1::2, 1], x[1::2, -2:] = 1, 0, gap[1::2]
    return x


class Kind(NamedTuple):
    """A kind of logits."""

    hazard: str
    edit: Callable[[Logits], Any] = as_drawn
    rows: int = 1  # that show all of it


KINDS = {
    "normal": Kind("Ordinary logits.", rows=2),
    "all-equal": Kind("Every expert ties: the smallest indices win.",
        lambda v: v.by_row(0, 1, -3.5, 0.3)),
    "twelve-way-tie": Kind("A tie across the k-th place: the smallest indices win.",
        lambda v: np.where(v.ranks() < 12, 2, v.x * v.by_row(0.75, 1))),
    "one-dominant": Kind("Tiny weights must be as accurate as large ones.",
        lambda v: 20 * (v.ranks() == 0)),
    "near-ties": Kind("Keys that only float32 tells apart.", _near_ties, 6),
    "few-values": Kind("Ties at every place, within and across threads.", lambda v: np.rint(v.x)),
    "signed-zeros": Kind("+0 and -0 tie, above negative logits.",
        lambda v: np.where(np.abs(v.x) < 1, 0 * v.x, -np.abs(v.x))),
    "clustered": Kind("One thread or one warp holds all the winners.", _clustered, 4),
    "sorted": Kind("Each expert in turn displaces the best so far, or none does.",
        lambda v: np.sort(v.x) * v.by_row(1, -1, 3), 2),
    "shifted": Kind("Rows far from 0, where exp overflows or every score underflows.",
        lambda v: v.x + v.by_row(100, -110, 0, -8, 12, -14, -200), 6),
    "spread": Kind("Most scores underflow or saturate, and ids must stay distinct.",
        lambda v: v.x * v.by_row(8, 30, 200, 2.0**-8), 3),
    "huge": Kind("Logits beyond any finite sentinel, and beyond f16.", _huge, 6),
    "masked": Kind("Whole slices of a row are -inf.", _masked, 3),
    "few-unmasked": Kind("Fewer than k finite logits: -inf cannot mark the chosen.",
        lambda v: np.where(v.ranks() < v.n - max(1, v.router.k // 2), -np.inf, v.x)),
    "non-finite-rows": Kind("A NaN row has distinct ids, and changes no other.",
        _non_finite_rows, 9),
    "tails": Kind("The last expert wins, and padding must not.", _last_wins, 2),
    "duels": Kind("Far apart, two keys nearly tie: no penalty by index may decide.", _duels, 8),
}  # fmt: skip
REQUIRED_KINDS = "normal", "all-equal", "twelve-way-tie", "one-dominant", "near-ties"
_PLAIN_KINDS = "normal", "few-values", "tails", "duels"
_BIASES: dict[str, tuple[str, Bias]] = {
    "negative-bias": ("Keys are negative, so 0 cannot mask a group.", _steps(-3, -2)),
    "large-bias": ("Keys near 30 lose their scores in 16 bits.", _steps(30, 30.1)),
    "bias-rules": ("Weights must not follow a bias that outweighs scores.", _steps(-2, 2)),
    "far-negative-bias": ("Every key is near -30.", partial(_mirrored, centre=-30)),
    "excluded": (
        "Biases of -inf leave fewer than k experts: ids must stay distinct.",
        lambda draw, r: _finite_for(draw, r, [max(1, r.k // 2), 1, 0, 1, 1, 0, 1, 1]),
    ),
    "some-excluded": (
        "Biases of -inf rank experts, and whole groups, last.",
        lambda draw, r: _finite_for(draw, r, [r.group_size // 2, r.group_size - 1, 1, r.k, 0, 2]),
    ),
}
_TIED_GROUPS = Kind("Groups tie: the smallest indices win.", _tied_groups)


def _edited(kind: Kind, x: np.ndarray, draw: Draws, router: Router) -> np.ndarray:
    row, column = np.arange(len(x))[:, None], np.arange(router.experts)[None]
    values = Logits(x, row, column, router.experts - 1, draw, F32, {}, 1, router)
    return np.broadcast_to(kind.edit(values), x.shape).astype(float)


def _inputs(draw: Draws, router: Router, tokens: int, dtype: np.dtype, kind: Kind) -> Arrays:
    logits = _edited(kind, draw.normal("logits", (tokens, router.experts)), draw, router)
    bias = {"bias": cast(router.bias(draw, router), F32)} if router.bias else {}
    return {"logits": cast(logits, dtype), **bias}


def draft(
    name: str, kind: Kind, router: Router, tokens: int, dtype: np.dtype = F32, *,
    stored: int | None = None, timed: bool = False,
) -> Draft:  # fmt: skip
    """A case of `tokens` rows, which repeat the first `stored`."""
    experts, k = router.experts, router.k
    shapes = {"logits": (tokens, experts), "ids": (tokens, k), "weights": (tokens, k)}
    return Draft(
        f"router/{label(dtype)}/{name}/t{tokens}-e{experts}-k{k}",
        kind.hazard,
        partial(_inputs, router=router, tokens=stored or tokens, dtype=dtype, kind=kind),
        {"k": k, **router.options},
        repeated=shapes if stored else {},
        flops=4 * tokens * experts if timed else None,
    )


def _mixed(
    name: str, hazard: str, router: Router, dtype: np.dtype, kinds: Collection[str]
) -> Draft:
    """One case with a few rows of each kind. Such cases share their draws, to be stored once."""
    *starts, tokens = accumulate((KINDS[kind].rows for kind in kinds), initial=0)

    def edit(v: Logits) -> np.ndarray:
        parts = zip(kinds, np.split(v.x, starts[1:]), strict=True)
        return np.vstack([_edited(KINDS[kind], x, v.draw, router) for kind, x in parts])

    where = ", ".join(f"{kind} {start}" for kind, start in zip(kinds, starts, strict=True))
    kind = Kind(f"{hazard} First token of each kind: {where}.", edit)
    case = draft(name, kind, router, tokens, dtype)
    return replace(case, inputs=lambda draw: case.inputs(draw.shared("router")))


def drafts() -> Iterator[Draft]:
    for name, t in product(REQUIRED_KINDS, DTYPES):
        yield draft(name, KINDS[name], REQUIRED, 64, t, timed=name == "normal")
    for name, kind in KINDS.items():
        if name in ("normal", "twelve-way-tie", "one-dominant", "tails", "duels"):
            continue
        # A few experts share a warp with other tokens, and very many outgrow its registers.
        for router, t in (REQUIRED, F32), (QWEN3, BF16), (MIXTRAL, F32), (Router(1100, 6), BF16):
            yield draft(name, kind, router, 11, t)
        for model in "qwen2-moe", "deepseek-v3":
            yield draft(f"{model}/{name}", kind, MODELS[model], 11)
        if name in ("few-values", "shifted", "spread", "non-finite-rows"):
            for model, t in ("sigmoid", BF16), ("llama4", F32), ("ernie-4.5", F32):
                yield draft(f"{model}/{name}", kind, MODELS[model], 11, t)
    for name, t in product(MODELS, DTYPES):
        yield draft(name, Kind("A combination of options."), MODELS[name], 13, t)
    for cases in _combinations, _tails, _groups, _one_row_examples, _popular, _paths, _many_tokens:
        yield from cases()
    hazard = "Only nearly equal scores of over 2^14 · k experts bring their sum under the clamp."
    flat = Kind(hazard, lambda v: v.x * v.by_row(0, 1, 2.0**-7))
    for experts, k, t in (16384, 1, BF16), (20000, 1, F32), (36000, 2, BF16):
        yield draft("clamp", flat, Router(experts, k), 3, t)


def _combinations() -> Iterator[Draft]:
    kind = Kind("No option may depend on another, though in models they come together.")
    both = False, True
    for scoring, biased, grouped, raw in product(("softmax", "sigmoid"), both, both, both):
        options: dict[str, Any] = {"scoring": scoring, "renormalize": not raw, "scale": 1.5}
        options |= {"groups": 4, "top_groups": 2} if grouped else {}
        name = scoring + "-biased" * biased + "-grouped" * grouped + "-raw" * raw
        bias = _steps(-0.05, 0.05) if biased else None
        yield draft(f"options/{name}", kind, Router(48, 5, options, bias), 13)
    kind = Kind("One sigmoid, renormalised, is 1.")
    yield draft("options/top-1", kind, Router(16, 1, _sigmoid()), 13)
    kind = Kind("Every option, on the path of very many experts.")
    yield draft("options/wide", kind, replace(DEEPSEEK_V3, experts=1104), 13)
    for name, (hazard, bias) in _BIASES.items():
        for options in {}, _sigmoid():
            scoring = options.get("scoring", "softmax")
            yield draft(f"wide-{scoring}/{name}", Kind(hazard), Router(640, 4, options, bias), 2)


def _tails() -> Iterator[Draft]:
    kind = Kind("Counts of experts and of winners that fill no whole warp or vector.", _last_wins)
    for experts, k in (1, 1), (7, 7), (33, 3), (65, 33), (255, 16), (513, 9), (1030, 64):
        yield from (draft("tails", kind, Router(experts, k), 7, t) for t in DTYPES)
    for experts, k in (2, 1), (31, 5), (32, 32), (127, 17), (257, 2), (1024, 8), (2049, 22):
        yield draft("raw-tails", kind, Router(experts, k, {"renormalize": False}), 7)
    kind = Kind("Token counts that fill no whole block.")
    for tokens in 1, 2, 3, 5, 31, 33, 129, 257:
        yield draft("tokens", kind, QWEN3 if tokens < 32 else MIXTRAL, tokens)


def _groups() -> Iterator[Draft]:
    kind = Kind("Counts and sizes of groups that are no power of two, or leave just k experts.")
    for experts, groups, top, k in (
        (8, 4, 2, 4), (15, 3, 1, 2), (60, 5, 2, 7), (64, 32, 5, 6), (96, 4, 4, 8),
        (64, 8, 6, 8), (128, 2, 1, 8), (256, 16, 3, 8), (384, 8, 3, 12), (288, 9, 1, 10),
    ):  # fmt: skip
        router = Router(experts, k, _sigmoid(groups=groups, top_groups=top), _steps(-0.2, 0.2))
        yield draft(f"groups-{top}-of-{groups}", kind, router, 13)
    for t, (name, kind, router) in product(DTYPES, _biases_and_groups(DEEPSEEK_V3)):
        yield draft(f"deepseek-v3/{name}", kind, router, 13, t)


def _biases_and_groups(r: Router) -> Iterator[tuple[str, Kind, Router]]:
    for name, (hazard, bias) in _BIASES.items() if r.bias else ():
        yield name, Kind(hazard), replace(r, bias=bias)
    if r.group_size < r.experts:
        yield "tied-groups", _TIED_GROUPS, replace(r, bias=r.bias and _steps(0.25, 0.25))


def _one_row_examples() -> Iterator[Draft]:
    def example(name: str, hazard: str, k: int, logits: ArrayLike, bias: ArrayLike) -> Draft:
        inputs = {"logits": np.array([logits], F32), "bias": np.array(bias, F32)}
        case = draft(f"example/{name}", Kind(hazard), Router(np.size(bias), k, _sigmoid()), 1)
        return replace(case, inputs=lambda draw: inputs)

    logits, out = np.r_[0, [-9] * 199, 2**-13, [-9] * 55], -np.inf
    yield example("duel", "0.50003 at expert 200 beats 0.5 at expert 0.", 1, logits, [0] * 256)
    yield example("negative-keys", "Expert 3 wins with a key under -4.", 1, range(4), [-5] * 4)
    yield example("excluded", "One finite key, three ids.", 3, range(4), [out, out, 0, out])


def _router_of(g: "popular.Routing | RouterGeometry") -> Router:
    """An option at its default is left out, so that a kernel without it is not skipped."""
    names = "scoring", "renormalize", "scale"
    options = {n: getattr(g, n) for n in names if getattr(g, n) != getattr(RouterGeometry, n)}
    options |= {"groups": g.groups, "top_groups": g.top_groups} if g.groups > 1 else {}
    return Router(g.experts, g.k, options, _mirrored if g.bias else None)


def _popular() -> Iterator[Draft]:
    first_users = {sizes.router: name for name, sizes in reversed(popular.MODELS.items())}
    for routing in popular.ROUTERS:
        name, router = f"popular/{first_users[routing]}", _router_of(routing)
        hazard = "A model's router often has a kernel of its own."
        yield from (_mixed(name, hazard, router, t, _PLAIN_KINDS) for t in DTYPES)
        if routing.bias:
            hazard, bias = _BIASES["excluded"]
            yield _mixed(f"{name}/excluded", hazard, replace(router, bias=bias), F32, ["tails"])


def _paths() -> Iterator[Draft]:
    """Each kind of logits and of bias, on each path that a kernel may have."""
    sizes = (16, 3, 4, 2), (256, 8, 8, 4), (1104, 8, 8, 4)
    for (experts, k, groups, top), scoring, grouped, t in product(
        sizes, ("softmax", "sigmoid"), (False, True), DTYPES
    ):
        if experts > 256 and not (grouped and t == F32):
            continue
        counts = (groups, top) if grouped else (1, 1)
        routing = popular.Routing(experts, k, scoring, False, True, 1.0, *counts)
        name, router = f"paths/{scoring}{'-grouped' * grouped}", _router_of(routing)
        yield _mixed(name, "Every kind of logits.", router, t, KINDS)
        biased = replace(router, bias=_mirrored)
        yield _mixed(f"{name}/biased", "Every kind of logits, with a bias.", biased, t, KINDS)
        for kind in "far-negative-bias", "excluded", *["some-excluded"] * grouped:
            hazard, bias = _BIASES[kind]
            yield _mixed(
                f"{name}/{kind}", hazard, replace(router, bias=bias), t, ["tails", "sorted"]
            )


def _many_tokens() -> Iterator[Draft]:
    kind = Kind("More tokens than one wave of blocks covers.")
    yield draft("large", kind, REQUIRED, 8192, stored=61, timed=True)
    yield draft("large", kind, QWEN3, 8192, BF16, stored=61, timed=True)
    yield draft("deepseek-v3/large", kind, DEEPSEEK_V3, 8192, stored=61, timed=True)
    yield draft("deepseek-v3/decode", Kind("One token."), DEEPSEEK_V3, 1, timed=True)
    yield draft("large", Kind("More tokens than grid.y holds."), MIXTRAL, 70001, stored=61)
    kind = Kind("One token more than a block, a wave or a grid holds.")
    for tokens, t in zip(popular.MANY_ROWS, cycle(DTYPES)):
        yield draft("many-tokens", kind, MIXTRAL, tokens, t, stored=61)
    every_option = Router(8, 2, _sigmoid(groups=4, top_groups=2), _mirrored)
    yield draft("options/many-tokens", kind, every_option, 2**18 + 1, stored=61)


_Experts = Annotated[int, click.IntRange(1, 1 << 16), range(1, 4098)]


@dataclass(frozen=True)
class RouterGeometry:
    tokens: Count
    experts: _Experts
    _: KW_ONLY
    k: Annotated[int, click.IntRange(1, 1024), range(1, 130)]
    dtype: Annotated[str | None, click.Choice(["f32", "bf16"], case_sensitive=False)] = None
    scoring: Annotated[str, click.Choice(["softmax", "sigmoid"])] = "softmax"
    renormalize: Flag = True
    scale: Annotated[float, click.FloatRange(2.0**-10, 2.0**10), (2.5, 0.3)] = 1.0
    bias: Flag = False
    groups: Annotated[int, click.IntRange(1, 256), range(1, 66)] = 1
    top_groups: Annotated[int, click.IntRange(1, 1 << 16), range(1, 66)] = 1

    def __post_init__(self) -> None:
        size, rest = divmod(self.experts, self.groups)
        require(not rest, f"{self.experts} experts do not divide into {self.groups} groups")
        require(self.groups == 1 or size > 1, "a group needs two experts")
        require(self.top_groups <= self.groups, "top_groups is more than groups")
        left = size * self.top_groups
        require(self.k <= left, f"k is more than the {left} experts that it chooses from")

    @property
    def work(self) -> int:
        return min(self.tokens, 31) * self.experts * (4 + self.k // 8)


def at_shape(g: RouterGeometry) -> Iterator[Draft]:
    mirrored = _router_of(g)
    spread = _spread_of(mirrored)
    router = replace(mirrored, bias=_steps(-spread, spread) if g.bias else None)
    kinds = [(name, kind, mirrored if name == "duels" else router) for name, kind in KINDS.items()]
    stored = min(g.tokens, 31 if g.experts <= 1024 else 11)
    for t, (name, kind, each) in product(DTYPES, [*kinds, *_biases_and_groups(router)]):
        if g.dtype in (None, label(t)):
            yield draft(name, kind, each, g.tokens, t, stored=stored, timed=name == "normal")
