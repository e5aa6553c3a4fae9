"""The guards, which catch what no expected value can. docs/guards.md describes each."""

import math

from kernelgate import marks

from ...job import LARGE_ELEMENTS
from ...protocol import Outcome
from ..domain import check_domain
from ..interpreter import interpreter_remarks
from ..reserve import release, trim
from .batches import check_batch_invariance
from .huge import check_many_elements, check_many_rows
from .layouts import check_layouts
from .memory import check_memory_and_repeats, resume
from .pools import check_far_pools
from .seeds import check_other_seeds
from .streams import check_streams
from .trial import Trial

_COSTLY = {
    marks.MANY_ROWS: check_many_rows,
    marks.MANY_ELEMENTS: check_many_elements,
    marks.FAR_POOL: check_far_pools,
    marks.STREAMS: check_streams,  # last, as a capture that fails can leave a library unusable
}


def run_guarded(trial: Trial) -> Outcome:
    """Raises Fault, or whatever the kernel raises."""
    job = trial.job
    trim(trial.library)
    if "own size" in job.parts:
        if sum(math.prod(one.shape) for one in job.batch.tensors.values()) > LARGE_ELEMENTS:
            release()
        check_domain(trial.kernel, trial.library, job)
        check_memory_and_repeats(trial)
        trial.remarks += interpreter_remarks(job)
        check_batch_invariance(trial)
        check_layouts(trial)
        check_other_seeds(trial)
    else:
        resume(trial)
    for mark, check in _COSTLY.items():
        part = "huge" if mark in marks.HUGE else "streams"
        if part in job.parts and (job.stress or mark in job.marks):
            check(trial)
    if not job.keeps_reserve:
        release()
    return trial.outcome()
