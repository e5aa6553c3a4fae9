"""What pyproject.toml and .ci/run promise of an installation."""

import shutil
import subprocess
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUP = PROJECT["tool"]["setuptools"]


def sources():
    """Each file of the source, with the package that it lies in."""
    for package, folder in SETUP["package-dir"].items():
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield ".".join([package, *path.parent.relative_to(ROOT / folder).parts]), path


def test_the_wheel_has_every_package():
    assert sorted(SETUP["packages"]) == sorted({package for package, _ in sources()})


def test_the_wheel_has_every_data_file():
    patterns = ["*.py", *SETUP["package-data"]["*"]]
    assert not [p for _, p in sources() if not any(fnmatchcase(p.name, each) for each in patterns)]


def test_every_dependency_has_a_floor_for_make_lowest():
    for text in PROJECT["project"]["dependencies"]:
        assert ">=" in {clause.operator for clause in Requirement(text).specifier}, text


def test_cuda12_admits_what_pytorch_2_8_to_2_10_pin():
    extra = map(Requirement, PROJECT["project"]["optional-dependencies"]["cuda12"])
    allowed = {requirement.name: requirement.specifier for requirement in extra}
    assert "12.8.93" in allowed["nvidia-cuda-nvrtc-cu12"]
    assert "12.9.4" in allowed["cuda-bindings"]


@pytest.mark.parametrize(
    ("present", "installed"),
    [
        (["chromium"], ["install -qq -y hdf5-tools"]),
        (["h5repack"], ["install -qq -y chromium"]),
        (["chromium", "h5repack"], []),
    ],
)
def test_ci_installs_only_what_is_missing(tmp_path, present, installed):
    """A copy of the script runs where every program only writes its arguments down."""
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name in "make", "pip", "micromamba", "apt-get", "gate", "pytest", *present:
        (programs / name).write_text(f'#!/bin/sh\necho "$@" >> {name}.log\n')
        (programs / name).chmod(0o755)
    (programs / "dirname").symlink_to(shutil.which("dirname"))
    (log := tmp_path / "apt-get.log").touch()
    script = shutil.copytree(ROOT / ".ci", tmp_path / ".ci") / "run"
    subprocess.run([shutil.which("bash"), script], env={"PATH": programs}, check=True)
    assert [line for line in log.read_text().splitlines() if "install" in line] == installed


@pytest.mark.parametrize(("name", "crashes"), [("click", "8.3.1"), ("safetensors", "0.7.0")])
def test_the_floors_leave_out_the_versions_that_crash(name, crashes):
    allowed = {one.name: one for one in map(Requirement, PROJECT["project"]["dependencies"])}
    assert crashes not in allowed[name].specifier
