"""`--impl exllamav3` for `gate bench`: a graph leaves out the cast of x, which is not its work.

A replayed graph then misses a change of x, so gate it by its name, not through this file.
"""

import importlib
import sys
from pathlib import Path

import kernelgate

sys.path.append(str(Path(__file__).parent.parent / "build/peers"))
adapter = importlib.import_module("kernelgate.kernels.engines.exllamav3")

for path in adapter.PATHS:
    kernelgate.kernel("act", **adapter.promises(path))(adapter.layer(path, casts_in_graphs=False))
