"""How long jobs report to whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Advance = Callable[[float], None]
"""Called from any thread with the rows just finished."""


def advance_by(advance: Advance, rows: float, steps: float) -> None:
    """With the first two given, an `Advance` that counts in steps of that many rows."""
    advance(rows * steps)


class Counter(NamedTuple):
    advance: Advance
    skip: Advance  # for rows that an earlier run finished, which must not count towards the rate


class Progress:
    """Reports nothing. The command line overrides it."""

    @contextmanager
    def stage(self, name: str, rows: int | None) -> Iterator[Counter]:
        yield Counter(lambda rows: None, lambda rows: None)

    def note(self, message: str) -> None:
        pass

    def show(self, lines: list[str]) -> None:
        """What the user has asked to see."""
        for line in lines:
            self.note(line)

    def warn(self, message: str) -> None:
        """A note that a user of the Python API must see too."""
        self.note(message)
