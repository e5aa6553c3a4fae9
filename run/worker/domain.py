"""A kernel's declared domain: the cases, and the batches made from them, that it is for."""

from kernelgate.decorator import Kernel
from kernelgate.errors import OutsideDomain, Unsupported

from ..job import Job
from .arrays import Library
from .buffers import Buffer, Placement
from .call import bound, parameters, takes_any_name

OUTSIDE = "outside the kernel's domain"


def check_domain(kernel: Kernel, library: Library, job: Job) -> None:
    """`takes` gets tensors of its own, so it runs before `prepare` and can spoil no launch."""
    if not (takes := kernel.takes):
        return
    named = {*parameters(takes), *(job.inputs if takes_any_name(takes) else ())}
    buffers = {
        name: Buffer.holding(library, name, job.inputs[name], Placement())
        if name in job.inputs
        else Buffer.blank(library, name, job.outputs[name], Placement())
        for name in named & {*job.inputs, *job.outputs}
    }
    arrays = {name: buffer.array for name, buffer in buffers.items()}
    try:
        is_inside = bound(takes, {**job.params, **arrays}, job)()
    except Unsupported as reason:
        raise OutsideDomain(f"{OUTSIDE}: {reason}") from reason
    if not is_inside:
        raise OutsideDomain(OUTSIDE)


def is_in_domain(kernel: Kernel, library: Library, job: Job) -> bool:
    try:
        check_domain(kernel, library, job)
    except OutsideDomain:
        return False
    return True
