"""A small batch has too few draws to show their frequencies, so it is launched under many seeds."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...job import OTHER_SEEDS
from ...protocol import NextLaunch, Outputs
from ..arrays import Unavailable
from ..buffers import NAN_POISON
from ..call import Launch, Resident, overwritten
from ..shelf import Copies
from .pace import SHARE_OF_TIMEOUT, round_seconds
from .trial import Trial

_SLOW_SHARE = 1 / 8  # of the launches, for a slow kernel: enough to show one that is greedy


def check_other_seeds(trial: Trial) -> None:
    job, kernel, library = trial.job, trial.kernel, trial.library
    if not job.other_seeds:
        return
    # Far apart, since a kernel may start each row's stream at seed + row.
    rng = np.random.default_rng(job.params["seed"] % 2**64)
    seeds = rng.choice(2**31, job.other_seeds, False).tolist()
    end = time.perf_counter() + SHARE_OF_TIMEOUT * job.timeout
    is_set_up = kernel.prepare or kernel.plan  # which may take the seed
    most = 1 if is_set_up or trial.waits_for_each or overwritten(kernel, job) else len(seeds)
    done, size, fewest = 0, 1, math.ceil(_SLOW_SHARE * len(seeds))
    with trial.guard(OTHER_SEEDS):
        while some := seeds[done : fewest if done < fewest else None][:size]:
            ahead = 1 if done < fewest else len(seeds) - done
            if (start := time.perf_counter()) + trial.seconds * ahead > end:
                raise Unavailable("at the kernel's pace, they would take over a third of --timeout")
            trial.begin(_words(some))
            if not done or is_set_up:
                other = replace(job, params={**job.params, "seed": some[0]})
                resident = Resident(kernel, library, other)
                launch = Launch(kernel, library, other, resident)
            trial.draws += _round(trial, launch, resident, some)
            done += len(some)
            pace = (time.perf_counter() - start) / len(some)
            size = int(np.clip(round_seconds(trial) / pace, 1, most))


def _round(
    trial: Trial, launch: Launch, resident: Resident, seeds: Sequence[int]
) -> Iterator[Outputs]:
    """Each launch has outputs of its own, so one wait serves them all."""
    library, others = trial.library, len(seeds) - 1
    launch.restore()
    launch.poison(NAN_POISON)
    copies = {n: Copies(library, buffer, others) for n, buffer in launch.outputs.items() if others}
    own = ({name: each.buffers[i] for name, each in copies.items()} for i in range(others))
    launches = [*(launch.writing_to(launch.written | buffers) for buffers in own), launch]
    library.synchronize()
    for seed, one in zip(seeds, launches, strict=True):
        resident.arguments |= {"seed": seed, **resident.prepared}
        result = one.caller()()
    library.synchronize()
    on_host = {name: each.on_host() for name, each in copies.items()}
    for index, seed in enumerate(seeds[:-1]):
        trial.stage = _words([seed])
        yield {name: buffers[index].read() for name, buffers in on_host.items()}
    trial.stage = _words(seeds)  # they shared the scratch, whose canaries this checks
    yield launch.collect(result)


def _words(seeds: Sequence[int]) -> NextLaunch:
    if len(seeds) > 1:
        return NextLaunch(f"with one of {len(seeds)} other seeds", vague=True)
    return NextLaunch(f"with the seed {seeds[0]}")
