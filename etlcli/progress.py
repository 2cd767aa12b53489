"""How long jobs report to whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]
"""Called from any thread with the rows just finished."""


class Progress:
    """Reports nothing. The command line overrides it."""

    @contextmanager
    def stage(self, name: str, rows: int | None) -> Iterator[Advance]:
        yield lambda rows: None

    def note(self, message: str) -> None:
        pass
