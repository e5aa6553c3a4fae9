"""How a call inside a transformers model may be read as one of the operations.

Each tap gives sightings: how hard the call is for a kernel, and a function that copies out its
hardest part. That runs only for the hardest call so far, so a model's run needs little memory.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch

from kernelgate.dtypes import F32, I32, cast, label
from kernelgate.errors import GateError
from kernelgate.host import on_host
from kernelgate.tiled import Shape

from ..define.operation import Arrays
from ..ops.rope.cases import explicit_scaling
from ..registry import operations
from .source import notable_first

_ROWS, _COLUMNS, _PAGE = 13, 61, 16
_MOST_OUTPUTS = 1 << 17  # of attention
_EXPERT_WEIGHTS, _MOST_EXPERT_WEIGHTS = 1 << 23, 1 << 26  # in a case; in its one expert
_MASSIVE = "Real activations, of the layer and tokens whose largest value stands out most."


class LeftOut(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Call:
    module: Any
    args: Sequence[Any]
    named: Mapping[str, Any]
    result: Any
    positions: range
    products: Sequence["Call"]  # of the module and its children, so far
    config: Any


@dataclass(frozen=True)
class Reading:
    op: str
    inputs: Arrays
    params: Mapping[str, Any]
    outputs: Arrays  # the model's own, which must pass
    repeated: Mapping[str, Shape] = field(default_factory=dict)
    # The same in another operation's form, each with what turns its results into these outputs.
    others: Sequence[tuple["Reading", Callable[[Arrays], Arrays]]] = ()


@dataclass(frozen=True)
class Sighting:
    op: str
    hardness: float
    read: Callable[[], Iterable[Reading]]
    hazard: str = _MASSIVE
    variety: str = ""  # sets apart layers of one site that do different things


Tap = Callable[[Call], Iterable[Sighting]]


def _reading(op: str, given: Mapping[str, Any], outputs: Mapping[str, Any], **more: Any) -> Reading:
    """An option that is None or at its default is left out."""
    operation = operations()[op]
    inputs = {n: on_host(given[n]).copy() for n in operation.inputs if given.get(n) is not None}
    signature = operation.signature
    defaults = {n: v for n, v in signature.options.items() if n not in signature.params}
    params = {
        name: value
        for name, value in given.items()
        if name not in operation.tensors and value is not None and value != defaults.get(name)
    }
    return Reading(op, inputs, params, {n: on_host(v).copy() for n, v in outputs.items()}, **more)


def _rows(tensor: Any) -> Any:
    return tensor.reshape(-1, tensor.shape[-1])


def _standing_out(rows: Any) -> Any:
    """Each row's peak, over its mean size."""
    sizes = rows.float().abs().nan_to_num(0, 0)
    return sizes.amax(-1) / sizes.mean(-1).clamp(min=1e-30)


def _hardest(*scores: Any, most: int = _ROWS) -> Any:
    """The places that score highest, the ends, and others spread evenly."""
    return torch.tensor(np.sort(notable_first([on_host(s.float()) for s in scores])[:most]))


def _massive(
    op: str, rows: Any, read: Callable[[Any], Iterable[Reading]], variety: str = ""
) -> list[Sighting]:
    scores = _standing_out(rows)
    peaks = rows.abs().amax(-1).float()
    return [
        Sighting(
            op, float(scores.max()), lambda: read(_hardest(scores, peaks, -peaks)), variety=variety
        )
    ]


def _offsets(length: int) -> np.ndarray:
    return np.array([0, length], I32)


def rmsnorm(call: Call) -> list[Sighting]:
    (x,), y, module = map(_rows, call.args), _rows(call.result), call.module
    weight = getattr(module, "weight", None)
    weight = torch.ones_like(x[0]) if weight is None or not weight.ndim else weight

    def read(rows: Any) -> Iterator[Reading]:
        own_type = label(on_host(weight).dtype) if weight.dtype != x.dtype else None
        given = {"x": x[rows], "weight": weight, "eps": _eps(module), "weight_dtype": own_type}
        for offset in 0.0, 1.0:
            whole = dict.fromkeys("xy", tuple(x.shape))
            yield _reading(
                "rmsnorm", given | {"weight_offset": offset}, {"y": y[rows]}, repeated=whole
            )

    return _massive("rmsnorm", x, read, f"{x.shape[1]}")


def _by_rows(op: str, call: Call, names: Sequence[str], **fixed: Any) -> list[Sighting]:
    """For a module whose arguments are these inputs, of the shape of its result."""
    arrays, y = dict(zip(names, map(_rows, call.args), strict=True)), _rows(call.result)

    def read(rows: Any) -> Iterator[Reading]:
        given = {name: array[rows] for name, array in arrays.items()} | fixed
        whole = dict.fromkeys([*names, "y"], tuple(y.shape))
        yield _reading(op, given, {"y": y[rows]}, repeated=whole)

    return _massive(op, arrays["x"], read)


