"""A bundled CPU kernel that is wrong on one path. $FAULT describes it, as JSON:

op, output: whose. where: [[tensor, axis, least, most], ...]. dtype: [tensor, name]. params: {...}.
effect: a key of EFFECTS.
"""

import functools
import importlib
import inspect
import json
import os
import pkgutil
from dataclasses import replace

import numpy as np

from kernelgate.decorator import DECLARED, Promises
from kernelgate.kernels import cpu


def _last_column(y):
    y[..., -1] = 0


def _last_row(y):
    y[-1] = y[0] if len(y) > 1 else 0


def _gain(y):
    y[:] = y.astype(float) * 1.25 if y.dtype.kind not in "iu" else y // 2


def _one_element(y):
    index = tuple(size // 2 for size in y.shape)
    y[index] = -1.5 * float(y[index]) + 1 if y.dtype.kind not in "iu" else y[index] ^ 0x55


EFFECTS = {"last column": _last_column, "last row": _last_row, "gain": _gain, "one": _one_element}
PREPARED = {}
FAULT = json.loads(os.environ["FAULT"])


def is_on_path(given):
    tensor, dtype = FAULT.get("dtype") or (None, None)
    return (
        all(low <= given[name].shape[axis] <= high for name, axis, low, high in FAULT["where"])
        and (not tensor or given[tensor].dtype.name == dtype)
        and all(given.get(name) == value for name, value in FAULT.get("params", {}).items())
    )


def noting(prepare):
    """The kernel itself may not get the parameters that this does."""

    @functools.wraps(prepare)
    def noted(**given):
        PREPARED.update(given)
        return prepare(**given)

    return noted


def spoiled(function):
    @functools.wraps(function)
    def kernel(**given):
        result = function(**given)
        named = inspect.signature(function).bind(**given)
        named.apply_defaults()
        returned = result if isinstance(result, dict) else {FAULT["output"]: result}
        arrays = {
            **PREPARED,
            **named.arguments,
            **{n: v for n, v in returned.items() if v is not None},
        }
        if is_on_path(arrays) and arrays[FAULT["output"]].size:
            with np.errstate(all="ignore"):
                EFFECTS[FAULT["effect"]](arrays[FAULT["output"]])
        return result

    return kernel


for module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
    importlib.import_module(module.name)
# Without its promises, whose guards would try other batch sizes and so make the search easier.
right = next(kernel for kernel in DECLARED if kernel.op == FAULT["op"])
promises = Promises(right.promises.profile, only_in_place=right.promises.only_in_place)
changes = {"function": spoiled(right.function), "prepare": right.prepare and noting(right.prepare)}
DECLARED.append(replace(right, module=__name__, promises=promises, **changes))
