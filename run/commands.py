"""The runner's commands."""

import gc
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from kernelgate.commands import PATH, ops_option, paths_argument
from kernelgate.errors import GateError
from kernelgate.files import check_target, write_text
from kernelgate.terminal import write_out

from .options import DEFAULT_TIMEOUT_SECONDS, ENGINE_TIMEOUT_SECONDS, Options
from .report.commands import html_option, junit_option, report, shard_option
from .report.targets import WritesReports

_PROMISES = ("batch_invariant", "nondeterministic")
_OBJECTS_A_COLLECTION = (
    50_000  # at Python's default, a third of reading the manifests is collecting
)


def _device(_: click.Context, __: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "cpu":
        return value
    if not value.isdecimal():
        raise click.BadParameter(f"{value!r} is neither a GPU's number nor cpu")
    return int(value)


def _seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value and math.isnan(value):  # no range excludes it
        raise click.BadParameter("nan is no number of seconds")
    return value


def _promises(_: click.Context, __: click.Parameter, values: Sequence[str]) -> list[str]:
    names = [value.replace("-", "_") for value in values]
    if unknown := [name for name in names if name not in _PROMISES]:
        raise GateError(f"--promise takes {' or '.join(_PROMISES)}, not {unknown[0]!r}")
    return names


select_option = click.option(
    "-k",
    "patterns",
    multiple=True,
    metavar="GLOB",
    help="Only cases whose id matches, or holds this text; repeatable.",
)
json_option = click.option("--json", "json_path", type=PATH, help="Write the results here.")
device_option = click.option(
    "--device",
    callback=_device,
    metavar="N|cpu",
    help="Which GPU to use, or none.  [default: the first]",
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    callback=_seconds,
    metavar="S",
    help="Seconds that one launch may take, compiling included.  "
    f"[default: {DEFAULT_TIMEOUT_SECONDS:g}, or {ENGINE_TIMEOUT_SECONDS:g} for an engine]",
)
promise_option = click.option(
    "--promise",
    "promises",
    multiple=True,
    callback=_promises,
    metavar="NAME",
    help=f"What a program promises: {' or '.join(_PROMISES)}; repeatable.",
)
profile_option = click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="[OP=]NAME",
    help="The arithmetic to judge by, whatever the kernel promises; repeatable.",
)
baseline_option = click.option(
    "--baseline", type=PATH, metavar="OLD.json", help="Compare with an earlier run's --json."
)
_VERDICT_OPTIONS = (
    select_option,
    click.option("-x", "stop_at_failure", is_flag=True, help="Stop at the first failure."),
    json_option,
    junit_option,
    html_option,
    shard_option,
    click.option(
        "--known-failures",
        type=PATH,
        metavar="FILE",
        help="Lines of 'GLOB  reason': these cases may fail, and are counted apart.",
    ),
    click.option(
        "--save-failures",
        type=PATH,
        metavar="DIR",
        help="Write each failing case's inputs, outputs and expected values here, as .npz.",
    ),
    profile_option,
    promise_option,
    ops_option,
)
IMPL_HELP = "The bundled CUDA or NumPy kernels, an engine by name (such as torch), or your file."
IMPL_METAVAR = "cuda|cpu|ENGINE[:PART]|FILE.py"


def verdict_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that `run` and `check` share."""
    for option in reversed(_VERDICT_OPTIONS):
        command = option(command)
    return command


class TakesProgram(WritesReports):
    """The words after `--` are a program's command line, where click would see more paths."""

    def read_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().read_arguments(ctx, args[:split])
        if args[split:] == ["--"]:
            raise GateError("a program's command line must follow --")
        ctx.params["program"] = args[split + 1 :]
        if not ctx.resilient_parsing:
            self.check_arguments(**ctx.params)
        return rest

    def check_arguments(self, **given: Any) -> None:
        run_options(**given)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- PROGRAM ARG...]"]


class _Bench(TakesProgram):
    def check_arguments(self, **given: Any) -> None:
        del given["kernels"]
        _contenders(**given)


@click.command(cls=TakesProgram)
@paths_argument
@click.option("--impl", metavar=IMPL_METAVAR, help=f"{IMPL_HELP}  [default: cuda]")
@verdict_options
@baseline_option
@click.option("--strict", is_flag=True, help="Fail on a skip, or a case without a kernel.")
@click.option("--stress", is_flag=True, help="Give every case the costly guards, and 100 launches.")
@click.option("--in-process", is_flag=True, help="Use no worker: for pdb, cuda-gdb and ncu.")
@click.option(
    "--workers",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Processes that launch cases side by side.  [default: 1, or more for cuda and cpu]",
)
@device_option
@timeout_option
def run(**given: Any) -> None:
    """Launch kernels on the cases in PATHS (files or folders), and give each case a verdict.

    The kernels are Python functions, or those of a PROGRAM: see `gate header`.
    """
    options = run_options(**given)
    if options.in_process:
        from .pool.watch import watched

        sys.exit(watched(options, _gate))
    sys.exit(_gate(options))


