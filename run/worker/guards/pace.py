"""A kernel that loops over its rows on the host is slow in a huge batch, but not wrong."""

import math

from ...protocol import NextLaunch
from ..arrays import Unavailable
from ..buffers import NAN_POISON
from ..domain import check_domain
from ..regroup import Regrouping
from .trial import Trial

SHARE_OF_TIMEOUT = 1 / 3
_GROWTH, _LARGEST_SHARE = 64, 1 / 16  # of the trial batches
_TELLING_SECONDS = 0.25  # a shorter launch may be all overhead
_QUICK_SECONDS = 0.001


def check_pace(trial: Trial, repeats: int) -> None:
    """Raises Unavailable if so many repeats of the batch would come near the deadline."""
    batch, largest = trial.job.batch, int(repeats * _LARGEST_SHARE)
    tried, seconds = batch.size / batch.period, trial.seconds
    while seconds * repeats / tried > SHARE_OF_TIMEOUT * trial.job.timeout:
        if seconds > _TELLING_SECONDS or tried >= largest:
            raise Unavailable("at the kernel's pace, the launch would come too near --timeout")
        tried = min(math.ceil(tried * _GROWTH), largest)
        seconds = _seconds_for(trial, tried)


def _seconds_for(trial: Trial, repeats: int) -> float:
    period = trial.job.batch.period
    job = Regrouping(trial.job, range(period), repeats * period).job
    trial.begin(
        NextLaunch(f"in a batch of {repeats * period:,} that repeats the case's {period:,}")
    )
    check_domain(trial.kernel, trial.library, job)
    launch = trial.launch(job=job)
    for _ in range(2):  # the first may compile
        launch.poison(NAN_POISON)
        launch.call()
        if launch.seconds < _QUICK_SECONDS:
            break
    return launch.seconds


def round_seconds(trial: Trial) -> float:
    """The most for launches that share one wait. On a GPU, they also share one deadline."""
    return min(0.5, trial.job.timeout / 8)
