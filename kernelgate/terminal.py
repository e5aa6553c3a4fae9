"""Printing: text from files and kernels stays text, and long work shows progress."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from kernelgate.errors import GateError

_LOG_INTERVAL_SECONDS = 5


def printable(text: str) -> str:
    """Spell out control characters, so that no text can move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*lines: str) -> None:
    write_out("".join(f"{printable(line)}\n" for line in lines))


def write_out(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        discard_output(sys.stdout)
        if isinstance(error, BrokenPipeError):  # as under `head`, which wants no more words
            sys.exit(2)
        raise GateError(f"cannot write to standard output: {error.strerror}") from error


def discard_output(stream: TextIO) -> None:
    """After a failed write, what stays in the buffer would fail again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def plural(noun: str) -> str:
    if noun.endswith("index"):
        return f"{noun[:-2]}ices"
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return noun + ("es" if noun.endswith(("ch", "s", "x")) else "s")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function that counts one step: a bar on a terminal, a line now and then in a log.

    It may be given a remark, which follows the count.
    """
    title = printable(title)
    if sys.stdout and sys.stdout.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[remark]}", markup=False),
        )
        console = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)
        with bars.Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(title, total=total, remark="")
            yield lambda remark="": bar.update(task, advance=1, remark=printable(remark))
        return

    done, last_line = 0, time.monotonic()

    def step(remark: str = "") -> None:
        nonlocal done, last_line
        done += 1
        if time.monotonic() - last_line >= _LOG_INTERVAL_SECONDS:
            last_line = time.monotonic()
            say(f"{title}: {done:,} of {total:,}" + f", {remark}" * bool(remark))

    yield step
