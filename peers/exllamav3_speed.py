"""exllamav3_act.py for `gate bench`: a graph leaves out the cast of x, which is not its work.

A replayed graph then misses a change of x, so gate it through that file, not this one.
"""

import exllamav3_act

exllamav3_act.casts_in_graphs = False
