"""`--shard I/N`: splits a run evenly by cost, in the same way on every host."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgate.errors import GateError
from kernelgate.terminal import count

from .plan import Plan, Task

# Costs are whole numbers, in the time that it takes to judge one element.
_LAUNCHES = 200_000
_REPEATED_ELEMENTS_A_UNIT = 16  # repeats are made and compared where the kernel runs


def sharded(plan: Plan, shard: tuple[int, int]) -> Plan:
    (index, total), tasks = shard, shard_of(plan.tasks, shard)
    line = f"shard {index}/{total}: {len(tasks):,} of these {count(len(plan.tasks), 'case')}"
    return replace(plan, tasks=tasks, header=[*plan.header, *[line] * (total > 1)])


def shard_of(tasks: Sequence[Task], shard: tuple[int, int]) -> list[Task]:
    """The dearest task goes to the lightest shard, and so on, whatever the files' order."""
    index, total = shard
    if total > len(tasks):
        raise GateError(f"--shard {index}/{total}: the run has only {count(len(tasks), 'case')}")
    loads, mine = [(0, number) for number in range(1, total + 1)], set()
    for place in sorted(range(len(tasks)), key=lambda place: _rank(tasks[place])):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + cost(tasks[place]), number))
        if number == index:
            mine.add(place)
    return [task for place, task in enumerate(tasks) if place in mine]


def cost(task: Task) -> int:
    """An estimate from the manifest's shapes alone."""
    judged = sum(math.prod(layout.tile) for layout in task.entry.outputs.values())
    return _LAUNCHES + judged + task.entry.elements // _REPEATED_ELEMENTS_A_UNIT


def _rank(task: Task) -> tuple[int, str, int, str]:
    return -cost(task), task.entry.id, task.kernel_index, task.vectors.inputs_sha256
