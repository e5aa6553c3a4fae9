"""The grids of GGUF's IQ1, IQ2 and IQ3 types: tables of 4 or 8 levels to an entry.

They were found by search and follow no formula, so they are taken from the gguf package.
"""

from functools import cache

import numpy as np

GRID_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


@cache
def grid(qtype: str) -> np.ndarray:
    """int8 [entries, 4 or 8]."""
    from gguf import quants

    codec = getattr(quants, qtype.upper())
    codec.init_grid()
    return codec.grid.reshape(codec.grid_shape).astype(np.int8)
