"""Pairs the selected cases with the kernels that implement them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kernelgate.case import Signature
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.reader import VectorFile
from kernelgate.terminal import count

from .options import Options
from .protocol import KernelInfo

Selection = list[tuple[VectorFile, Entry]]


@dataclass(frozen=True)
class Task:
    vectors: VectorFile
    entry: Entry
    kernel_index: int
    kernel: KernelInfo
    profile: str

    def cannot_take(self) -> list[str]:
        """The case's optional inputs and parameters that the kernel has no argument for."""
        used = [*self.entry.inputs, *self.entry.params]
        options, takes = self.vectors.signatures[self.entry.op].options, self.kernel.takes
        return [
            name for name in used if name in options and takes is not None and name not in takes
        ]


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    header: list[str]  # the device, the kernels, and what is left out

    def by_kernel(self) -> list[list[Task]]:
        """The tasks of each kernel on each file."""
        groups: dict[tuple[VectorFile, int], list[Task]] = {}
        for task in self.tasks:
            groups.setdefault((task.vectors, task.kernel_index), []).append(task)
        return list(groups.values())


@contextmanager
def selected(options: Options) -> Iterator[Selection]:
    """Yield the cases that -k selects, from files that are verified to be whole."""
    with ExitStack() as stack:
        files = [stack.enter_context(VectorFile(path)) for path in vector_files(options.paths)]
        every = [(vectors, entry) for vectors in files for entry in vectors.entries]
        for pattern in options.patterns:
            if not any(fnmatchcase(entry.id, pattern) for _, entry in every):
                advice = f"it is a glob over whole ids, such as '{every[0][1].op}/*'"
                raise GateError(f"{names(options)}: -k {pattern!r} selects no case; {advice}")
        patterns = options.patterns or ["*"]
        selection = [pair for pair in every if any(fnmatchcase(pair[1].id, p) for p in patterns)]
        for vectors in dict.fromkeys(vectors for vectors, _ in selection):
            vectors.verify()
        yield selection


def names(options: Options) -> str:
    return ", ".join(map(str, options.paths))


def make_plan(
    options: Options,
    selection: Selection,
    kernels: Sequence[KernelInfo],
    operations: Callable[[], Collection[str]],
) -> Plan:
    in_files = {op: one for vectors, _ in selection for op, one in vectors.signatures.items()}
    if not options.is_bundled:  # listing the operations imports the whole generator
        _refuse_unknown_operations(options.impl, kernels, in_files, operations)
    chosen = _chosen_profiles(options, in_files)
    signatures = {entry.op: vectors.signatures[entry.op] for vectors, entry in selection}
    profiles = {
        index: _profile(options.impl, kernel, signatures[kernel.op], chosen.get(kernel.op))
        for index, kernel in enumerate(kernels)
        if kernel.op in signatures
    }
    tasks = [
        Task(vectors, entry, index, kernels[index], profile)
        for vectors, entry in selection
        for index, profile in profiles.items()
        if kernels[index].op == entry.op and profile in entry.profiles
    ]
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
        others = available[kernel.op] - cases
        name = (
            options.impl
            if options.program or options.delivered
            else f"{options.impl}:{kernel.name}"
        )
        header.append(
            f"{kernel.op}: {name}, profile {profile}, {count(cases, 'case')}"
            + f" ({others} more only in other profiles)" * (others > 0)
        )
    if missing := [op for op in signatures if all(kernel.op != op for kernel in kernels)]:
        header.append(f"left out, with no kernel in {options.impl}: {', '.join(missing)}")
    return Plan(tasks, header)


def _refuse_unknown_operations(
    impl: str,
    kernels: Sequence[KernelInfo],
    in_files: Collection[str],
    operations: Callable[[], Collection[str]],
) -> None:
    for kernel in kernels:
        if kernel.op not in in_files and kernel.op not in operations():
            known = ", ".join(sorted({*in_files, *operations()}))
            raise GateError(f"{impl}: no operation is called {kernel.op!r}; there are {known}")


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


def _profile(impl: str, kernel: KernelInfo, signature: Signature, chosen: str | None) -> str:
    """Check the kernel's names against its operation's, and give the profile that it promises."""
    known = [*signature.inputs, *signature.params, *signature.options, *signature.outputs]
    if unknown := sorted(kernel.needs - set(known)):
        raise GateError(
            f"{impl}: {kernel.name} needs {unknown[0]!r}, but {kernel.op} has {', '.join(known)}"
        )
    tensors = [name for name in known if name not in signature.params]
    if unknown := sorted(kernel.promises.tensors - set(tensors)):
        have = ", ".join(tensors)
        raise GateError(f"{impl}: a promise names {unknown[0]!r}, but {kernel.op} has {have}")
    profile = chosen or kernel.promises.profile or signature.profiles[0]
    if profile not in signature.profiles:
        have = ", ".join(signature.profiles)
        raise GateError(f"{impl}: {kernel.op} has no profile {profile!r}; it has {have}")
    return profile
