"""Writes the attention cases that docs/speed.md times, for `make bench`.

python benchmarks/attention_cells.py FOLDER
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

from kernelgate.gen.build import generate
from kernelgate.gen.sources import from_shape
from kernelgate.gen.sources.source import Source

# Sequences, and the queries and keys of each.
DECODE = "1x1x1024", "1x1x8192", "1x1x131072", "16x1x2048", "64x1x4096"
PREFILL = "1x512x512", "1x4096x4096", "1x16384x16384"
HEADS = "heads=32,kv_heads=8"
LAYERS = {
    f"op=attention,{HEADS}": DECODE + PREFILL,
    f"op=paged_attention,{HEADS},page=16": DECODE + PREFILL,
    f"op=paged_attention,{HEADS},page=16,cache=e4m3": DECODE + PREFILL,
    "op=mla,heads=16,page=64": DECODE,
    "op=mla,heads=128,page=64": DECODE,
}

drafts = []
for layer, sizes in LAYERS.items():
    source = from_shape.read(["attention"], [f"{size},{layer},dtype=bf16" for size in sizes])
    cache = "e4m3" if "e4m3" in layer else "bf16"
    timed = (draft for draft in source.drafts if draft.flops)
    drafts += [
        replace(draft, id=re.sub(r"shape\d+$", f"{cache}-cache", draft.id)) for draft in timed
    ]
generate([], Path(sys.argv[1]), 0, Source({"shape": "attention's cells"}, drafts))