def gated_rmsnorm(call: Call) -> list[Sighting]:
    own = {"weight": call.module.weight, "eps": _eps(call.module)}
    return _by_rows("gated_rmsnorm", call, ["x", "gate"], **own)


def layer_norm(call: Call) -> list[Sighting]:
    module = call.module
    own = {"weight": module.weight, "bias": getattr(module, "bias", None), "eps": _eps(module)}
    return _by_rows("layer_norm", call, ["x"], **own)


def _eps(module: Any) -> float:
    return float(getattr(module, "eps", None) or module.variance_epsilon)


def gemm(call: Call) -> list[Sighting]:
    x, (weight, bias), y = _rows(call.args[0]), call.args[1:], _rows(call.result)

    def read(rows: Any) -> Iterator[Reading]:
        sizes = y[rows].abs().amax(0).float()
        columns = _hardest(sizes, -sizes, most=_COLUMNS)
        given = {
            "x": x[rows],
            "w": weight[columns],
            "bias": None if bias is None else bias[columns],
        }
        whole = {"x": x.shape, "w": weight.shape, "y": y.shape, "bias": y.shape[1:]}
        repeated = {name: tuple(shape) for name, shape in whole.items()}
        yield _reading("gemm", given, {"y": y[rows][:, columns]}, repeated=repeated)

    return _massive("gemm", x, read, f"{tuple(weight.shape)}")


