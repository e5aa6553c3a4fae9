"""Plants faults on paths drawn at random, and hunts each for a minute.

python benchmarks/planted_paths.py FIRST_SEED LAST_SEED

A path is a range of one size and one type. A fault counts as found if its saved file fails the
faulty kernel and passes the correct one.
"""

import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelgate.gen.registry import operations

IMPL = Path(__file__).parent.parent / "tests" / "impls" / "one_path.py"
FLOATS, HALVES = ["float32", "float16", "bfloat16"], ["float16", "bfloat16"]
QTYPES = ["q4_0", "q8_0", "q4_K", "q5_K", "q6_K"]
ROWS, WIDTH, TERMS, HEADS = (2, 4096), (16, 16384), (256, 8192), (2, 64)
# Each operation's output, its types by a tensor or a parameter, and axes with their sizes.
# fmt: off
PATHS = {
    "rmsnorm": ("y", ("x", FLOATS), {("x", 0): ROWS, ("x", 1): WIDTH}),
    "softmax": ("y", ("x", FLOATS), {("x", 0): ROWS, ("x", 1): (16, 65536)}),
    "rope": ("q_out", ("q", FLOATS), {("positions", 1): ROWS, ("q", 3): (16, 256)}),
    "router": ("weights", ("logits", ["float32", "bfloat16"]),
               {("logits", 0): ROWS, ("logits", 1): (8, 512)}),
    "matvec": ("y", ("qtype", QTYPES), {("x", 0): (2, 64), ("x", 1): TERMS, ("w", 0): ROWS}),
    "dequantize": ("y", ("qtype", QTYPES), {("y", 0): ROWS, ("y", 1): TERMS}),
    "act": ("y", ("bits", [2, 3, 4]), {("x", 0): (2, 1024), ("x", 1): TERMS, ("y", 1): TERMS}),
    "attention": ("out", ("q", FLOATS),
                  {("q", 0): (2, 2048), ("k", 0): WIDTH, ("q", 1): HEADS, ("q", 2): (32, 256)}),
    "paged_attention": ("out", ("q", HALVES),
                        {("q", 0): (2, 2048), ("kv_lens", 0): (2, 128), ("q", 1): HEADS}),
    "gemm": ("y", ("x", FLOATS), {("x", 0): ROWS, ("x", 1): WIDTH, ("w", 0): WIDTH}),
    "int4_gemm": ("y", ("x", HALVES), {("x", 0): ROWS, ("x", 1): TERMS, ("y", 1): (64, 8192)}),
    "glu": ("y", ("gate", FLOATS), {("gate", 0): ROWS, ("gate", 1): WIDTH}),
    "moe": ("y", ("x", HALVES), {("x", 0): (2, 1024), ("w1", 0): (4, 256), ("x", 1): (64, 2048)}),
    "filter_logits": ("probs", ("logits", ["float32", "bfloat16"]),
                      {("logits", 0): (2, 512), ("logits", 1): (16, 65536)}),
    "causal_conv1d": ("y", ("x", FLOATS), {("x", 0): ROWS, ("x", 1): WIDTH}),
    "gated_delta_rule": ("out", ("q", HALVES), {("q", 0): (2, 512), ("v", 1): (2, 32)}),
}
# fmt: on


def fault_of(seed: int) -> dict:
    """The families take turns. A range ends at 1.25 to 2.5 times its start."""
    families: dict[str, list[str]] = {}
    for op in PATHS:
        families.setdefault(operations()[op].family, []).append(op)
    rng = random.Random(seed)
    op = rng.choice(list(families.values())[seed % len(families)])
    output, (typed, types), axes = PATHS[op]
    (tensor, axis), (least, most) = rng.choice(list(axes.items()))
    low = round(least * (most / least) ** rng.random())
    high = max(round(low * rng.uniform(1.25, 2.5)), low + least * (least >= 32))
    chosen = rng.choice(types)
    kind = {"dtype": [typed, chosen]} if chosen in FLOATS else {"params": {typed: chosen}}
    effect = rng.choice(["last column", "last row", "gain", "one"])
    return {
        "op": op,
        "output": output,
        "where": [[tensor, axis, low, high]],
        "effect": effect,
    } | kind


def gate(fault: dict, *words: object) -> subprocess.CompletedProcess[str]:
    command, env = (
        [sys.executable, "-m", "kernelgate", *map(str, words)],
        {"FAULT": json.dumps(fault)},
    )
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def is_found(seed: int) -> bool:
    fault, start = fault_of(seed), cpu_seconds()
    with tempfile.TemporaryDirectory() as folder:
        hunt = gate(fault, "hunt", "--impl", IMPL, "-x", "--seconds", 60, "-o", folder)
        seconds = cpu_seconds() - start
        replays = [gate(fault, "run", folder, "--impl", one).returncode for one in (IMPL, "cpu")]
    found = (hunt.returncode, *replays) == (1, 1, 0)
    print(f"{seed} {'found' if found else f'MISSED {replays}'} {json.dumps(fault)}")
    told = re.findall(r"(?m)^(?:FAIL|CRASH|ERROR) +\S+|fails for.*|\d+ passed.*", hunt.stdout)
    print(f"    {'; '.join(told)}; {seconds:.0f} CPU s {hunt.stderr[-300:]}", flush=True)
    return found


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    print(f"{sum(map(is_found, seeds))} of {len(seeds)} found")
