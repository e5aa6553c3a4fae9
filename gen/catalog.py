"""The generator's side of `kernelgate.catalog`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

from kernelgate.case import Signature
from kernelgate.catalog import Catalog
from kernelgate.space import Space

from .audit.explain import explain
from .registry import operations
from .sources.act_bin import export_act_bin
from .sources.for_hunt import space_of


def catalog(ops: Sequence[Path]) -> Catalog:
    own = operations(*ops) if ops else {}
    formulas_sha256 = sha256(b"".join(path.read_bytes() for path in ops)).hexdigest()

    def signatures() -> dict[str, Signature]:
        return {name: one.signature for name, one in (operations() | own).items()}

    def space(name: str) -> Space:
        if name in own:
            found = space_of(own[name], {"ops": ", ".join(path.name for path in ops)})
            return replace(found, formulas_sha256=formulas_sha256)
        return space_of(operations()[name], {})

    return Catalog(partial(explain, ops=ops), signatures, space, export_act_bin)
