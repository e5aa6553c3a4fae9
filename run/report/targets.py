"""The files that --json, --junit and --html name. Whatever goes wrong, none keeps an old pass."""

import argparse
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from kernelgate.errors import GateError
from kernelgate.files import check_target, is_same_file, write_text

from ..options import exported_files, named_files

_FORMS = ("json", "junit", "html")
_ARGUMENTS = "kernelgate.arguments"


def write_reports(
    reports: Mapping[str, tuple[Path, Callable[[], str]]], inputs: Iterable[Path]
) -> None:
    """Each form's file, with what makes its text. A refused one does not keep the others back."""
    inputs, errors, written = list(inputs), [], dict[str, Path]()
    for form, (path, text) in reports.items():
        try:
            # A forgotten name, as in `gate run --json vectors/*.h5` or `gate report --html *.json`.
            suffixes = {path.suffix, Path(os.path.realpath(path)).suffix}
            if suffixes & ({".h5", ".py", ".json"} - {f".{form}"}):
                raise GateError(f"{path}: --{form} would overwrite it; name a file of its own")
            if twins := [other for other in written if is_same_file(path, written[other])]:
                raise GateError(f"{path}: --{form} would overwrite what --{twins[0]} writes")
            check_target(path, inputs)
            _write_or_empty(path, text())
            written[form] = path
        except GateError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _write_or_empty(path: Path, text: str) -> None:
    try:
        write_text(path, text)
    except GateError:
        with suppress(OSError):  # this needs neither room on the disk nor a writable folder
            os.truncate(path, 0)
        raise


class WritesReports(click.Command):
    """A command that marks its reports as incomplete if it cannot even read its arguments."""

    def invoke(self, ctx: click.Context) -> Any:
        """An earlier run's reports go first, before the slow imports that a signal could end."""
        if any(os.path.lexists(ctx.params.get(f"{form}_path") or "") for form in _FORMS):
            with _signals_put_off(), suppress(GateError):  # the command itself will tell
                self._mark_incomplete(ctx.meta[_ARGUMENTS], ctx.params.get("outputs"))
        return super().invoke(ctx)

    def read_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        try:
            return self.read_arguments(ctx, list(args))
        except (click.UsageError, GateError):
            with _signals_put_off(), suppress(GateError):  # the first error is the one to tell
                self._mark_incomplete(args)
            raise

    def _mark_incomplete(self, args: Sequence[str], delivered: Path | None = None) -> None:
        """click stops at the first error. argparse can pick these options out of anything."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        flags = {flag for parameter in self.params for flag in parameter.opts}
        for form in _FORMS:
            if f"--{form}" in flags:
                parser.add_argument(f"--{form}", nargs="?", type=Path)
        paths, others = parser.parse_known_args(args)
        if any(vars(paths).values()):
            from .write import mark_incomplete

            exported = exported_files(delivered) if delivered else ()
            mark_incomplete(vars(paths), [*_possible_inputs(others), *exported])


@contextmanager
def _signals_put_off() -> Iterator[None]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _possible_inputs(words: Iterable[str]) -> Iterator[Path]:
    for path in named_files(words).values():
        yield path
        with suppress(OSError):
            yield from exported_files(path) if (path / "cases.txt").exists() else ()
