"""The layouts that a kernel promises to take. They may change its bits, so the rules judge them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgate.errors import Unsupported
from kernelgate.tiled import Layout

from ...protocol import NextLaunch
from ..arrays import Unavailable
from ..buffers import ALIGNMENT, NAN_POISON, Placement
from ..call import filled, overwritten
from .trial import Trial

_SMALL_BYTES = 1 << 22


class _Arrangement(NamedTuple):
    words: str
    placements: Mapping[str, Placement]
    in_place: Mapping[str, str]


def check_layouts(trial: Trial) -> None:
    promises = trial.kernel.promises
    if not (promises.strided or promises.unaligned or promises.in_place):
        return
    trial.stage, layouts = NextLaunch(), _layouts(trial)
    # Each tensor's gap is its own, so that one's stride cannot stand in for another's.
    strided = [n for n in _promised(trial, promises.strided) if len(layouts[n].shape) > 1]
    gaps = {name: ALIGNMENT * number for number, name in enumerate(strided, 1)}

    def off_by_one(name: str) -> Placement:
        element = layouts[name].dtype.itemsize
        return Placement(offset=element, gap=gaps[name] + element if name in gaps else 0)

    if promises.strided:
        with trial.guard("strided"):
            words = "with gaps between the rows of {}"
            _each_then_all(trial, strided, lambda name: Placement(gap=gaps[name]), words)
    if promises.unaligned:
        with trial.guard("unaligned"):
            words = "with {} one element past an aligned address"
            _each_then_all(trial, _promised(trial, promises.unaligned), off_by_one, words)
    if promises.in_place:
        with trial.guard("in-place"):
            _in_place(trial, dict(promises.in_place))


def _layouts(trial: Trial) -> dict[str, Layout]:
    """Of the tensors whose place the runner chooses."""
    job = trial.job
    inputs = {
        n: tiled.layout for n, tiled in job.inputs.items() if n not in trial.resident.prepared
    }
    return inputs | {name: job.outputs[name] for name in filled(trial.kernel, job)}


def _promised(trial: Trial, names: bool | Collection[str]) -> list[str]:
    """The tensors of this case that a promise covers."""
    job, shared = trial.job, overwritten(trial.kernel, trial.job)
    if isinstance(names, bool):
        names = {*job.batch.axes, *job.outputs} if names else ()
    buffers = {shared.get(name, name) for name in names}
    return [name for name in _layouts(trial) if name in buffers]


def _each_then_all(
    trial: Trial, names: list[str], place: Callable[[str], Placement], words: str
) -> None:
    """One at a time too: a kernel may look at one tensor and assume the same of the others."""
    if not names:
        raise Unavailable("the promise covers no buffer of this case")
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    _replay(
        trial,
        [_Arrangement(words.format(" and ".join(g)), {n: place(n) for n in g}, {}) for g in groups],
    )


def _in_place(trial: Trial, promised: Mapping[str, str]) -> None:
    present, layouts = _promised(trial, [*promised, *promised.values()]), _layouts(trial)
    forms = {name: (layouts[name].dtype, layouts[name].shape) for name in present}
    pairs = {
        output: name
        for output, name in promised.items()
        if output in forms and forms[output] == forms.get(name)
    }
    if not pairs:
        raise Unavailable("no output argument has the type and shape of the input paired with it")
    words = " and ".join(f"{output} in the buffer of {name}" for output, name in pairs.items())
    placements = dict.fromkeys(pairs.values(), Placement())
    _replay(trial, [_Arrangement(f"in place, with {words}", placements, pairs)])


def _replay(trial: Trial, arrangements: Sequence[_Arrangement]) -> None:
    """Small ones are launched before one wait: on a shared GPU each wait costs a turn."""
    job = trial.job
    is_small = sum(layout.nbytes for layout in job.batch.tensors.values()) <= _SMALL_BYTES
    if len(arrangements) > 1 and (trial.waits_for_each or not is_small):
        for one in arrangements:
            _replay(trial, [one])
        return
    stages = [NextLaunch(one.words) for one in arrangements]
    whole_round = stages[0] if len(stages) == 1 else replace(stages[-1], vague=True)
    trial.begin(whole_round)
    launches = [trial.launch(one.placements, one.in_place) for one in arrangements]
    for launch in launches:
        launch.poison(NAN_POISON)
    trial.library.synchronize()
    results, declined = [], None
    try:
        for stage, launch in zip(stages, launches, strict=True):
            trial.begin_in_round(stage)
            results.append(launch.caller()())
    except Unsupported as error:  # those before it are still judged
        declined = error
    trial.stage = whole_round
    trial.library.synchronize()
    for trial.stage, launch, result in zip(stages, launches, results, strict=False):
        outputs = launch.collect(result)
        launch.check_inputs()
        trial.keep(outputs)
    if declined:
        raise declined
