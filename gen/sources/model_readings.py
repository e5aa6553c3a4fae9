"""How the large calls inside a transformers model are read as operations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from kernelgate.dtypes import F32, I32, cast, label
from kernelgate.errors import GateError
from kernelgate.host import on_host

from ..define.geometry import require
from ..define.operation import Arrays
from .mixing_parts import scaling_within
from .model_calls import (
    Call,
    Reading,
    Sighting,
    by_rows,
    hardest,
    massive,
    reading,
    rows_of,
    standing_out,
)

_COLUMNS, _PAGE = 61, 16
_MOST_OUTPUTS = 1 << 17  # of attention
_EXPERT_WEIGHTS, _MOST_EXPERT_WEIGHTS = 1 << 23, 1 << 26  # in a case; in its one expert
# Temperature, top-k, top-p and min-p, for the logits of each step.
_SETTINGS = (0.7, 50, 0.9, 0), (1, 0, 0.95, 0), (0.6, 20, 0.95, 0), (1.3, 0, 1, 0.05), (0, 0, 1, 0)
_DRAWS = 256  # of each row


def _one_sequence(length: int) -> Arrays:
    return {"offsets": np.array([0, length], I32), "slots": np.zeros(1, I32)}


def _first(module: Any, *names: str, default: Any = None) -> Any:
    found = (getattr(module, name, None) for name in names)
    return next((value for value in found if value is not None), default)


def norm(call: Call) -> Iterator[Sighting]:
    module, (x, *gate), y = call.module, (*call.args, *call.named.values()), call.result
    weight = _first(module, "weight", default=x.new_ones(x.shape[-1]))
    require(weight.shape == x.shape[-1:], f"{call.name}, whose weights are not those of one row")
    eps = _first(module, "eps", "variance_epsilon", default=1e-5)
    own = {"weight": weight, "eps": float(eps)}
    if gate:
        inputs, forms = {"x": x, "gate": gate[0]}, [("gated_rmsnorm", own)]
    else:
        types = {
            f"{name}_dtype": label(on_host(one.flatten()[:1]).dtype)
            for name, one in (("weight", weight), ("out", y))
            if one.dtype != x.dtype
        }
        inputs, forms = (
            {"x": x},
            [("rmsnorm", own | types | {"weight_offset": n}) for n in (0.0, 1.0)],
        )
        own["bias"] = getattr(module, "bias", None)
        centred = [("layer_norm", own | {"weight": w}) for w in (weight, weight + 1)]
        forms = centred + forms if "LayerNorm" in call.name else forms
    yield (found := by_rows(inputs, {"y": y}, *forms))
    faintest = float(x.float().square().mean(-1).min())
    hazard = "Real activations, of the layer with the faintest row, where eps matters most."
    yield replace(found, hardness=-faintest, hazard=hazard)


def gemm(call: Call) -> Iterator[Sighting]:
    x, (weight, bias), y = rows_of(call.args[0]), call.args[1:], rows_of(call.result)

    def read(rows: Any) -> Iterator[Reading]:
        sizes = y[rows].abs().amax(0).float()
        columns = hardest(sizes, -sizes, most=_COLUMNS)
        given = {
            "x": x[rows],
            "w": weight[columns],
            "bias": bias if bias is None else bias[columns],
        }
        whole = {"x": x.shape, "w": weight.shape, "y": y.shape, "bias": y.shape[1:]}
        repeated = {name: tuple(shape) for name, shape in whole.items()}
        yield reading("gemm", given, {"y": y[rows][:, columns]}, repeated=repeated)

    yield massive("gemm", x, read, f"{len(weight)}")


def rope(call: Call) -> Iterator[Sighting]:
    is_pair = isinstance(call.result, tuple)
    turned = [*call.args[:2], *call.result] if is_pair else [call.args[0]] * 2 + [call.result] * 2
    tables, tokens = call.args[1 + is_pair :][:2], len(call.positions)
    if turned[0].shape[2] == tokens:
        turned = [one.transpose(1, 2) for one in turned]
    dim, width = turned[0].shape[-1], tables[0].shape[-1]
    found = getattr(call.config, "rope_parameters", None) or {"rope_theta": 1e4}
    settings = [own for own in found.values() if isinstance(own, dict)] or [found]
    spans = [n for n in (width, 2 * width) if n <= dim and n % 2 == 0]

    def read(rows: Any) -> Iterator[Reading]:
        q, k, *results = (one[:, rows] for one in turned)
        # DeepSeek's code leaves neighbours in halves, in q and k alike.
        paired = [torch.stack(one.chunk(2, -1), -1).flatten(-2) for one in results]
        forms = ("half", results), ("interleaved", results), ("interleaved", paired)
        positions, cause = np.array(call.positions, I32)[None, rows.numpy()], "they fit no formula"
        for own, span, (mode, outputs) in product(settings, spans, forms):
            try:
                scaling = scaling_within(own, call.config.max_position_embeddings)
            except GateError as error:
                cause = str(error)
                continue
            given = {"q": q, "k": k, "positions": positions, "theta": float(own["rope_theta"])}
            given |= {"mode": mode, "rotary_dim": span if span < dim else None, "scaling": scaling}
            yield reading("rope", given, dict(zip(["q_out", "k_out"], outputs, strict=True)))
        # Else the model's own tables, whose last axis holds each pair once or twice.
        for span, (mode, outputs), step in product(spans * (len(tables) - 1), forms, (1, 2)):
            cos, sin = (rows_of(t)[rows, ::step][:, : span // 2].repeat(1, 2) for t in tables)
            given = {"q": q[..., :span], "k": k[..., :span], "cos": cos, "sin": sin, "mode": mode}
            own = {"q_out": outputs[0][..., :span], "k_out": outputs[1][..., :span]}
            yield reading("rope_apply", given, own, lacks=f"rope's angles: {cause}")

    layer = _first(call.module, "layer_type", "is_sliding")
    yield massive("rope", turned[1][0].flatten(1), read, f"{layer} {turned[0].shape[2]}")


def attention(call: Call) -> Iterator[Sighting]:
    module, (q, k, v) = call.module, (one[0].transpose(0, 1) for one in call.args[1:4])
    out, probabilities = call.result[0][0], call.result[1][0]
    window = call.named.get("sliding_window") or getattr(module, "sliding_window", None)
    mask = (*call.args, call.named.get("attention_mask"))[4]
    scale = call.named.get("scaling") or q.shape[-1] ** -0.5
    seen = len(k) if mask is None else int((mask[0, 0, -1] == 0).sum())
    if seen < call.positions.stop:  # some models give their window to the mask alone
        window = getattr(call.config, "sliding_window", None)
        require(seen == window, "attention under a mask that is no sliding window")
    last = slice(-max(_MOST_OUTPUTS // out[0].numel(), 1), None)

    def read() -> Iterator[Reading]:
        sinks, offsets = getattr(module, "sinks", None), np.array([0, len(q[last])], I32)
        shared = {"q": q[last], "q_offsets": offsets, "scale": float(scale)}
        shared |= {"sinks": sinks if sinks is None else sinks.float()}
        shared |= {"softcap": call.named.get("softcap")}
        pools, new = _paged(k_cache=k, v_cache=v), np.arange(len(k))[-len(q) :]
        slots = pools["page_table"][0, new // _PAGE] * _PAGE + new % _PAGE
        stored = {name: pool.flip(0) for name, pool in pools.items() if name.endswith("cache")}
        stored |= {"k": k[-len(q) :], "v": v[-len(q) :], "slots": slots}
        for own in dict.fromkeys([window, None]):
            given = shared | {"window": own}
            others = [(reading("paged_attention", given | pools, {}), lambda o: {"out": o["out"]})]
            others = _absorbed(call, shared, k) or [
                *others,
                (reading("kv_append", stored, {}), None),
            ]
            given |= {"k": k, "v": v, "kv_offsets": np.array([0, len(k)], I32), "causal": True}
            yield reading("attention", given, {"out": out[last]}, others=others)

    sink = float(probabilities[:, last, 0].float().mean())
    reach, variety = float(q.abs().amax() * k.abs().amax()), f"{window} {q.shape[1:]} {v.shape[1:]}"
    yield Sighting("attention", sink, read, "The layer whose first key draws most weight.", variety)
    yield Sighting("attention", reach, read, "The layer with the largest q and k.", variety)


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
    latents = [rows_of(x) for x, w, _ in call.products if w is weight]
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

    return [(reading("mla", given | {"value_dim": latents[0].shape[1]}, {}), projected)]


def router(call: Call) -> Iterator[Sighting]:
    """Its rule is for float32 weights, so the module is run again in that type."""
    module, (x, *rest) = call.module, call.args
    x, k, holder = rows_of(x), module.top_k, getattr(module, "moe_statics", module)
    bias = _first(holder, "e_score_correction_bias", default=(*rest, None)[0])
    ranked = rows_of(call.result[0]).float().sort(descending=True).values
    closeness = ranked[:, min(k, ranked.shape[1] - 1)] - ranked[:, k - 1]

    def read() -> Iterator[Reading]:
        rows = hardest(closeness, most=64)
        rows = torch.cat([rows, closeness.argsort(descending=True)[:16]]).unique()
        wide = {name: own.float() for name, own in module.state_dict().items()}
        logits, weights, ids = torch.func.functional_call(module, wide, (x[rows].float(), *rest))
        given = {"logits": logits, "k": k, "bias": bias if bias is None else bias.float().flatten()}
        scales = "routed_scaling_factor", "router_scaling_factor", "route_scale"
        given["scale"] = float(_first(module, *scales, default=1))
        groups = {"groups": _first(module, "num_group", "n_group")}
        groups["top_groups"] = _first(module, "topk_group")
        for scoring, renormalize, more in product(
            ["softmax", "sigmoid"], [True, False], [groups, {}]
        ):
            own = given | more | {"scoring": scoring, "renormalize": renormalize}
            yield reading("router", own, {"ids": ids.int(), "weights": weights})

    yield Sighting("router", float(closeness.max()), read, "The layer with the nearest tie.")


def moe(call: Call) -> Iterator[Sighting]:
    """A case holds few experts, so the module is run again on just their tokens."""
    module, (x, ids, weights) = call.module, (*call.args, *call.named.values())
    x, first, second = rows_of(x), module.gate_up_proj, module.down_proj
    each = first[0].numel() + second[0].numel()
    require(each <= _MOST_EXPERT_WEIGHTS, f"experts of over {_MOST_EXPERT_WEIGHTS:,} weights each")

    def read(rows: Any) -> Iterator[Reading]:
        room = max(_EXPERT_WEIGHTS // each, 1)
        if len(first) > room:
            rows = standing_out(x).argsort(descending=True)[: max(room // ids.shape[1], 1)]
        chosen, shares = ids[rows, :room], weights[rows, :room]
        used, renamed = chosen.unique(return_inverse=True)
        given = {"x": x[rows], "ids": renamed.int(), "weights": shares.float()}
        y = {"y": module(x[rows], chosen, shares)}
        w1, w2 = first[used], second[used]
        if w1.shape[2] == x.shape[1] == w2.shape[1]:
            yield reading("moe", given | {"w1": w1, "w2": w2}, y)
        if hasattr(module, "gate_up_proj_bias"):  # gpt-oss: transposed, and gates alternate
            order = torch.arange(w1.shape[2]).view(-1, 2).T.flatten()
            given |= {"w1": w1.mT[:, order], "b1": module.gate_up_proj_bias[used][:, order]}
            given |= {"w2": w2.mT, "b2": module.down_proj_bias[used], "beta": 1.0}
            yield reading("moe", given | {"limit": module.limit, "alpha": module.alpha}, y)

    yield massive("moe", x, read)


def delta_rule(call: Call) -> Iterator[Sighting]:
    q, k, v = (one[0, :80] for one in call.args[:3])
    g, beta = (call.named[name][0, :80].float() for name in ("g", "beta"))

    def read() -> Iterator[Reading]:
        heads = hardest(g.amax(0), -g.amin(0), most=4)
        of_keys = heads // (v.shape[1] // k.shape[1])
        state = call.named.get("initial_state")
        state = torch.zeros(1, v.shape[1], k.shape[2], v.shape[2]) if state is None else state
        given = {"q": q[:, of_keys], "k": k[:, of_keys], "v": v[:, heads], "g": g[:, heads]}
        given |= {"beta": beta[:, heads], "state": state[:, heads].float()}
        given |= {"scale": k.shape[2] ** -0.5, **_one_sequence(len(q))}
        given["l2norm"] = bool(call.named.get("use_qk_l2norm_in_kernel"))
        yield reading("gated_delta_rule", given, {"out": call.result[0][0, :80, heads]})

    yield Sighting("gated_delta_rule", float(-g.min()), read, "The layer with the strongest decay.")


def convolution(call: Call) -> Iterator[Sighting]:
    x, *rest = call.args
    state = rest.pop(0) if call.name.endswith("update") else x.new_zeros(1, *rest[0].shape)
    (weight, bias, activation, *_), x, y = (*rest, None, None), x[0].T[:80], call.result[0].T[:80]
    given = {"x": x, "weight": weight, "bias": bias, "state": state[..., 1 - weight.shape[1] :]}
    given |= {"silu": bool(call.named.get("activation", activation)), **_one_sequence(len(x))}
    yield massive("causal_conv1d", x, lambda _: [reading("causal_conv1d", given, {"y": y})])


def sampling(call: Call) -> Iterator[Sighting]:
    """The model does not filter its logits, so there is nothing to check."""
    logits = torch.stack(list(call.args)).float()
    temperature, top_k, top_p, min_p = np.resize(np.array(_SETTINGS, F32), (len(logits), 4)).T
    given = {"logits": logits, "temperature": temperature, "top_k": cast(top_k, I32)}
    given |= {"top_p": top_p, "min_p": min_p}
    rows = _DRAWS * len(logits)
    whole = {name: (rows, *one.shape[1:]) for name, one in given.items()} | {"ids": (rows,)}
    drawn = given | {"temperature": np.tile(temperature, _DRAWS), "seed": 1}
    for one in (
        reading("filter_logits", given, {}),
        reading("sample", drawn, {}, repeated=whole),
        reading("softmax", {"x": logits}, {}),
    ):
        yield Sighting(one.op, len(logits), [one].copy, "Real logits.")
