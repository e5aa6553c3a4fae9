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
_EXPECTED = {"want", "key", "score", "twin", "group_outranks", "scale", "floor", "qtype", "gain"}
_EXPECTED |= {"logits", "temperature", "levels"}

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
    has_roles = all(vectors.manifest["format_version"] > 1 for vectors, _ in (old, new))
    before, after = _outline(*old, has_roles), _outline(*new, has_roles)
    # An option that only one side knows changes nothing, unless the case passes it.
    shared = before["defaults"].keys() & after["defaults"].keys()
    for part in before:
        names = _unequal(before[part], after[part])
        if names := [name for name in names if part != "defaults" or name in shared]:
            yield f"{part}: {', '.join(names)}"

    moved: dict[str, dict[str, None]] = {"expected values": {}, "bounds": {}}
    old_rules, new_rules = (vectors.read(entry).rules for vectors, entry in (old, new))
    for profile in old_rules:
        if before["rules"][profile] == after["rules"].get(profile):
            pairs = (
                sorted(rules[profile], key=lambda r: r.outputs) for rules in (old_rules, new_rules)
            )
            for a, b in zip(*pairs, strict=True):
                place, fields_moved = f"{a.outputs[0]} ({profile})", list(_moved_fields(a, b))
                if _EXPECTED.intersection(fields_moved):
                    moved["expected values"][place] = None
                if limits := [
                    _growth(a, b, name) for name in fields_moved if name not in _EXPECTED
                ]:
                    moved["bounds"][f"{place} [{', '.join(limits)}]"] = None
    yield from (f"{part}: {', '.join(places)}" for part, places in moved.items() if places)


def _outline(vectors: VectorFile, entry: Entry, has_roles: bool) -> dict[str, Mapping[str, Any]]:
    """All that must be equal, by part and name."""
    signature, used = vectors.signatures[entry.op], {*entry.inputs, *entry.params}
    return {
        "operation": {
            "revision": signature.revision,
            "default profile": signature.profiles[0],
            "optional outputs": entry.outputs.keys() & signature.optional_outputs,
            # A kernel that does not name one of these skips the case.
            "options": used.intersection(signature.options).difference(signature.params),
        },
        "defaults": {name: value for name, value in signature.options.items() if name not in used},
        "inputs": vectors.input_specs(entry),
        "parameters": entry.params,
        "outputs": entry.outputs,
        "batch axes": entry.batch,
        "roles": {name: role.kind for name, role in entry.roles.items() if has_roles},
        "rules": {
            profile: sorted((rule["kind"], rule.get("output", "")) for rule in rules)
            for profile, rules in entry.rules.items()
        },
    }


@np.errstate(all="ignore")
def _growth(a: Rule, b: Rule, name: str) -> str:
    """A field's name, and its new values over its old ones."""
    old, new = np.asarray(getattr(a, name)), np.asarray(getattr(b, name))
    if old.shape != new.shape or not old.size or {old.dtype.kind, new.dtype.kind} != {"f"}:
        return name
    ratios = np.where(old == new, 1, new.astype(F64) / old.astype(F64))
    if not old.ndim:
        return f"{name} x{ratios:.4g}"
    least = f", least x{ratios.min():.4g}" * bool(ratios.min() < 1)
    return f"{name} largest x{ratios.max():.4g}, median x{np.median(ratios):.4g}{least}"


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
