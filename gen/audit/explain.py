"""The "looks like" of a kernel's failures: known mistakes, and descriptions for the rest."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kernelgate.reader import VectorFile

from ..define.operation import Arrays
from .describe import describe
from .diagnose import diagnose

_NEARLY_ALL = 0.9


def explain(
    vectors: VectorFile,
    profile: str,
    wrong: Mapping[str, Arrays],
    passed: Collection[str],
    ops: Sequence[Path] = (),
) -> dict[str, str | None]:
    """As `diagnose`.

    Known mistakes may each match a part of one wider fault, as "softcap is ignored in decode" does.
    A description that covers their cases and more then takes their place.
    """
    names = diagnose(vectors, profile, wrong, passed, ops)
    listed = {i: name for i, name in names.items() if name}
    if not listed:
        return names | describe(vectors, profile, wrong, ops)
    ((top, _),) = Counter(listed.values()).most_common(1)
    others = {i: wrong[i] for i in wrong if listed.get(i) != top}
    if others:  # alone, that mistake gets much further on the same work
        again = diagnose(vectors, profile, others, passed, ops, among={top})
        others = {i: others[i] for i in others if not again.get(i)}
    if others.keys() & names or len(others) > (1 - _NEARLY_ALL) * len(wrong):
        whole = describe(vectors, profile, wrong, ops, faults=1)
        covered = {i for i in whole if whole[i]}
        if covered & others.keys() and len(covered & listed.keys()) >= _NEARLY_ALL * len(listed):
            return dict.fromkeys(names) | whole
    rest = {i: wrong[i] for i in names if i not in listed}  # those not reached are likely alike
    return names | (describe(vectors, profile, rest, ops) if rest else {})
