"""Hand-made cases with every role, and right NumPy kernels for them.

`scan` is a recurrence over a ragged batch with a pool of states, `append` writes a paged cache, and
`lookup` reads one. Their values are small integers, so every order of sums gives the same bits.
"""

import numpy as np

from kernelgate.case import Case, Signature
from kernelgate.roles import Role
from kernelgate.rules import Bounded, Exact
from kernelgate.tiled import Tiled


def _case(name, signature, inputs, outputs, roles, rules=None):
    return Case(
        id=f"{signature.name}/{name}",
        signature=signature,
        hazard="Roles.",
        params={},
        tiles={n: Tiled(a, a.shape) for n, a in inputs.items()},
        outputs={n: Tiled(a, a.shape).layout for n, a in outputs.items()},
        roles=roles,
        rules={"exact": rules or [Exact(n, a) for n, a in outputs.items()]},
    )


def _values(seed, *shape):
    return np.random.default_rng(seed).integers(1, 200, shape).astype("f4")


def scan(x, weight, offsets, slots, state, y, total=None):
    for b, slot in enumerate(slots):
        rows = slice(offsets[b], offsets[b + 1])
        if slot >= 0 and rows.start < rows.stop:
            y[rows] = state[slot] + np.cumsum(x[rows] * weight, 0)
            state[slot] = y[rows][-1]
        if total is not None:
            total[b] = x[rows].sum()


def scan_case(lengths=(3, 0, 1, 5, 2), slots=(4, 1, 0, 6, -1), n=8):
    """A sequence whose slot is -1 is padding: its rows of y are unspecified."""
    offsets, slots = np.cumsum([0, *lengths], dtype="i4"), np.array(slots, "i4")
    inputs = {"x": _values(0, offsets[-1], n), "weight": _values(1, n)}
    inputs |= {"offsets": offsets, "slots": slots, "state": _values(2, 8, n)}
    inputs["state"].view("u4")[[2, 3, 5], 0] = 0x8000_0000, 0x7FC0_1234, 0x7FC0_0000
    y, state = np.zeros_like(inputs["x"]), inputs["state"].copy()
    scan(**inputs | {"state": state}, y=y, total=(total := np.zeros(len(slots), "f4")))
    specified = np.repeat(slots >= 0, lengths)[:, None] & np.ones(n, bool)
    rules = [
        Bounded("y", y, np.zeros(y.shape), n, np.ones((len(y), 2)), 1.0, specified),
        Bounded("state", state, np.zeros(state.shape), n, np.ones((8, 2)), 1.0),
        Exact("total", total),
    ]
    outputs = {"y": y, "state": state, "total": total}
    roles = {
        "x": Role("activation", ("token", "channel"), 0),
        "weight": Role("weight", ("channel",)),
        "offsets": Role("offsets", ("sequence",), 0, ("token",)),
        "slots": Role("index", ("sequence",), 0, ("slot",)),
        "state": Role("state", ("slot", "channel")),
        "y": Role("activation", ("token", "channel"), 0),
        "total": Role("activation", ("sequence",), 0),
    }
    signature = Signature("scan", 1, [*inputs], [], {}, [*outputs], ["exact"], ["total"])
    name = f"{'-'.join(map(str, lengths)) or 'none'}x{n}"
    return _case(name, signature, inputs, outputs, roles, rules)


def append(k, slots, cache):
    cache[np.divmod(slots[slots >= 0], cache.shape[1])] = k[slots >= 0]


def append_case(slots=(9, -1, 2, 3, 14), n=8):
    inputs = {"k": _values(0, len(slots), n), "slots": np.array(slots, "i8")}
    inputs["cache"] = _values(1, 5, 4, n)
    append(**inputs | {"cache": (cache := inputs["cache"].copy())})
    roles = {
        "k": Role("activation", ("token", "channel"), 0),
        "slots": Role("index", ("token",), 0, ("page", "slot")),
        "cache": Role("state", ("page", "slot", "channel")),
    }
    signature = Signature("append", 1, [*inputs], [], {}, ["cache"], ["exact"])
    return _case(f"{len(slots)}x{n}", signature, inputs, {"cache": cache}, roles)


def lookup(q, table, cache, y):
    y[:] = q + cache[table].sum((1, 2))


def lookup_case(n=8):
    table = np.array([[3, 0], [1, 1], [4, 3]], "i4")
    inputs = {"q": _values(0, 3, n), "table": table, "cache": _values(1, 5, 4, n)}
    lookup(**inputs, y=(y := np.zeros((3, n), "f4")))
    roles = {
        "q": Role("activation", ("row", "channel"), 0),
        "table": Role("index", ("row", "entry"), 0, ("page",)),
        "cache": Role("weight", ("page", "slot", "channel")),
        "y": Role("activation", ("row", "channel"), 0),
    }
    signature = Signature("lookup", 1, [*inputs], [], {}, ["y"], ["exact"])
    return _case(f"3x{n}", signature, inputs, {"y": y}, roles)


def copy_case(x):
    roles = dict.fromkeys("xy", Role("activation", ("row", "column"), 0))
    signature = Signature("copy", 1, ["x"], [], {}, ["y"], ["exact"])
    return _case(f"{x.dtype}/{len(x)}x{x.shape[1]}", signature, {"x": x}, {"y": x}, roles)


def wanted(case):
    return {rule.output: rule.want.copy() for rule in case.rules["exact"]}
