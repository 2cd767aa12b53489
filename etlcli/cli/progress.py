"""Progress on stderr: a bar on a terminal, and a few plain lines anywhere else."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import click

from etlcli.cli.terminal import tell
from etlcli.progress import Counter, Progress

_FIRST_LINE_SECONDS = 5.0
_LONGEST_SILENCE_SECONDS = 60.0


class _Meter:
    def __init__(self, total: int | None) -> None:
        self.total, self.done = total, 0.0
        self._start = time.monotonic()

    @property
    def seconds(self) -> float:
        return max(time.monotonic() - self._start, 1e-9)

    def running(self) -> str:
        rate = self.done / self.seconds
        if not self.total or not rate:
            return f"{self.done:,.0f} rows, {rate:,.0f} rows/s"
        left = timedelta(seconds=round(max(self.total - self.done, 0) / rate))
        return f"{self.done:,.0f} of {self.total:,} rows, {rate:,.0f} rows/s, {left} left"

    def finished(self) -> str:
        return f"{self.done:,.0f} rows in {self.seconds:.1f} s, {self.done / self.seconds:,.0f} rows/s"


class ConsoleProgress(Progress):
    def __init__(self) -> None:
        compiling = logging.getLogger("etlcli.compiling")
        compiling.setLevel(logging.INFO)
        compiling.handlers, compiling.propagate = [logging.StreamHandler()], False

    @contextmanager
    def stage(self, name: str, rows: int | None) -> Iterator[Counter]:
        meter, lock = _Meter(rows), threading.Lock()
        with (_bar if sys.stderr.isatty() else _lines)(name, meter) as show:

            def advance(finished: float) -> None:
                with lock:
                    meter.done += finished
                    show()

            def skip(finished: float) -> None:
                meter.total = meter.total and meter.total - round(finished)

            yield Counter(advance, skip)
        self.note(f"{name}: {meter.finished()}")

    def note(self, message: str) -> None:
        tell(message)


@contextmanager
def _bar(name: str, meter: _Meter) -> Iterator[Callable[[], None]]:
    from rich import progress
    from rich.console import Console

    columns = (name, progress.BarColumn(bar_width=None), "{task.description}")
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=meter.total)
        yield lambda: bar.update(task, total=meter.total, completed=meter.done, description=meter.running())


@contextmanager
def _lines(name: str, meter: _Meter) -> Iterator[Callable[[], None]]:
    due = _FIRST_LINE_SECONDS

    def show() -> None:
        nonlocal due
        if meter.seconds >= due:
            due = meter.seconds + min(meter.seconds, _LONGEST_SILENCE_SECONDS)
            click.echo(f"{name}: {meter.running()}", err=True)

    yield show
