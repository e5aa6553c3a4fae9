"""A small batch has too few draws to show their frequencies, so it is launched under many seeds."""

import time
from dataclasses import replace

import numpy as np

from ...job import OTHER_SEEDS
from ...protocol import NextLaunch
from ..arrays import Unavailable
from ..buffers import NAN_POISON
from ..call import Launch, Resident
from .pace import SHARE_OF_TIMEOUT
from .trial import Trial

_SLOW_SHARE = 1 / 8  # of the launches, for a slow kernel: enough to show one that is greedy


def check_other_seeds(trial: Trial) -> None:
    job, kernel, library = trial.job, trial.kernel, trial.library
    if not job.other_seeds:
        return
    # Far apart, since a kernel may start each row's stream at seed + row.
    seeds = np.random.default_rng(job.params["seed"] % 2**64).choice(2**31, job.other_seeds, False)
    end = time.perf_counter() + SHARE_OF_TIMEOUT * job.timeout
    with trial.guard(OTHER_SEEDS):
        for number, seed in enumerate(map(int, seeds)):
            ahead = 1 if number < _SLOW_SHARE * len(seeds) else len(seeds) - number
            if time.perf_counter() + trial.seconds * ahead > end:  # the draws so far are judged
                raise Unavailable("at the kernel's pace, they would take over a third of --timeout")
            trial.begin(NextLaunch(f"with the seed {seed}"))
            if not number or kernel.prepare or kernel.plan:  # which may take the seed
                other = replace(job, params={**job.params, "seed": seed})
                resident = Resident(kernel, library, other)
                launch = Launch(kernel, library, other, resident)
            resident.arguments |= {"seed": seed, **resident.prepared}
            launch.poison(NAN_POISON)
            trial.draws.append(launch.run())
