"""Kernels that are wrong on one path: a range of sizes, a type and an option together.

A known mistake sees only a case's tile. These are kernels, and see its whole tensors.
"""

import inspect
import math
import re
from functools import cache, cached_property

import numpy as np
import pytest

from kernelgate.gen.build import build_case
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.registry import operations
from kernelgate.kernels.cpu import attention, gemm, matvec, moe, recurrent, sampling

SIZES = {
    "scaled_quant": "m k",
    "glu": "m n",
    "moe": "m k n",
    "matvec": "n k m",
    "filter_logits": "m n",
    "sample": "m n",
    "gated_delta_rule": "sequences m key_heads heads dk dv",
    "causal_conv1d": "sequences m n width",
}


class Path:
    """What a kernel's dispatch may read. m is the rows or tokens."""

    format = rule = limit = l2norm = None

    def __init__(self, draft):
        op, dtype, *_, rest = draft.id.split("/")
        sizes = map(int, re.findall(r"\d+", rest))
        vars(self).update(zip(SIZES.get(op, "m n k").split(), sizes, strict=False), **draft.params)
        self.draft, self.dtype, self.has = draft, dtype.split("-")[0], draft.repeated
        if op == "moe":
            self.experts, self.top_k = self.has["w1"][0], self.has["ids"][1]

    @cached_property
    def inputs(self):
        return self.draft.inputs(Draws(0, self.draft.id))

    @property
    def lengths(self):
        return np.diff(self.inputs["offsets"])


@cache
def paths(op):
    def size(draft):
        return sum(math.prod(n or 1 for n in shape) for shape in draft.repeated.values())

    return [Path(draft) for draft in sorted(operations()[op].drafts(), key=size)]


def run(case, **changes):
    """The bundled NumPy kernel, on a case with some other inputs."""
    modules = attention, gemm, moe, matvec, sampling, recurrent
    kernel = next(vars(one)[case.op] for one in modules if case.op in vars(one))
    given = {**case.inputs, **case.params, **changes}
    if case.op == "matvec" and "qtype" not in changes:  # else w is decoded already
        given |= matvec.decode_once(given["w"], qtype=given["qtype"])
    outputs = {
        name: given[name].copy() if name in given else np.zeros(out.shape, out.dtype)
        for name, out in case.outputs.items()
    }
    names = inspect.signature(kernel).parameters
    kernel(**{name: value for name, value in (given | outputs).items() if name in names})
    return outputs


def where(mask, wrong, right):
    return {name: np.where(mask, wrong[name], right[name]) for name in right}


class Faults(dict):
    def __call__(self, op, on_path, admitted_by=None):
        def add(function):
            self[function.__name__] = op, on_path, function, admitted_by

        return add

    @np.errstate(all="ignore")
    def check(self, name):
        """Some default case on its path must fail it, in every profile but `admitted_by`."""
        op, on_path, kernel, admitted_by = self[name]
        tried = 0
        for path in filter(on_path, paths(op)):
            case, tried = build_case(operations()[op], path.draft, 0), tried + 1
            outputs = kernel(case, path)
            passing = {one for one in case.profiles if case.judge(profile=one, **outputs)}
            assert admitted_by in passing or admitted_by not in case.profiles
            if passing <= {admitted_by}:
                assert any(case.judge(profile=one, **run(case)) for one in case.profiles)
                return
        pytest.fail(f"it passes all {tried} cases on its path in some profile")
