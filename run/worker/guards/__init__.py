"""The guards, which catch what no expected value can. docs/guards.md describes each."""

from ...protocol import Outcome
from .batches import check_batch_invariance
from .huge import check_huge_batches
from .layouts import check_layouts
from .memory import check_memory_and_repeats
from .streams import check_streams
from .trial import Trial


def run_guarded(trial: Trial) -> Outcome:
    """Raises Fault, or whatever the kernel raises."""
    check_memory_and_repeats(trial)
    check_batch_invariance(trial)
    check_layouts(trial)
    if trial.job.stress:
        check_streams(trial)
        check_huge_batches(trial)
    return trial.outcome()