def _gate(options: Options) -> int:
    from .pool.runners import open_runner

    gc.set_threshold(_OBJECTS_A_COLLECTION)
    with open_runner(options) as runner:
        from .gate import run_gate

        return run_gate(options, runner)


def parse_run(arguments: list[str]) -> Options:
    """The options that these arguments of `gate run` give."""
    try:
        return run_options(**run.make_context("run", arguments).params)
    except click.UsageError as error:
        raise GateError(error.format_message()) from error


def run_options(impl: str | None, **given: Any) -> Options:
    """From a command's parameters, of which some may be the command's own."""
    shared = {key.name: given[key.name] for key in fields(Options) if key.name in given}
    options = Options(
        **{"paths": (), **shared}, impl=shlex.join(given["program"]) or impl or "cuda"
    )
    if options.program and (impl or options.in_process):
        raise GateError("--impl and --in-process are for Python kernels, not for a program")
    if (options.workers or 1) > 1 and options.needs_one_worker:
        raise GateError("-x and --in-process take the cases one at a time; leave out --workers")
    _check_promises(options.program, options.promises)
    return options


def _check_promises(program: Sequence[str], promises: Sequence[str]) -> None:
    if promises and not program:
        raise GateError("--promise is for a program; a Python kernel says it in its decorator")


@click.command(cls=WritesReports)
@click.argument("file", type=PATH)
@click.argument("outputs", type=PATH)
@verdict_options
@baseline_option
@click.option("--again", is_flag=True, help="Judge outputs that an earlier check has judged.")
def check(file: Path, outputs: Path, **given: Any) -> None:
    """Give verdicts on OUTPUTS, a folder from `gate export` that a program has filled."""
    sys.exit(_gate(Options([file], str(outputs), delivered=outputs, **given)))


@click.command()
@click.option("-o", "target", type=PATH, help="Where to.  [default: standard output]")
def header(target: Path | None) -> None:
    """Write kernelgate.h, which makes a C or C++ program a kernel for `run` and `check`."""
    text = files(__package__).joinpath("programs", "kernelgate.h").read_text("utf-8")
    if target is None:
        write_out(text)
    else:
        write_text(target, text)


@click.command(cls=_Bench)
@paths_argument
@click.option(
    "--impl",
    "impls",
    multiple=True,
    metavar=IMPL_METAVAR,
    help=f"{IMPL_HELP} Repeat it to compare.  [default: cuda]",
)
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="[!]GLOB",
    help="Time the kernels whose IMPL:NAME matches, or with ! leave them out; repeatable.",
)
@select_option
@json_option
@baseline_option
@profile_option
@promise_option
@device_option
@timeout_option
@ops_option
def bench(kernels: Sequence[str], **given: Any) -> None:
    """Check kernels, then time them on the model-sized cases, or on those that -k selects.

    A PROGRAM reports the time of each launch itself: see `gate header`.
    """
    from .bench.bench import run_bench

    sys.exit(run_bench(_contenders(**given), kernels))


def _contenders(
    impls: Sequence[str], program: Sequence[str], promises: Sequence[str], **given: Any
) -> list[Options]:
    _check_promises(program, promises)
    own = Options(impl=shlex.join(program), program=program, promises=promises, **given)
    others = [Options(impl=impl, **given) for impl in impls or ["cuda"] * (not program)]
    return [replace(one, is_timed=True) for one in [*others, *[own] * bool(program)]]


@click.command()
@click.argument("file", type=PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["raw", "safetensors", "act-bin"]),
    default="raw",
    show_default=True,
)
@click.option("-o", "target", type=PATH, required=True, help="A new folder; for act-bin, a file.")
@select_option
@promise_option
def export(file: Path, form: str, target: Path, patterns: list[str], promises: list[str]) -> None:
    """Write the cases of FILE for a host without Python. `gate check` judges its outputs."""
    from kernelgate.catalog import load_catalog

    from .plan import selected
    from .programs.export import export_folders

    options = Options([file], patterns=patterns, promises=promises)
    if form != "act-bin":
        export_folders(options, target, as_safetensors=form == "safetensors")
    elif promises:
        raise GateError("act-bin has no place for --promise; raw and safetensors do")
    else:
        check_target(target, options.inputs())
        with selected(options) as selection:
            load_catalog().export_act_bin(selection, target)


COMMANDS = (run, bench, check, export, header, report)
