"""Writes cases at the shapes of models that the kernels were not tuned on, for `make bench`.

python benchmarks/other_models.py FOLDER

The types and bit widths are among those that peers/build.mk compiles.
"""

import sys
from pathlib import Path

from kernelgate.gen.build import generate
from kernelgate.gen.ops.act.trellis_decode import LayerGeometry
from kernelgate.gen.ops.matvec.cases import MatvecGeometry
from kernelgate.gen.ops.rmsnorm_cases import NormGeometry
from kernelgate.gen.ops.softmax_cases import SoftmaxGeometry
from kernelgate.gen.sources.from_shape import drafts_at
from kernelgate.gen.sources.source import Source, labelled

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
    geometries = [
        NormGeometry(rows, hidden, dtype="bf16"),
        SoftmaxGeometry(rows, vocabulary, dtype="f32"),
    ]
    for inputs, outputs, bits, qtype in (hidden, mlp, 2, up), (mlp, hidden, 3, down):
        geometries += [LayerGeometry(m, inputs, outputs, bits=bits) for m in BATCHES]
        geometries += [MatvecGeometry(outputs, inputs, n=n, qtype=qtype) for n in (1, *BATCHES)]
    timed = (draft for geometry in geometries for draft in drafts_at(geometry) if draft.flops)
    drafts += labelled(timed, model)
generate([], Path(sys.argv[1]), 0, Source({"shape": ", ".join(MODELS)}, drafts))
