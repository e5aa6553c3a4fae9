"""The generator's side of `kernelgate.catalog`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kernelgate.case import Signature
from kernelgate.catalog import Catalog
from kernelgate.reader import VectorFile
from kernelgate.space import Space

from .audit.describe import describe
from .audit.diagnose import diagnose
from .define.operation import Arrays
from .registry import operations
from .sources.act_bin import export_act_bin
from .sources.for_hunt import space_of


def catalog(ops: Sequence[Path]) -> Catalog:
    own = operations(*ops) if ops else {}

    def explain(
        vectors: VectorFile, profile: str, wrong: Mapping[str, Arrays], passed: Collection[str]
    ) -> dict[str, str | None]:
        names = diagnose(vectors, profile, wrong, passed, ops)
        has_name = any(names.values())  # then those that it did not reach are likely the same
        rest = {i: wrong[i] for i in wrong if not names.get(i, has_name)}
        return names | (describe(vectors, profile, rest, ops) if rest else {})

    def signatures() -> dict[str, Signature]:
        return {name: one.signature for name, one in (operations() | own).items()}

    def space(name: str) -> Space:
        if name in own:
            return space_of(own[name], {"ops": ", ".join(path.name for path in ops)})
        return space_of(operations()[name], {})

    return Catalog(explain, signatures, space, export_act_bin)
