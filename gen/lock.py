"""Prints the text of vectors/cases.lock. It builds inputs only, which every machine must match."""

from collections.abc import Iterator
from dataclasses import asdict

from kernelgate.dtypes import label
from kernelgate.fileformat import digest, json_digest

from .define.draws import Draws
from .define.operation import Draft
from .registry import operations

_DIGITS = 10


def lock_lines() -> Iterator[str]:
    yield "# Digests of each operation's signature and each case's inputs, from `make lock`."
    for op, operation in sorted(operations().items()):
        signature = operation.signature
        yield f"{json_digest(asdict(signature))[:_DIGITS]} {op}, revision {signature.revision}"
        for draft in sorted(operation.drafts(), key=lambda draft: draft.id):
            yield f"{_case_digest(draft)[:_DIGITS]} {draft.id}"


def _case_digest(draft: Draft) -> str:
    inputs = {
        name: (label(array.dtype), array.shape, digest(array))
        for name, array in draft.inputs(Draws(0, draft.id)).items()
    }
    return json_digest([inputs, draft.params, draft.repeated, draft.profiles])


if __name__ == "__main__":
    print(*lock_lines(), sep="\n")
