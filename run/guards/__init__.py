"""The guards, which catch what no expected value can. docs/guards.md describes each."""

from kernelgate.run.guards.batches import check_batch_invariance
from kernelgate.run.guards.huge import check_huge_batches
from kernelgate.run.guards.layouts import check_layouts
from kernelgate.run.guards.memory import check_memory_and_repeats
from kernelgate.run.guards.streams import check_streams
from kernelgate.run.guards.trial import Trial
from kernelgate.run.messages import Outcome


def run_guarded(trial: Trial) -> Outcome:
    """Raises Fault, or whatever the kernel raises."""
    check_memory_and_repeats(trial)
    check_batch_invariance(trial)
    check_layouts(trial)
    if trial.job.stress:
        check_streams(trial)
        check_huge_batches(trial)
    return trial.outcome()
