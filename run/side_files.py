"""The files that a run reads beside its vectors and kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelgate.catalog import load_catalog
from kernelgate.errors import GateError

from .known_failures import read_known_failures
from .options import Options
from .report.document import read_document
from .results import Result


@dataclass(frozen=True)
class SideFiles:
    known: Mapping[str, str]  # the reasons of the known failures, by glob
    earlier: Sequence[Result]  # the results in --baseline


def read_side_files(options: Options) -> SideFiles:
    """Call it before any launch, so that a broken one is refused at once."""
    known = read_known_failures(options.known_failures)
    if options.ops:
        load_catalog(options.ops)
    if not options.baseline or options.is_timed:
        return SideFiles(known, ())
    if not (earlier := read_document(options.baseline)).cases:
        raise GateError(f"{options.baseline}: it holds no verdict, so it is no baseline")
    if not earlier.complete:
        raise GateError(f"{options.baseline}: that run did not finish, so it is no baseline")
    return SideFiles(known, earlier.cases)
