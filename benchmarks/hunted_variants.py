"""Counts false alarms: each case that a hunt draws is judged on one correct variant, in turn.

python benchmarks/hunted_variants.py CASES SEED [OP...] [FILE.py]     with CASES for each operation
"""

import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from threadpoolctl import threadpool_limits

from kernelgate.catalog import load_catalog
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.registry import operations
from kernelgate.run.hunt.order import Order
from kernelgate.run.hunt.points import Drawn, Points

FILES = [Path(word) for word in sys.argv[3:] if word.endswith(".py")]


def drawn(op: str, seed: int) -> Iterator[tuple[str, Drawn]]:
    space = load_catalog(FILES).space(op)
    order, profiles = Order(space, seed, (1, 1)), space.signature.profiles
    points = {profile: Points(space, profile, on_gpu=False) for profile in profiles}
    for number in count():
        profile = profiles[number % len(profiles)]
        for wish, _ in list(islice(order.wishes(), 8)):
            try:
                one = points[profile].draw(wish)
            except Exception as error:
                one = print(f"NOT BUILT {op} near {wish.fixed}: {error!r}")
            if one:
                order.learn(wish, one.point, one.cost, one.kinds, is_taken=True)
                yield profile, one
            else:
                order.missed(wish)


def shares(op: str, seed: int) -> Iterator[float]:
    """Of its limits, that each variant used."""
    operation = operations(*FILES)[op]
    for number, (profile, one) in enumerate(drawn(op, seed)):
        variants = in_profile(operation.variants, profile)
        for variant in (variants * 2)[number % max(len(variants), 1) :]:
            if outputs := outputs_of(variant, one.case, profile, operation):
                worst = max(findings(one.case.rules[profile], outputs), key=lambda f: f.used)
                if not worst.passed:
                    print(f"FALSE ALARM {one.case.id} {profile}, {variant.name}: {worst}")
                    print(f"    {one.point}")
                yield worst.used
                break


if __name__ == "__main__":
    alarms, (cases, seed) = 0, map(int, sys.argv[1:3])
    with threadpool_limits(1):
        for op in [word for word in sys.argv[3:] if Path(word) not in FILES] or operations(*FILES):
            start, used = time.process_time(), list(islice(shares(op, seed), cases))
            alarms += (own := sum(not share <= 1 for share in used))
            seconds = time.process_time() - start
            words = f"{own} false alarms, at most {max(used):.2f} of a limit, {seconds:.0f} s"
            print(f"{op}: {len(used)} cases, {words}", flush=True)
    sys.exit(alarms > 0)
