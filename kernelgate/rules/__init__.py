"""Pass rules. Each is a frozen dataclass whose fields are what the vector file stores."""

from kernelgate.rules.elementwise import Bounded, Exact
from kernelgate.rules.packed import Packed
from kernelgate.rules.rule import Finding, Rule
from kernelgate.rules.sampling import Drawn, Filtered
from kernelgate.rules.scaled import Scaled
from kernelgate.rules.topk import TopK

__all__ = [
    "RULES",
    "Bounded",
    "Drawn",
    "Exact",
    "Filtered",
    "Finding",
    "Packed",
    "Rule",
    "Scaled",
    "TopK",
]

RULES: dict[str, type[Rule]] = {
    rule.kind: rule for rule in (Exact, Bounded, TopK, Packed, Scaled, Filtered, Drawn)
}
