"""What the gate costs for each small case: reading it, all launches and guards, and the verdict.

python benchmarks/overhead.py --impl cpu
python benchmarks/overhead.py -- ./rmsnorm

The arguments go to `gate run`. The cases are RMSNorm on f32 [4, 32]; the kernel's own time counts.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.writer import write_vectors

CASES = 100

rmsnorm = operations()["rmsnorm"]
small = next(draft for draft in rmsnorm.drafts() if draft.id == "rmsnorm/f32/basic/4x32")
cases = (build_case(rmsnorm, replace(small, id=f"{small.id}/{n}"), 0) for n in range(CASES))
with tempfile.TemporaryDirectory() as folder:
    vectors, results = Path(folder, "small.h5"), Path(folder, "results.json")
    write_vectors(vectors, cases, {"seed": 0})
    gate = [sys.executable, "-m", "kernelgate", "run", str(vectors), "--json", str(results)]
    subprocess.run([*gate, *sys.argv[1:]], check=True)
    _, *later = json.loads(results.read_text())["cases"]  # the first one compiles
times = [1e3 * case["seconds"] for case in later]
print(f"ms a case: median {statistics.median(times):.2f}, mean {statistics.mean(times):.2f}")
