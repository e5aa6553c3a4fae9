"""benchmarks/fit_plans.py, on timings that a cost model with known constants makes up."""

import json
import runpy
from dataclasses import astuple
from pathlib import Path

import pytest
from impls.gpus import GPUS

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "fit_plans.py"))


@pytest.mark.parametrize(
    "family, name", [("matvec", "_CHUNK_WARP"), ("gemm", "_DECODE_CHUNK"), ("act", "_DECODE_CHUNK")]
)
def test_a_changed_constant_is_found_again(family, name, tmp_path, monkeypatch):
    model, cells = SCRIPT["FAMILIES"][family]
    for constant, value in vars(model).copy().items():
        if type(value) is float:
            monkeypatch.setattr(model, constant, value)  # restores what the fit changes
    true, timings = getattr(model, name), {}
    for cell in list(cells(GPUS[90]))[::11]:
        plans = SCRIPT["rivals"](model, cell)[:12]
        timings[cell.name] = [(astuple(p), model.microseconds(p, *cell.problem)) for p in plans]
    path = tmp_path / "timings.json"
    path.write_text(json.dumps({"gpu": astuple(GPUS[90]), "cells": timings}))

    setattr(model, name, 2 * true)
    fitted = SCRIPT["fit"](model, list(SCRIPT["read"](family, path)))
    assert fitted[name] == pytest.approx(true, rel=0.2)
