"""Fits the constants by which `matvec`, the products and `act` choose their plans.

python benchmarks/fit_plans.py matvec h100-matvec.json [h200-matvec.json ...]

A file that is missing is first filled with timings from the GPU at hand. The script prints the
constants for the family's plan.py, which are that module's floats, and what each choice loses.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from kernelgate.kernels.cuda.act import plan as act_plan
from kernelgate.kernels.cuda.gemm import plan as gemm_plan
from kernelgate.kernels.cuda.gemm.formats import FP4, ROWS, Format, int4_layout
from kernelgate.kernels.cuda.matvec import plan as matvec_plan
from kernelgate.kernels.cuda.runtime.gpu import Gpu

LAYERS = [(4096, 14336), (14336, 4096), (4096, 4096), (2048, 7168), (8192, 2048), (1536, 4096)]
LAYERS += [(3072, 1024), (1024, 3072), (5120, 5120), (6144, 2560)]  # outputs and inputs
MOST_RIVALS, SLOWEST_RIVAL = 32, 1.5  # by today's estimates
ROUNDS, PRIOR = 12, 0.1  # the prior keeps a constant that no timing bears on


@dataclass(frozen=True)
class Cell:
    tensors: tuple[Any, ...]  # the arguments of the family's function in time_plans.py
    problem: tuple[Any, ...]  # those of its `microseconds`, after the plan
    plans: list[Any]

    @property
    def name(self) -> str:
        return " ".join(str(one) for one in self.tensors if isinstance(one, int | str))


def matvec_cells(gpu: Gpu) -> Iterator[Cell]:
    batches = 1, 2, 4, 8, 16, 32, 128
    for qtype, (rows, cols), n in product(("q4_K", "q6_K", "q8_0"), LAYERS, batches):
        form = matvec_plan.FORMATS[qtype]
        w = matvec_plan.Matrix(form, rows, cols // form.chunk)
        lengths = matvec_plan.slice_lengths(w)
        plans = [plan for one in lengths for plan in matvec_plan.candidates(w, n, one, gpu)]
        yield Cell((qtype, rows, cols, n), (w, n, gpu), plans)


def gemm_cells(gpu: Gpu) -> Iterator[Cell]:
    forms = {
        "bf16": Format(ROWS, "BFloat16"),
        "row-scales": Format(ROWS, "E4m3"),
        "block-scales": Format(ROWS, "E4m3", has_block_scales=True),
        "int4": Format(int4_layout("BFloat16", 128), "BFloat16"),
        "nvfp4": Format(FP4["nvfp4"], "BFloat16"),
    }
    for (name, form), (n, k), m in product(forms.items(), LAYERS, (16, 32, 64, 128, 256, 600)):
        blocks, chunks = n // 128, k * form.x_itemsize // form.x_bytes
        plans = list(gemm_plan.candidates(gpu, form, m, blocks, chunks))
        yield Cell((name, m, n, k, form), (gpu, form, blocks, chunks), plans)


def act_cells(gpu: Gpu) -> Iterator[Cell]:
    for (oc, ic), m in product(LAYERS, (1, 16, 64, 128, 300, 512, 1000)):
        chunks, blocks = ic // 128, oc // 128
        plans = act_plan.candidates(gpu, m, chunks, blocks, 3)
        yield Cell((3, m, ic, oc), (gpu, chunks, blocks), plans)


FAMILIES = {
    "matvec": (matvec_plan, matvec_cells),
    "gemm": (gemm_plan, gemm_cells),
    "act": (act_plan, act_cells),
}
Timed = tuple[Cell, np.ndarray]  # with the microseconds of each plan


def estimates(model: ModuleType, cell: Cell) -> np.ndarray:
    return np.array([model.microseconds(plan, *cell.problem) for plan in cell.plans])


def rivals(model: ModuleType, cell: Cell) -> list[Any]:
    ranked = dict(sorted(zip(cell.plans, estimates(model, cell), strict=True), key=lambda p: p[1]))
    most = SLOWEST_RIVAL * min(ranked.values())
    return [plan for plan, estimate in ranked.items() if estimate <= most][:MOST_RIVALS]


def measure(family: str, path: Path) -> None:
    import time_plans

    from kernelgate.kernels.cuda.runtime import launch

    (model, cells), gpu, found = FAMILIES[family], launch.gpu(), {}
    for cell in cells(gpu):
        plans = rivals(model, cell)
        race = time_plans.Race(getattr(time_plans, family)(*cell.tensors), plans)
        found[cell.name] = list(zip(map(astuple, plans), race.microseconds(), strict=True))
    path.write_text(json.dumps({"gpu": astuple(gpu), "cells": found}))


def read(family: str, path: Path) -> Iterator[Timed]:
    (model, cells), stored = FAMILIES[family], json.loads(path.read_text())
    for cell in cells(Gpu(*stored["gpu"])):
        if timings := stored["cells"].get(cell.name):
            plans = [model.Plan(*fields) for fields, _ in timings]
            yield Cell(cell.tensors, cell.problem, plans), np.array([us for _, us in timings])


def misses(model: ModuleType, timed: list[Timed]) -> np.ndarray:
    """Relative errors. A cell's common error counts little, and so do its slow plans."""
    parts = []
    for cell, times in timed:
        errors, weights = np.log(estimates(model, cell) / times), (times.min() / times) ** 3
        parts.append(weights * (errors - 0.8 * np.average(errors, weights=weights)))
    return np.concatenate(parts)


def fit(model: ModuleType, timed: list[Timed]) -> dict[str, float]:
    """Damped Gauss-Newton steps on the constants' logarithms. It leaves them set in `model`."""
    start = {name: value for name, value in vars(model).items() if type(value) is float}

    def residuals(logs: np.ndarray) -> np.ndarray:
        for (name, value), factor in zip(start.items(), np.exp(logs), strict=True):
            setattr(model, name, float(value * factor))
        return np.concatenate([misses(model, timed), PRIOR * logs])

    logs = np.zeros(len(start))
    for _ in range(ROUNDS):
        now = residuals(logs)
        slopes = [(residuals(logs + 0.02 * unit) - now) / 0.02 for unit in np.eye(len(start))]
        logs -= 0.5 * np.linalg.lstsq(np.transpose(slopes), now)[0].clip(-1, 1)
    residuals(logs)
    return {name: getattr(model, name) for name in start}


def report(model: ModuleType, timed: list[Timed]) -> None:
    losses = [
        (times[estimates(model, cell).argmin()] / times.min(), cell.name) for cell, times in timed
    ]
    mean = np.exp(np.mean([np.log(loss) for loss, _ in losses]))
    worst = ", ".join(f"{loss:.2f} in {name}" for loss, name in sorted(losses)[::-1][:3])
    print(f"# The chosen plans take {mean:.3f} times the fastest in {len(timed)} cells; {worst}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("timings", type=Path, nargs="+")
    options = parser.parse_args()
    for path in options.timings:
        if not path.exists():
            measure(options.family, path)
    model = FAMILIES[options.family][0]
    timed = [one for path in options.timings for one in read(options.family, path)]
    report(model, timed)
    for name, value in fit(model, timed).items():
        print(f"{name} = {float(f'{value:.3g}')}")
    report(model, timed)
