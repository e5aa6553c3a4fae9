"""Holds a kernel's names against its operation's: which are mistakes, and which cases it takes."""

from collections.abc import Sequence

from kernelgate.case import Signature
from kernelgate.catalog import load_catalog
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.reader import VectorFile

from .options import Options
from .protocol import KernelInfo
from .spelling import near_miss

# Such an option changes a tensor's type, which no kernel follows unless it was written to.
_TYPE_OPTION = "_dtype"


def check_operations(options: Options, kernels: Sequence[KernelInfo]) -> None:
    """These kernels have no selected case. That is a mistake only for a misspelt operation."""
    known: set[str] = set()
    for path in vector_files(options.paths):
        with VectorFile(path) as vectors:
            known |= vectors.signatures.keys()
    if any(kernel.op not in known for kernel in kernels):  # this imports the whole generator
        known |= set(load_catalog(options.ops).operations())
    for kernel in kernels:
        if kernel.op not in known and (meant := near_miss(kernel.op, sorted(known))):
            raise GateError(
                f"{options.impl}: no operation is called {kernel.op!r}: did you mean {meant!r}? "
                f"There are {', '.join(sorted(known))}; --ops makes one of your own known"
            )


def check_names(options: Options, kernel: KernelInfo, signature: Signature) -> None:
    names = [*signature.inputs, *signature.params, *signature.options, *signature.outputs]
    known = list(dict.fromkeys([*names, *signature.optional_outputs]))
    who, have = f"{options.impl}: {kernel.name}", f"{kernel.op} has {', '.join(known)}"
    needs = kernel.takes if options.program else kernel.requires - kernel.may_be_prepared
    if unknown := sorted(needs - set(known)):
        raise GateError(f"{who} needs {unknown[0]!r}, but {have}")
    unnamed = [name for name in known if name not in kernel.takes]
    for name in sorted(kernel.takes - set(known) - (kernel.requires & kernel.may_be_prepared)):
        if meant := near_miss(name, unnamed):
            raise GateError(f"{who} takes {name!r}: did you mean {meant!r}? {have}")
    for name, is_required in (kernel.domain or {}).items():
        if name not in known and (is_required or near_miss(name, known)):
            raise GateError(f"{who} has a `takes` that asks for {name!r}, but {have}")
    tensors = [name for name in known if name not in signature.params]
    if unknown := sorted(kernel.promises.tensors - set(tensors)):
        have = f"{kernel.op} has {', '.join(tensors)}"
        raise GateError(f"{options.impl}: a promise names {unknown[0]!r}, but {have}")


def skip_reason(
    options: Options, kernel: KernelInfo, signature: Signature, entry: Entry
) -> str | None:
    """Why the kernel cannot take the case, if so."""
    if options.delivered:
        return None

    def takes(name: str) -> bool:
        if name in kernel.takes or (kernel.takes_more and not name.endswith(_TYPE_OPTION)):
            return True
        # A parameter that every case passes: a program reads it, and a function has its default.
        is_default = entry.params.get(name) == signature.options[name]
        return name in signature.params and (bool(options.program) or is_default)

    used = [name for name in (*entry.inputs, *entry.params) if name in signature.options]
    if missing := [name for name in used if not takes(name)]:
        return f"the kernel takes no {', '.join(missing)}"
    required = [name for name in signature.optional_inputs if name in kernel.requires]
    if absent := [name for name in required if name not in used]:
        return f"the kernel requires {', '.join(absent)}, which these cases do not have"
    return None
