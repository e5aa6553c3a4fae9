"""Names that users choose: telling a slip of the fingers from another name, and twins apart."""

from collections import Counter
from collections.abc import Iterable, Sequence

_SHORT_NAME = 4  # letters, up to which one changed letter makes another word, as in gemm and gemv
_LONG_NAME = 10  # letters, from which on two slips are still a near miss


def near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one is but for case, separators and a slip."""
    return next((other for other in known if _is_near(_letters(name), _letters(other))), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _is_near(a: str, b: str) -> bool:
    shorter = min(len(a), len(b))
    if shorter < 3 or (a != b and a[1:] == b[1:]):  # x and y, or geglu and reglu, are two names
        return a == b
    if len(a) == len(b) <= _SHORT_NAME and sorted(a) != sorted(b):
        return False
    return _within(a, b, 2 if shorter >= _LONG_NAME else 1)


def _within(a: str, b: str, slips: int) -> bool:
    """A slip drops, adds or changes a letter, or swaps two neighbours."""
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    if a == b or not slips:
        return a == b
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within(*rest, slips - 1) for rest in rests)


def numbered_apart(kernels: Sequence[tuple[str, str]]) -> list[str]:
    """The names of these (operation, name) pairs, with #1, #2 and so on where a pair repeats."""
    total, seen, names = Counter(kernels), Counter[tuple[str, str]](), []
    for kernel in kernels:
        seen[kernel] += 1
        names.append(kernel[1] + f"#{seen[kernel]}" * (total[kernel] > 1))
    return names
