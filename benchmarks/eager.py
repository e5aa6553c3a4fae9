"""The host's time for one call from Python, outside a graph.

python benchmarks/eager.py IMPL PATTERN FILE...

For example: `cuda '*/tuned/*/1' build/cells/*.h5`. The calls are only queued within the time.
"""

import sys
from pathlib import Path
from timeit import timeit

from kernelgate.run.job import job_for
from kernelgate.run.options import Options
from kernelgate.run.plan import make_plan, selected
from kernelgate.run.worker.arrays import open_library
from kernelgate.run.worker.call import Launch, Resident
from kernelgate.run.worker.loader import Functions

CALLS, ROUNDS = 20, 5  # too few to fill the GPU's queue

impl, pattern, *files = sys.argv[1:]
options = Options([*map(Path, files)], impl=impl, patterns=[pattern])
functions = Functions(options.to_load())
with selected(options) as selection:
    for task in make_plan(options, selection, functions.load()).tasks:
        kernel = functions.kernels[task.kernel_index]
        library, job = open_library(kernel.arrays), job_for(task.vectors.read(task.entry))
        call = Launch(kernel, library, job, Resident(kernel, library, job)).caller()
        rounds = [timeit(call, library.synchronize, number=CALLS) for _ in range(ROUNDS)]
        print(f"{task.entry.id:60} {task.kernel.name:20} {1e6 * min(rounds) / CALLS:7.1f} µs")
