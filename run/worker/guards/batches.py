"""The batch-invariance guard: a row's bits must not depend on the rows launched with it.

In a ragged batch, the same holds of whole sequences.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kernelgate.errors import Unsupported

from ...job import Job
from ...protocol import NextLaunch, Outputs
from ..arrays import Unavailable
from ..buffers import CANARY, FULL_ALIGNMENT, NAN_POISON, Buffer, Fault, Placement
from ..call import Launch, filled, overwritten, scratch_buffer
from ..compare import first_change, specified_part
from ..domain import is_in_domain
from ..regroup import Regrouping, batch_of
from ..shelf import Item, Shelf
from .trial import Trial

_EVERY_WIDTH_TO = 17
_AROUND_POWERS = [(1 << power) + step for power in range(5, 10) for step in (-1, 0, 1)]
_MOST_ALONE = 8
_SMALL_BYTES = 1 << 18  # a case this small is also tried in batches wider than its own,
_WIDER_BYTES = 1 << 24  # up to this size
_ROUND_BYTES = 1 << 27
_TOGETHER = NextLaunch("in batches of many widths, one after another", vague=True)


def check_batch_invariance(trial: Trial) -> None:
    if not trial.kernel.promises.batch_invariant:
        return
    with trial.guard("batch-invariance"):
        taken = [size for batches in _rounds(trial) for size in _launch_round(trial, batches)]
        trial.resident.check_unchanged()
        if set(taken) <= {trial.job.batch.size}:
            raise Unavailable("the kernel takes no other batch size")


def check_same_bits(job: Job, other: Job, want: Outputs, got: Outputs) -> None:
    """`other` is the batch that gave the outputs."""
    want, got = (specified_part(outputs, other.unspecified) for outputs in (want, got))
    if change := first_change(want, got, {}):
        raise Fault(f"not batch-invariant: against the case's batch of {job.batch.size}, {change}")


def other_batches(job: Job, starts_and_sizes: Sequence[tuple[int, int]]) -> Iterator[Regrouping]:
    """Each takes the job's members in turn, from its start on."""
    batch = batch_of(job)
    for start, size in starts_and_sizes:
        distinct = min(size, batch.period, size if size == batch.size else _EVERY_WIDTH_TO)
        other = Regrouping(job, [(start + i) % batch.period for i in range(distinct)], size)
        if not other.adds_emptiness:
            yield other


def _starts_and_sizes(job: Job) -> list[tuple[int, int]]:
    batch = batch_of(job)
    widest: float = batch.size + 1
    if sum(tiled.nbytes for tiled in job.inputs.values()) <= _SMALL_BYTES:
        growing = job.inputs.keys() & {*batch.axes, *batch.written_pools}
        size = sum(job.inputs[name].nbytes for name in growing)
        widest = max(widest, _WIDER_BYTES * batch.size / max(size, 1))
    wider = [width for width in _AROUND_POWERS if width <= widest]
    several = sorted({*range(2, _EVERY_WIDTH_TO + 1), *wider, batch.size} - {1})
    alone = min(batch.period, _MOST_ALONE)
    starts = [i * (batch.period - 1) // max(alone - 1, 1) for i in range(alone)]
    return [(start, 1) for start in starts] + [(size * size // 2 + 1, size) for size in several]


def _rounds(trial: Trial) -> Iterator[list[Regrouping]]:
    """The batches that are launched before one wait for the device, which costs more than they."""
    job, batches, size = trial.job, [], 0.0
    for other in other_batches(job, _starts_and_sizes(job)):
        if not is_in_domain(trial.kernel, trial.library, other.job):
            continue
        batches.append(other)
        size += max(other.size, job.batch.size * bool(job.batch.written_pools))
        if trial.waits_for_each or size * job.batch.member_bytes > _ROUND_BYTES:
            yield batches
            batches, size = [], 0
    if batches:
        yield batches


def _launch_round(trial: Trial, batches: Sequence[Regrouping]) -> list[int]:
    """Gives the sizes that the kernel took."""
    wants = [other.outputs(trial.outputs[0]) for other in batches]
    items = [_items(trial, other.job, want) for other, want in zip(batches, wants, strict=True)]
    shelf = Shelf(trial.library, [item for own in items for item in own])
    on_shelf, launches = iter(shelf.buffers), {}
    for i, other in enumerate(batches):
        trial.stage = _words(other)
        buffers = {item.name: next(on_shelf) for item in items[i]}
        with suppress(Unsupported):  # its `plan` may say so
            launches[i] = trial.launch(job=other.job, buffers=buffers)
    scratch, parts = _shared_scratch(trial, launches)
    whole_round = _TOGETHER if len(batches) > 1 else _words(batches[0])
    trial.begin(whole_round)
    results = {}
    for launch in launches.values():
        launch.poison_pool(NAN_POISON)
    trial.library.synchronize()
    for i, launch in launches.items():
        trial.begin_in_round(_words(batches[i]))
        with suppress(Unsupported):  # a kernel need not take every width
            results[i] = launch.caller(scratch=parts.get(i))()
    trial.stage = whole_round
    trial.library.synchronize()
    if scratch:
        scratch.check_canaries()
    is_clean = shelf.is_as_it_must_be()
    for i, result in results.items():
        trial.stage = _words(batches[i])
        if not is_clean or launches[i].given_back(result):
            check_same_bits(trial.job, batches[i].job, wants[i], launches[i].collect(result))
            launches[i].check_inputs()
    return [batches[i].size for i in results]


def _words(other: Regrouping) -> NextLaunch:
    first = f"{other.source.batch.noun} {other.members[0]}"
    return NextLaunch(f"in a batch of {other.size} that starts with {first}")


def _items(trial: Trial, other: Job, want: Outputs) -> list[Item]:
    """One for each tensor that the kernel is given, by the name of its argument."""
    job, shared = trial.job, overwritten(trial.kernel, trial.job)
    read = [n for n in job.inputs if not job.is_resident(n) and n not in shared.values()]
    return [
        *(Item(name, NAN_POISON, other.inputs[name]) for name in read),
        *(Item(name, CANARY, want[name], NAN_POISON) for name in filled(trial.kernel, job)),
        *(Item(name, NAN_POISON, want[out], other.inputs[name]) for out, name in shared.items()),
    ]


def _shared_scratch(
    trial: Trial, launches: Mapping[int, Launch]
) -> tuple[Buffer | None, dict[int, Any]]:
    """Each call gets the end of one dirty buffer, next to its canaries."""
    if not (trial.kernel.scratch and launches):
        return None, {}
    sizes = {i: launch.scratch_bytes() for i, launch in launches.items()}
    scratch = scratch_buffer(trial.library, max(sizes.values()), Placement())
    scratch.poison(NAN_POISON)
    array = scratch.array
    starts = {i: (len(array) - n) // FULL_ALIGNMENT * FULL_ALIGNMENT for i, n in sizes.items()}
    return scratch, {i: array[starts[i] : starts[i] + size] for i, size in sizes.items()}
