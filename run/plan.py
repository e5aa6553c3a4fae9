"""Pairs the selected cases with the kernels that implement them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from kernelgate.case import Signature
from kernelgate.decorator import Promises
from kernelgate.entry import Entry, matching
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.forks import usable_cores
from kernelgate.marks import HUGE
from kernelgate.reader import VectorFile, verify_all
from kernelgate.terminal import count

from .binding import check_names, check_operations, skip_reason
from .job import LARGE_ELEMENTS
from .options import Options
from .protocol import KernelInfo, Loaded
from .shipped import is_engine

Selection = list[tuple[VectorFile, Entry]]


@dataclass(frozen=True)
class Task:
    vectors: VectorFile
    entry: Entry
    kernel_index: int
    kernel: KernelInfo
    profile: str
    skip: str | None = None  # why the kernel cannot take the case
    copy: int = 1  # which of the selected cases with this id it is
    old_profile: str | None = None  # another one, in which it passed in the --baseline

    @property
    def group(self) -> tuple[VectorFile, int]:
        """What the tasks of one kernel on one file share."""
        return self.vectors, self.kernel_index

    def is_huge(self, options: Options) -> bool:
        """Whether it is or gets a huge batch. Those must take turns for the device's memory."""
        is_marked = options.stress or not HUGE.isdisjoint(self.entry.marks)
        return not self.skip and (is_marked or self.entry.elements > LARGE_ELEMENTS)


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    header: list[str]  # the device and the kernels
    notes: list[str]  # what is left out, and what the kernels say of this host

    def by_kernel(self) -> list[list[Task]]:
        """The tasks of each kernel on each file."""
        groups: dict[tuple[VectorFile, int], list[Task]] = {}
        for task in self.tasks:
            groups.setdefault(task.group, []).append(task)
        return list(groups.values())


@contextmanager
def selected(
    options: Options, *, may_fork: bool = False, counted: Callable[[int], None] = lambda _: None
) -> Iterator[Selection]:
    """Yield the cases that -k selects, from files that are verified to be whole.

    counted: is told their number before that is done, which takes a while.
    """
    with ExitStack() as stack:
        files = [stack.enter_context(VectorFile(path)) for path in vector_files(options.paths)]
        ids = [case_id for vectors in files for case_id in vectors.ids]
        chosen = set() if options.patterns else set(ids)
        for pattern in options.patterns:
            if not (found := matching(pattern, ids)):
                advice = f"give part of an id, or a glob such as '{files[0].entries[0].op}/*'"
                raise GateError(f"{names(options)}: -k {pattern!r} selects no case; {advice}")
            chosen |= found
        files = [vectors for vectors in files if not chosen.isdisjoint(vectors.ids)]
        counted(len(chosen))
        verify_all(files, usable_cores() if may_fork else 1)
        yield [(one, entry) for one in files for entry in one.entries if entry.id in chosen]


def names(options: Options) -> str:
    return ", ".join(map(str, options.paths)) or options.impl


