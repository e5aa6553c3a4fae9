"""Writes cases at the shapes of models that the kernels were not tuned on, for `make bench`.

python benchmarks/other_models.py FOLDER

The types and bit widths are among those that peers/build.mk compiles.
"""

import sys
from dataclasses import replace
from pathlib import Path

from kernelgate.gen.build import generate
from kernelgate.gen.sources import from_shape
from kernelgate.gen.sources.source import Source

BATCHES = (3, 24, 100, 300)
# The width of the model and of its MLP (for DeepSeek, one expert's), its vocabulary, the batch of
# rmsnorm and softmax, and the GGUF types of the MLP's way up and down.
MODELS = {
    "llama-70b": (8192, 28672, 128256, 3, "q4_K", "q6_K"),
    "qwen3-0.6b": (1024, 3072, 151936, 100, "q8_0", "q5_K"),
    "deepseek-v3": (7168, 2048, 129280, 24, "q3_K", "q4_K"),
}

drafts = []
for model, (hidden, mlp, vocabulary, rows, up, down) in MODELS.items():
    shapes = [
        ("rmsnorm", f"{rows}x{hidden},dtype=bf16"),
        ("softmax", f"{rows}x{vocabulary},dtype=f32"),
    ]
    for inputs, outputs, bits, qtype in (hidden, mlp, 2, up), (mlp, hidden, 3, down):
        shapes += [("act", f"{m}x{inputs}x{outputs},bits={bits}") for m in BATCHES]
        shapes += [("matvec", f"{outputs}x{inputs},n={n},qtype={qtype}") for n in (1, *BATCHES)]
    for family, spec in shapes:
        timed = (draft for draft in from_shape.read([family], [spec]).drafts if draft.flops)
        drafts += [replace(draft, id=draft.id.replace("shape1", model)) for draft in timed]
generate([], Path(sys.argv[1]), 0, Source({"shape": ", ".join(MODELS)}, drafts))
