"""Launches one case many times over, to meet a rare race."""

from collections.abc import Iterator

from kernelgate.errors import Unsupported

from ...protocol import NextLaunch, Outputs
from ..buffers import FINITE_POISON
from ..call import SCRATCH, Launch
from ..shelf import Copies
from .pace import round_seconds
from .trial import Trial

_ROUND_BYTES = 1 << 27


def relaunches(trial: Trial, launch: Launch, numbers: range, seconds: float) -> Iterator[Outputs]:
    """The outputs, but for some that equal the last. Every other launch finds the scratch used.

    seconds: that one launch takes.
    """
    nbytes = sum(len(buffer.memory) for buffer in launch.written.values())
    size = int(min(_ROUND_BYTES / max(nbytes, 1), round_seconds(trial) / seconds)) // 2 * 2
    if size and not trial.waits_for_each:
        model = trial.launch()  # whose buffers have canaries on both sides
        model.poison(FINITE_POISON)
        for start in range(0, len(numbers), size):
            yield from _round(trial, launch, model, numbers[start : start + size])
        return
    for number in numbers:
        trial.begin(_words(number))
        launch.poison(FINITE_POISON, scratch=number % 2 == 1)
        yield launch.run()


def _round(trial: Trial, launch: Launch, model: Launch, numbers: range) -> Iterator[Outputs]:
    """Each launch writes to buffers of its own, so one wait serves them all."""
    whole = NextLaunch(f"in launches {numbers[0]} to {numbers[-1]}", vague=True)
    trial.begin(whole)
    copies = {n: Copies(trial.library, b, len(numbers)) for n, b in model.written.items()}
    launches = [
        launch.writing_to({n: c.buffers[i - i % 2 * (n == SCRATCH)] for n, c in copies.items()})
        for i in range(len(numbers))
    ]
    trial.library.synchronize()
    results, declined = [], None
    try:
        for number, one in zip(numbers, launches, strict=True):
            trial.begin_in_round(_words(number))
            results.append(one.caller()())
    except (Unsupported, MemoryError, trial.library.OutOfMemory) as error:
        declined = error  # the guard is lost, but the launches before are still judged
    trial.stage = whole
    trial.library.synchronize()
    if (scratch := copies.pop(SCRATCH, None)) and not scratch.have_like_canaries():
        for number, buffer in zip(numbers[::2], scratch.buffers[::2], strict=True):
            trial.stage = NextLaunch(f"on launch {number} or the next")
            buffer.check_canaries()
    are_alike = all(own.are_alike() for own in copies.values())
    for number, one, result in zip(numbers, launches, results, strict=False):
        trial.stage = _words(number)
        if number == numbers[0] or not are_alike or one.given_back(result):
            yield one.collect(result)
    if declined:
        raise declined


def _words(number: int) -> NextLaunch:
    return NextLaunch(f"on launch {number}")
