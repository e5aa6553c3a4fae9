"""Launches one case many times over, to meet a rare race."""

from collections.abc import Iterator

from ...protocol import NextLaunch, Outputs
from ..buffers import FINITE_POISON
from ..call import SCRATCH, Launch
from ..shelf import Copies
from .trial import Trial

_ROUND_BYTES, _ROUND_SECONDS = 1 << 27, 0.5  # the deadline is for a whole round


def relaunches(trial: Trial, launch: Launch, numbers: range, seconds: float) -> Iterator[Outputs]:
    """The outputs, but for some that equal the last. Every other launch finds the scratch used.

    seconds: that one launch takes.
    """
    nbytes = sum(len(buffer.memory) for buffer in launch.written.values())
    size = int(min(_ROUND_BYTES / max(nbytes, 1), _ROUND_SECONDS / seconds)) // 2 * 2
    if size and not trial.waits_for_each and trial.outputs[0].keys() <= launch.written.keys():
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
    results = []
    for number, one in zip(numbers, launches, strict=True):
        trial.begin_in_round(_words(number))
        results.append(one.caller()())
    trial.stage = whole
    trial.library.synchronize()
    are_alike = all(
        own.have_like_canaries() if name == SCRATCH else own.are_alike()
        for name, own in copies.items()
    )
    for number, one, result in zip(numbers, launches, results, strict=True):
        trial.stage = _words(number)
        if number == numbers[0] or not are_alike or one.given_back(result):
            yield one.collect(result)


def _words(number: int) -> NextLaunch:
    return NextLaunch(f"on launch {number}")