def glu(call: Call) -> list[Sighting]:
    """The last product of an MLP is given what GLU makes of the results of those before it."""
    if len(call.products) < 2:
        return []  # its parts are a router and experts
    *first, y = [_rows(one.result) for one in call.products[:-1]] + [
        _rows(call.products[-1].args[0])
    ]
    if sum(one.shape[1] for one in first) != 2 * y.shape[1]:
        raise LeftOut("its activation has no gate")
    halves = torch.cat(first, dim=1).chunk(2, dim=1)
    config = call.config.get_text_config()
    named = str(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", ""))
    kinds = ["gelu", "gelu_tanh", "silu"] if named == "gelu" else ["silu", "gelu_tanh", "gelu"]

    def read(rows: Any) -> Iterator[Reading]:
        whole = dict.fromkeys(["gate", "up", "y"], tuple(y.shape))
        for (gate, up), kind in product([halves, halves[::-1]], kinds):
            given = {"gate": gate[rows], "up": up[rows], "kind": kind}
            yield _reading("glu", given, {"y": y[rows]}, repeated=whole)

    return _massive("glu", y, read)


def rope(call: Call) -> list[Sighting]:
    is_pair = isinstance(call.result, tuple)
    turned = [*call.args[:2], *call.result] if is_pair else [call.args[0]] * 2 + [call.result] * 2
    table, tokens = call.args[1 + is_pair], len(call.positions)
    if turned[0].shape[1] != tokens or turned[0].shape[2] == tokens == 1:
        turned = [one.transpose(1, 2) for one in turned]
    config, dim = call.config.get_text_config(), turned[0].shape[-1]
    found = config.rope_parameters
    settings = [own for own in found.values() if isinstance(own, dict)] or [found]
    spans = [n for n in (table.shape[-1], 2 * table.shape[-1]) if n <= dim and n % 2 == 0]

    def read(rows: Any) -> Iterator[Reading]:
        q, k, *results = (one[:, rows] for one in turned)
        # DeepSeek's code leaves neighbours in halves, in q and k alike.
        paired = [torch.stack(one.chunk(2, -1), -1).flatten(-2) for one in results]
        forms = ("half", results), ("interleaved", results), ("interleaved", paired)
        positions = np.array(call.positions, I32)[None, rows.numpy()]
        for own, span, (mode, outputs) in product(settings, spans, forms):
            try:
                scaling = explicit_scaling(own, config.max_position_embeddings)
            except GateError as error:
                raise LeftOut(str(error)) from error
            given = {"q": q, "k": k, "positions": positions, "theta": float(own["rope_theta"])}
            given |= {"mode": mode, "rotary_dim": span if span < dim else None, "scaling": scaling}
            yield _reading("rope", given, dict(zip(["q_out", "k_out"], outputs, strict=True)))

    layer = getattr(call.module, "layer_type", None) or getattr(call.module, "is_sliding", "")
    return _massive("rope", turned[1][0].flatten(1), read, f"{layer} {dim}")


def attention(call: Call) -> Iterator[Sighting]:
    module, (q, k, v) = call.module, (one[0].transpose(0, 1) for one in call.args[1:4])
    out, probabilities = call.result[0][0], call.result[1][0]
    window = call.named.get("sliding_window") or getattr(module, "sliding_window", None)
    scale = call.named.get("scaling") or q.shape[-1] ** -0.5
    last = slice(-max(_MOST_OUTPUTS // out[0].numel(), 1), None)

    def read() -> Iterator[Reading]:
        sinks = getattr(module, "sinks", None)
        shared = {"q": q[last], "q_offsets": _offsets(len(q[last])), "scale": float(scale)}
        shared |= {
            "sinks": None if sinks is None else sinks.float(),
            "softcap": call.named.get("softcap"),
        }
        for own in dict.fromkeys([window, None]):
            given = shared | {"window": own}
            paged = given | _paged(k_cache=k, v_cache=v)
            others = [(_reading("paged_attention", paged, {}), lambda o: {"out": o["out"]})]
            others += _absorbed(call, shared, k)
            given |= {"k": k, "v": v, "kv_offsets": _offsets(len(k)), "causal": True}
            yield _reading("attention", given, {"out": out[last]}, others=others)

    sink = float(probabilities[:, last, 0].float().mean())
    reach = float(q.abs().amax() * k.abs().amax())
    yield Sighting(
        "attention", sink, read, "The layer whose first key draws most weight.", f"{window}"
    )
    yield Sighting("attention", reach, read, "The layer with the largest q and k.", f"{window}")


def _paged(**pools: Any) -> dict[str, Any]:
    """One sequence, whose pages lie in reverse order."""
    length = len(next(iter(pools.values())))
    pages = -(-length // _PAGE)
    laid = {
        name: torch.cat([rows, rows[:1].expand(-length % _PAGE, *rows.shape[1:])])
        .unflatten(0, (pages, _PAGE))
        .flip(0)
        for name, rows in pools.items()
    }
    table = np.arange(pages, dtype=I32)[None, ::-1]
    return laid | {"kv_lens": np.array([length], I32), "page_table": table}


def _absorbed(call: Call, shared: Mapping[str, Any], k: Any) -> list[Any]:
    """Latent attention as engines run it: the keys' projection goes into q, the values' last."""
    weight = getattr(getattr(call.module, "kv_b_proj", None), "weight", None)
    latents = [_rows(one.args[0]) for one in call.products if one.args[1] is weight]
    if not latents or len(latents[0]) != len(k):
        return []
    q, plain = shared["q"], call.module.qk_nope_head_dim
    by_head = weight.unflatten(0, (q.shape[1], -1)).float()  # type: ignore[union-attr]
    taken_in = torch.einsum("thd,hdc->thc", q[..., :plain].float(), by_head[:, :plain])
    given = {**shared, "q": torch.cat([taken_in.to(q.dtype), q[..., plain:]], -1)}
    given |= _paged(cache=torch.cat([latents[0], k[:, 0, plain:]], -1))
    values = on_host(by_head[:, plain:])

    def projected(results: Arrays) -> Arrays:
        return {"out": np.einsum("thc,hdc->thd", results["out"], values)}

    return [(_reading("mla", given | {"value_dim": latents[0].shape[1]}, {}), projected)]


def router(call: Call) -> Iterator[Sighting]:
    """Its rule is for float32 weights, so the module is run again in that type."""
    module, x = call.module, _rows(call.args[0])
    k, bias = module.top_k, getattr(module, "e_score_correction_bias", None)
    ranked = _rows(call.result[0]).float().sort(descending=True).values
    closeness = ranked[:, min(k, ranked.shape[1] - 1)] - ranked[:, k - 1]

    def read() -> Iterator[Reading]:
        rows = _hardest(closeness, most=64)
        rows = torch.cat([rows, closeness.argsort(descending=True)[:16]]).unique()
        wide = {name: own.float() for name, own in module.state_dict().items()}
        logits, weights, ids = torch.func.functional_call(module, wide, (x[rows].float(),))
        given = {"logits": logits, "k": k, "bias": None if bias is None else bias.float()}
        given["scale"] = float(getattr(module, "routed_scaling_factor", 1))
        given |= {
            "groups": getattr(module, "num_group", 1),
            "top_groups": getattr(module, "topk_group", 1),
        }
        for scoring, renormalize in product(["softmax", "sigmoid"], [True, False]):
            own = given | {"scoring": scoring, "renormalize": renormalize}
            yield _reading("router", own, {"ids": ids.int(), "weights": weights})

    yield Sighting("router", float(closeness.max()), read, "The layer with the nearest tie.")


def moe(call: Call) -> list[Sighting]:
    """A case holds few experts, so the module is run again on just their tokens."""
    module, (x, ids, weights) = call.module, (*call.args, *call.named.values())
    x, first, second = _rows(x), module.gate_up_proj, module.down_proj
    each = first[0].numel() + second[0].numel()
    if each > _MOST_EXPERT_WEIGHTS:
        raise LeftOut(f"an expert has over {_MOST_EXPERT_WEIGHTS:,} weights")

    def read(rows: Any) -> Iterator[Reading]:
        room = max(_EXPERT_WEIGHTS // each, 1)
        if len(first) > room:
            rows = _standing_out(x).argsort(descending=True)[: max(room // ids.shape[1], 1)]
        chosen, shares = ids[rows, :room], weights[rows, :room]
        used, renamed = chosen.unique(return_inverse=True)
        given = {"x": x[rows], "ids": renamed.int(), "weights": shares.float()}
        y = {"y": module(x[rows], chosen, shares)}
        w1, w2 = first[used], second[used]
        if w1.shape[2] == x.shape[1] == w2.shape[1]:
            yield _reading("moe", given | {"w1": w1, "w2": w2}, y)
        if hasattr(module, "gate_up_proj_bias"):  # gpt-oss: transposed, and gates alternate
            order = torch.arange(w1.shape[2]).view(-1, 2).T.flatten()
            given |= {"w1": w1.mT[:, order], "b1": module.gate_up_proj_bias[used][:, order]}
            given |= {"w2": w2.mT, "b2": module.down_proj_bias[used], "beta": 1.0}
            yield _reading("moe", given | {"limit": module.limit, "alpha": module.alpha}, y)

    return _massive("moe", x, read)


def delta_rule(call: Call) -> Iterator[Sighting]:
    q, k, v = (one[0, :80] for one in call.args[:3])
    g, beta = (call.named[name][0, :80].float() for name in ("g", "beta"))

    def read() -> Iterator[Reading]:
        heads = _hardest(g.amax(0), -g.amin(0), most=4)
        of_keys = heads // (v.shape[1] // k.shape[1])
        state = call.named.get("initial_state")
        state = torch.zeros(1, v.shape[1], k.shape[2], v.shape[2]) if state is None else state
        given = {"q": q[:, of_keys], "k": k[:, of_keys], "v": v[:, heads], "g": g[:, heads]}
        given |= {
            "beta": beta[:, heads],
            "state": state[:, heads].float(),
            "scale": k.shape[2] ** -0.5,
        }
        given |= {"offsets": _offsets(len(q)), "slots": np.zeros(1, I32)}
        given["l2norm"] = bool(call.named.get("use_qk_l2norm_in_kernel"))
        yield _reading("gated_delta_rule", given, {"out": call.result[0][0, :80, heads]})

    yield Sighting("gated_delta_rule", float(-g.min()), read, "The layer with the strongest decay.")


def convolution(call: Call) -> list[Sighting]:
    x, weight, *rest = call.args
    return _convolved(call, x, x.new_zeros(1, *weight.shape), weight, *rest)


def convolution_step(call: Call) -> list[Sighting]:
    return _convolved(call, *call.args)


def _convolved(call: Call, x: Any, state: Any, weight: Any, bias: Any = None) -> list[Sighting]:
    x, y = x[0].T[:80], call.result[0].T[:80]

    def read(_: Any) -> Iterator[Reading]:
        given = {"x": x, "weight": weight, "bias": bias, "state": state[..., 1 - weight.shape[1] :]}
        given |= {"offsets": _offsets(len(x)), "slots": np.zeros(1, I32)}
        yield _reading(
            "causal_conv1d", given | {"silu": bool(call.named.get("activation"))}, {"y": y}
        )

    return _massive("causal_conv1d", x, read)


def sampling(call: Call) -> Iterator[Sighting]:
    """The model does not filter its logits, so there is nothing to check."""
    logits = call.args[0].float()
    settings = [
        (0.7, 50, 0.9, 0),
        (1, 0, 0.95, 0),
        (0.6, 20, 0.95, 0),
        (1.3, 0, 1, 0.05),
        (0, 0, 1, 0),
    ]
    temperature, top_k, top_p, min_p = np.resize(np.array(settings, F32), (len(logits), 4)).T
    given = {"logits": logits, "temperature": temperature, "top_k": cast(top_k, I32)}
    given |= {"top_p": top_p, "min_p": min_p}
    for one in _reading("filter_logits", given, {}), _reading("softmax", {"x": logits}, {}):
        yield Sighting(one.op, len(logits), [one].copy, "Real logits.")
