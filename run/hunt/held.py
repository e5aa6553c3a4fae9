"""Cases in memory, where a run has a vector file."""

from collections.abc import Iterable
from pathlib import Path

from kernelgate import __version__
from kernelgate.case import Case
from kernelgate.entry import Entry
from kernelgate.fileformat import json_digest
from kernelgate.reader import VectorFile
from kernelgate.space import Space


class Held(VectorFile):
    """Its digests stand for all that a seed draws from the space, so a hunt's shards share them."""

    def __init__(self, space: Space, seed: int, cases: Iterable[Case] = ()) -> None:
        op = space.signature.name
        self.path, self.signatures = Path(f"hunt of {op}, seed {seed}"), {op: space.signature}
        self.manifest = {"origin": space.origin, "generator": f"kernelgate {__version__}"}
        drawn = [op, space.signature.revision, space.formulas_sha256, seed]
        self.sha256 = self.inputs_sha256 = json_digest(drawn)
        self._cases = {case.id: case for case in cases}
        self.entries = [entry_of(case) for case in self._cases.values()]

    def read(self, entry: Entry) -> Case:
        return self._cases[entry.id]


def entry_of(case: Case) -> Entry:
    return Entry(
        id=case.id,
        op=case.op,
        hazard=case.hazard,
        notes=case.notes,
        flops=case.flops,
        moved=case.moved,
        params=case.params,
        inputs={name: tiled.layout for name, tiled in case.tiles.items()},
        outputs=case.outputs,
        roles=case.roles,
        datasets={},
        rules=dict.fromkeys(case.profiles, ()),
        marks=case.marks,
    )