def make_plan(options: Options, selection: Selection, loaded: Loaded) -> Plan:
    kernels = loaded.kernels
    in_files = {op: one for vectors, _ in selection for op, one in vectors.signatures.items()}
    if not options.is_shipped and (others := [one for one in kernels if one.op not in in_files]):
        check_operations(options, others)
    chosen = _chosen_profiles(options, in_files)
    signatures = {entry.op: vectors.signatures[entry.op] for vectors, entry in selection}
    profiles = {
        index: _profile(options, kernel, signatures[kernel.op], chosen.get(kernel.op))
        for index, kernel in enumerate(kernels)
        if kernel.op in signatures
    }
    tasks = list(_tasks(options, selection, kernels, profiles))
    if not tasks:
        have = ", ".join(dict.fromkeys(kernel.op for kernel in kernels))
        cause = (
            "no selected case is judged in the profile that its kernel promises"
            if profiles
            else f"it implements {have}, but the selected cases are for {', '.join(signatures)}"
        )
        raise GateError(f"{names(options)}: nothing to run with {options.impl}: {cause}")

    header = [f"device: {name}" for name in dict.fromkeys(task.kernel.device for task in tasks)]
    planned = Counter(task.kernel_index for task in tasks)
    available = Counter(entry.op for _, entry in selection)
    for index, profile in profiles.items():
        kernel, cases = kernels[index], planned[index]
        more = available[kernel.op] - cases
        has_name = not (options.program or options.delivered) or "#" in kernel.name
        name = f"{options.impl}:{kernel.name}" if has_name else options.impl
        header.append(
            f"{kernel.op}: {name}, profile {profile}, {count(cases, 'case')}"
            + f" ({more} more only in other profiles)" * (more > 0)
        )
    notes = [*loaded.notes]
    idle = [f"{one.name} ({one.op})" for index, one in enumerate(kernels) if not planned[index]]
    if idle and not (options.is_shipped or options.delivered):
        notes.append(f"left out, with no selected case to run: {', '.join(idle)}")
    if missing := [op for op in signatures if all(kernel.op != op for kernel in kernels)]:
        notes.append(f"left out, with no kernel in {options.impl}: {', '.join(missing)}")
    if options.strict:
        tasks += _without_kernel(selection, tasks, missing)
    return Plan(tasks, header, notes)


def _tasks(
    options: Options,
    selection: Selection,
    kernels: Sequence[KernelInfo],
    profiles: Mapping[int, str],
) -> Iterator[Task]:
    """`profiles` has the one that each kernel promises, by its place."""
    copies: Counter[str] = Counter()
    for vectors, entry in selection:
        copies[entry.id] += 1
        signature = vectors.signatures[entry.op]
        for index, profile in profiles.items():
            if (kernel := kernels[index]).op == entry.op and profile in entry.profiles:
                skip = skip_reason(options, kernel, signature, entry)
                yield Task(vectors, entry, index, kernel, profile, skip, copies[entry.id])


def _without_kernel(
    selection: Selection, tasks: Sequence[Task], missing: Sequence[str]
) -> list[Task]:
    """A skip for each case that no kernel is offered. The operations `missing` have none at all."""
    offered, device = {(task.vectors, task.entry.id) for task in tasks}, tasks[0].kernel.device
    skips = []
    for vectors, entry in selection:
        if (vectors, entry.id) not in offered:
            profiles = f" in profile {' or '.join(entry.profiles)}" * (entry.op not in missing)
            nobody = KernelInfo(entry.op, "", device, Promises())
            skips.append(Task(vectors, entry, -1, nobody, "", f"there is no kernel{profiles}"))
    return skips


def _chosen_profiles(options: Options, signatures: Mapping[str, Signature]) -> dict[str, str]:
    """By operation. A bare NAME is for each one that has it, unless an OP=NAME says otherwise."""
    chosen: dict[str, str] = {}
    for choice in sorted(options.profiles, key=lambda choice: "=" in choice):
        op, _, name = choice.rpartition("=")
        ops = [
            o for o, signature in signatures.items() if op in ("", o) and name in signature.profiles
        ]
        if not ops:
            have = "; ".join(f"{o} has {', '.join(s.profiles)}" for o, s in signatures.items())
            raise GateError(f"{names(options)}: no such profile: {choice!r}; {have}")
        chosen |= dict.fromkeys(ops, name)
    return chosen


def _profile(options: Options, kernel: KernelInfo, signature: Signature, chosen: str | None) -> str:
    """Check the kernel's names against its operation's, and give the profile that it promises."""
    check_names(options, kernel, signature)
    profile = chosen or kernel.promises.profile or signature.profiles[0]
    if profile not in signature.profiles:
        have = ", ".join(signature.profiles)
        cause = f"{kernel.op} has no profile {profile!r}; it has {have}"
        advice = "; if the file is from an earlier release, `gate gen` makes a newer one"
        raise GateError(f"{options.impl}: {cause}{advice * is_engine(options.impl)}")
    return profile
