"""The generator's side of `kernelgate.catalog`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernelgate.catalog import Catalog

from .audit.diagnose import diagnose
from .registry import operations
from .sources.act_bin import export_act_bin


def catalog(ops: Sequence[Path]) -> Catalog:
    own = operations(*ops) if ops else {}
    return Catalog(partial(diagnose, ops=ops), lambda: [*operations(), *own], export_act_bin)
