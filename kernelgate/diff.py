"""`gate diff`: whether two sets of vectors mean the same."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate.dtypes import F64
from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.reader import VectorFile
from kernelgate.rules import Bounded, Rule, TopK
from kernelgate.terminal import say

# BLAS, exp and sum differ between machines in their last bits. Two values are alike if they differ
# by no more than this share of their bound, and two bounds by no more than this share of either.
LEEWAY = 2.0**-11
_EXPECTED = {"want", "key", "score", "twin", "group_outranks", "scale", "floor", "qtype"}

Located = tuple[VectorFile, Entry]


def diff(old_path: Path, new_path: Path) -> int:
    """Print each difference, and give the exit status."""
    tally: Counter[str] = Counter()
    with ExitStack() as stack:
        old, new = (_cases(path, stack) for path in (old_path, new_path))
        for case_id in old | new:
            if case_id in old and case_id in new:
                changes = "; ".join(_changes(old[case_id], new[case_id]))
                kind = "changed" if changes else "the same"
            else:
                kind, changes = "added" if case_id in new else "removed", ""
            tally[kind] += 1
            if kind != "the same":
                say(f"{kind:8}{case_id}   {changes}".rstrip())
    say(
        ", ".join(f"{tally[kind]:,} {kind}" for kind in ("added", "removed", "changed", "the same"))
    )
    return int(tally.total() > tally["the same"])


def _cases(path: Path, stack: ExitStack) -> dict[str, Located]:
    cases: dict[str, Located] = {}
    for file in vector_files([path]):
        vectors = stack.enter_context(VectorFile(file))
        vectors.verify()
        for entry in vectors.entries:
            if (first := cases.setdefault(entry.id, (vectors, entry))[0]) is not vectors:
                raise GateError(f"{file}: {entry.id} is also in {first.path}; compare single files")
    return cases


def _changes(old: Located, new: Located) -> Iterator[str]:
    """Words, such as a case's hazard, bear on no verdict and are left out."""
    before, after = _outline(*old), _outline(*new)
    for part in before:
        if names := _unequal(before[part], after[part]):
            yield f"{part}: {', '.join(names)}"

    moved: dict[str, dict[str, None]] = {"expected values": {}, "bounds": {}}
    old_rules, new_rules = (vectors.read(entry).rules for vectors, entry in (old, new))
    for profile in old_rules:
        if before["rules"][profile] == after["rules"].get(profile):
            for a, b in zip(old_rules[profile], new_rules[profile], strict=True):
                for name in _moved_fields(a, b):
                    part = "expected values" if name in _EXPECTED else "bounds"
                    moved[part][f"{a.outputs[0]} ({profile})"] = None
    yield from (f"{part}: {', '.join(places)}" for part, places in moved.items() if places)


def _outline(vectors: VectorFile, entry: Entry) -> dict[str, Mapping[str, Any]]:
    """All that must be equal, by part and name."""
    return {
        "operation": vars(vectors.signatures[entry.op]),
        "inputs": vectors.input_specs(entry),
        "parameters": entry.params,
        "outputs": entry.outputs,
        "batch axes": entry.batch,
        "rules": {
            profile: [(rule["kind"], rule.get("output")) for rule in rules]
            for profile, rules in entry.rules.items()
        },
    }


def _unequal(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [key for key in {**a, **b} if key not in a or key not in b or a[key] != b[key]]


def _moved_fields(a: Rule, b: Rule) -> Iterator[str]:
    for field in fields(a):
        before, after = getattr(a, field.name), getattr(b, field.name)
        if not (isinstance(before, float | np.ndarray) and isinstance(after, float | np.ndarray)):
            is_alike = type(before) is type(after) and before == after
        else:
            is_alike = _alike(np.asarray(before), np.asarray(after), _yardstick(a, field.name))
        if not is_alike:
            yield field.name


def _yardstick(rule: Rule, name: str) -> Any:
    """What a change in a field is measured against. 0 demands equality."""
    match rule, name:
        case Bounded(bound=bound), "want":
            return bound
        case TopK(key_error=key_error), "key":
            return key_error
        case TopK(score=score, score_error=score_error), "score":
            return np.abs(score) * score_error
    value = np.asarray(getattr(rule, name))
    return np.abs(value) if value.dtype.kind == "f" and name not in _EXPECTED else 0


@np.errstate(all="ignore")
def _alike(a: np.ndarray, b: np.ndarray, yardstick: Any) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return True
    a, b = a.astype(F64), b.astype(F64)
    is_near = np.isfinite(a - b) & (np.abs(a - b) <= LEEWAY * np.asarray(yardstick, F64))
    return bool((is_near | (a == b) | (np.isnan(a) & np.isnan(b))).all())
