"""The guards that every case gets: poison, canaries, unmapped pages, and repeats.

The first launch has canaries after its buffers, which can say how far a stray write went. The
second has unmapped pages there, which also stop reads.
"""

import time

import numpy as np

from kernelgate.dtypes import bits_of
from kernelgate.errors import GateError
from kernelgate.tiled import Tiled

from ...protocol import NextLaunch, Outputs
from ..arrays import Unavailable
from ..buffers import FINITE_POISON, NAN_POISON, Fault, Placement
from ..call import SCRATCH, Launch
from ..compare import aligned, first_change, specified_part
from .relaunches import relaunches
from .trial import Trial

_STRESS_LAUNCHES = 100
_MOST_KEPT_BYTES = 1 << 26  # of a kernel that gives other bits each time, for the parent to judge
_FENCED = Placement(fenced=True)
_SECOND = NextLaunch("on the second launch")
_SECOND_AT_FENCES = NextLaunch(
    "on the second launch, where each buffer ends at an unmapped page", vague=True
)


def check_memory_and_repeats(trial: Trial) -> None:
    try:
        launch = trial.launch()
    except (MemoryError, trial.library.OutOfMemory) as error:  # no fault of the kernel's
        raise GateError(
            f"{trial.job.id}: no memory for its tensors; -k can leave it out"
        ) from error
    unseen = _list_guards(trial, launch)
    launch.poison(NAN_POISON)
    first = launch.run()
    trial.gives_back = launch.gave_back
    launch.check_inputs()
    trial.resident.check_unchanged()
    trial.keep(first)
    trial.not_run |= trial.job.unjudged(first)

    stage = _SECOND
    with trial.guard("unmapped-page"):
        if unseen:
            raise Unavailable(unseen)
        names = [*trial.job.inputs, *launch.outputs, *[SCRATCH] * bool(trial.kernel.scratch)]
        if trial.job.locate:
            _locate(trial, launch, names)
        launch, stage = trial.launch(dict.fromkeys(names, _FENCED)), _SECOND_AT_FENCES
    trial.guards.append("repeat")
    trial.begin(stage)
    launch.poison(FINITE_POISON)
    start = time.perf_counter()
    second, trial.seconds = launch.run(), launch.seconds
    seconds = time.perf_counter() - start
    unwritten = _unwritten(trial, first, second)
    trial.stage = _SECOND  # the pages held, so they explain nothing that follows
    _compare(trial, second, unwritten)

    if trial.kernel.scratch:
        trial.begin(NextLaunch("on the third launch, with the scratch that the second left"))
        launch.poison(NAN_POISON, scratch=False)
        _compare(trial, launch.run(), unwritten)
    if trial.job.stress:
        _repeat_often(trial, launch, seconds, unwritten)
    launch.check_inputs()


def resume(trial: Trial) -> None:
    """A later part of a job meets the kernel as it would in one: compiled, and once called."""
    trial.begin(NextLaunch("when a worker takes the case up again"))
    launch = trial.launch()
    launch.poison(NAN_POISON)
    trial.keep(launch.run())


def _list_guards(trial: Trial, launch: Launch) -> str | None:
    """List those of the first launch. If the kernel works on copies of the buffers, say why."""
    lost, unseen = {}, None
    if trial.kernel.external:
        unseen = "the gate cannot see a program's memory"
    elif trial.library.IMMUTABLE:
        unseen = f"{trial.kernel.arrays} manages its own memory"
    if launch.returned:
        reason = f"{launch.returned[0]} is returned; name it as an argument to get a guarded buffer"
        lost = dict.fromkeys(["output-poison", "canaries"], unseen or reason)
    if unseen:
        lost |= dict.fromkeys(["canaries", "input-unchanged"], unseen)
    guards = ["input-unchanged", *["output-poison"] * bool(launch.outputs), "canaries"]
    guards += ["dirty-scratch"] * bool(trial.kernel.scratch)
    trial.guards += [guard for guard in guards if guard not in lost]
    trial.not_run |= lost
    return unseen


def _locate(trial: Trial, launch: Launch, names: list[str]) -> None:
    """Crash again, with only one buffer at an unmapped page, or with none."""
    trial.begin(_SECOND)
    launch.poison(FINITE_POISON)
    launch.run()
    for name in names:
        # A write would have changed the canaries, unless it jumped over them.
        verb = (
            "read" if name in launch.inputs or name in trial.resident.buffers else "read or wrote"
        )
        diagnosis = f"{verb} past the end of {name}"
        trial.begin(NextLaunch(f"when {name} ends at an unmapped page", diagnosis))
        alone = trial.launch({name: _FENCED})
        alone.poison(FINITE_POISON)
        alone.run()


def _unwritten(trial: Trial, first: Outputs, second: Outputs) -> dict[str, np.ndarray]:
    """The elements that held the poison after both launches. Only the rules know if they may."""
    masks = {}
    for name in (name for name in first if name in second):
        a, b = map(bits_of, aligned(first[name], second[name]))
        ones = np.iinfo(a.dtype).max // 0xFF
        if (mask := (a == NAN_POISON * ones) & (b == FINITE_POISON * ones)).any():
            masks[name] = mask
            total = Tiled(mask, first[name].shape).whole().sum()
            trial.remarks.append(f"{total:,} elements of {name} were never written")
    return masks


def _compare(trial: Trial, outputs: Outputs, unwritten: dict[str, np.ndarray]) -> None:
    trial.keep(outputs)
    first, later = (
        specified_part(one, trial.job.unspecified) for one in (trial.outputs[0], outputs)
    )
    if trial.kernel.promises.deterministic and (change := first_change(first, later, unwritten)):
        raise Fault(
            f"the same inputs gave other bits: {change}",
            "a race, or a read of unwritten memory; deterministic=False admits atomics",
        )


def _repeat_often(
    trial: Trial, launch: Launch, seconds: float, unwritten: dict[str, np.ndarray]
) -> None:
    with trial.guard(f"repeat-{_STRESS_LAUNCHES}"):
        numbers = range(3 + bool(trial.kernel.scratch), _STRESS_LAUNCHES + 1)
        for outputs in relaunches(trial, launch, numbers, seconds):
            _compare(trial, outputs, unwritten)
            kept = (tiled for outputs in trial.outputs[2:] for tiled in outputs.values())
            if sum(tiled.tile.nbytes for tiled in kept) > _MOST_KEPT_BYTES:
                raise Unavailable("its outputs differ each time, and are too large to judge all")
