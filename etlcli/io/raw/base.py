"""What each format provides."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa


class Block(NamedTuple):
    """Consecutive rows of one file."""

    rows: int
    columns: dict[str, pa.Array]
    place_of: Callable[[int], str]  # a row's, for messages; it may be slow
    tally: Mapping[str, int] = {}


class RawFile(ABC):
    origin: str
    types: Mapping[str, pa.DataType]
    """By column. In text, the values have the type `null`."""
    is_text = True
    reads_empty_as_missing = False
    has_sparse_rows = False
    """Whether a column that the file never mentions is simply missing in all its rows."""
    quoted: Collection[str] = ()
    """The columns that the file itself marks as text."""
    estimated_rows: int | None = None
    notes: Sequence[str] = ()
    """What the user should know of how it is read."""

    @abstractmethod
    def blocks(
        self, columns: Sequence[str], verbatim: Collection[str], size: int, near: str
    ) -> Iterator[Callable[[], Block]]:
        """Each of about `size` bytes, and to be read on any thread. No number in a `verbatim` column may be rounded."""

    def sample(self) -> Block | None:
        """The first rows of text, with every column."""
        return None

    def reviewed(self, tally: Counter[str]) -> list[str]:
        """Notes on the whole file, from the sum of its blocks' tallies. Raises EtlError if it was misread."""
        return []
