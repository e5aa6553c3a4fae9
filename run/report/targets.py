"""The files that --json, --junit and --html name. Whatever goes wrong, none keeps an old pass."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import click

from kernelgate.errors import GateError
from kernelgate.files import is_same_file, write_text

from ..options import exported_files, named_files

_FORMS = ("json", "junit", "html")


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
            write_text(path, text(), inputs)
            written[form] = path
        except GateError as error:
            errors.append(error)
    if errors:
        raise errors[0]


class WritesReports(click.Command):
    """A command that marks its reports as incomplete if it cannot even read its arguments."""

    def read_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return self.read_arguments(ctx, list(args))
        except (click.UsageError, GateError):
            with suppress(GateError):  # the first error is the one to tell
                self._mark_incomplete(args)
            raise

    def _mark_incomplete(self, args: Sequence[str]) -> None:
        """click stops at the first error. argparse can pick these options out of anything."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        flags = {flag for parameter in self.params for flag in parameter.opts}
        for form in _FORMS:
            if f"--{form}" in flags:
                parser.add_argument(f"--{form}", nargs="?", type=Path)
        paths, others = parser.parse_known_args(args)
        if any(vars(paths).values()):
            from .write import mark_incomplete

            mark_incomplete(vars(paths), _possible_inputs(others))


def _possible_inputs(words: Iterable[str]) -> Iterator[Path]:
    for path in named_files(words).values():
        yield path
        with suppress(OSError):
            yield from exported_files(path) if (path / "cases.txt").exists() else ()
