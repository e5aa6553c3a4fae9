"""Small RMSNorm cases, and a way to take many kernels through one run of the gate."""

from functools import partial
from pathlib import Path

import numpy as np

from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import Draft
from kernelgate.gen.registry import operations
from kernelgate.writer import write_vectors

IMPLS = Path(__file__).parent / "impls"


def _inputs(draws, shape):
    rng = np.random.default_rng(0)
    return {
        "x": rng.normal(size=shape).astype("f4"),
        "weight": rng.normal(size=shape[1]).astype("f4"),
    }


def rmsnorm_case(rows, n, repeated_to=None):
    repeated = dict.fromkeys("xy", (repeated_to, n)) if repeated_to else {}
    inputs = partial(_inputs, shape=(rows, n))
    draft = Draft(f"rmsnorm/{rows}x{n}", "Guards.", inputs, {"eps": 1e-5}, repeated)
    return build_case(operations()["rmsnorm"], draft, 0)


def write_case(folder, *shape):
    write_vectors(folder / "case.h5", [rmsnorm_case(*shape)], {"seed": 0})
    return folder / "case.h5"


def told(record):
    return f"{record['verdict']}: " + " | ".join(record["lines"])
