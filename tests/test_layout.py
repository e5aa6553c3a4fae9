"""Each folder imports only what the design allows."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SIDES = {"gen", "run", "kernels"}
PUBLIC = {
    "kernel",
    "load",
    "untimed",
    "Unsupported",
    "OutsideDomain",
    "Mismatch",
    "GateError",
    "note",
}


def sources(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths, folder
    return paths


def imported(path):
    """The name after "kernelgate." of each import."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            package = ("kernelgate", *path.relative_to(ROOT).parts)[: -node.level or 0]
            names = [".".join(filter(None, [*package, node.module, a.name])) for a in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "kernelgate":
            names = [f"kernelgate.{node.attr}"]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("kernelgate."))


@pytest.mark.parametrize("folder", ["kernelgate", "gen", "run"])
def test_no_side_imports_another(folder):
    for path in sources(folder):
        assert not set(imported(path)) & (SIDES - {folder}), path


def test_kernels_and_examples_use_only_the_public_api():
    for folder in "kernels", "examples":
        for path in sources(folder):
            assert set(imported(path)) <= PUBLIC | {"gen" if folder == "examples" else "kernels"}, (
                path
            )


def test_the_runner_names_no_operation():
    from kernelgate.gen.registry import operations

    for path in sources("run"):
        nodes = ast.walk(ast.parse(path.read_text()))
        strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not strings & operations().keys(), path


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("__main__", {"numpy", "h5py", "rich"}),  # all that `gate --help` needs
        ("run.pool.runners", {"numpy"}),  # comes before the worker is started
        ("run.worker.main", {"numpy"}),  # comes before the CUDA context is begun
        ("run.worker.loader", {"h5py", "gguf", "rich"}),
    ],
)
def test_the_start_imports_nothing_heavy(module, heavy):
    code = f"import sys, kernelgate.{module}; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
