"""`gate check`: the outputs that come back in a folder from `gate export`."""

from pathlib import Path

from kernelgate.errors import GateError
from kernelgate.reader import VectorFile

from ..job import OTHER_SEEDS, Job
from ..options import Options
from ..protocol import AskDomain, Ending, KernelInfo, Loaded, NextLaunch, Outcome, Outputs
from ..worker.arrays import Unavailable
from ..worker.buffers import Fault
from ..worker.guards.batches import check_same_bits
from . import folders
from .export import exported_batches
from .judged import mark_judged

_UNSEEN = dict.fromkeys(
    ["deadline", "output-poison", "canaries", "unmapped-page", "input-unchanged", "repeat"],
    "the gate did not launch the kernel",
)


class Delivered:
    """Stands in for a worker: each job's outputs are in its folder already."""

    def __init__(self, options: Options, folder: Path) -> None:
        self._folder, self._options, self._promises = folder, options, options.promised()

    def load(self) -> Loaded:
        if not self._folder.is_dir():
            raise GateError(f"{self._folder}: no such folder of outputs")
        device = "none; the outputs were made elsewhere"
        with VectorFile(self._options.paths[0]) as vectors:
            ops = vectors.signatures
        return Loaded([KernelInfo(op, "outputs", device, self._promises) for op in ops])

    def finish(self) -> Ending:
        return Ending()

    def run(self, job: Job | AskDomain) -> Outcome:
        assert isinstance(job, Job), "outputs declare no domain"
        folder = self._folder / folders.relative_path(job.id)
        outputs, guards, not_run, launch = [], [], dict(_UNSEEN), NextLaunch()
        if job.other_seeds:
            not_run[OTHER_SEEDS] = "an export has one seed for each case"
        try:
            outputs.append(self._read(folder, job))
            not_run |= job.unjudged(outputs[0])
            if self._promises.batch_invariant:
                for name, other in exported_batches(job).items():
                    guards = ["batch-invariance"]
                    launch = NextLaunch(f"in {name}, a batch that `gate export --promise` adds")
                    got = self._read(folder / name, other.job)
                    check_same_bits(job, other.job, other.outputs(outputs[0]), got)
        except Unavailable as error:
            not_run["batch-invariance"] = str(error)
        except Fault as fault:
            return launch.explain(Outcome("fail", fault.args, outputs, guards, not_run))
        return Outcome(outputs=outputs, guards=guards, guards_not_run=not_run)

    def _read(self, folder: Path, job: Job) -> Outputs:
        mark_judged(folder, job, must=not self._options.again)
        return folders.read_outputs(folder, job, may_lack=job.optional)
