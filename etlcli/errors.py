"""Errors that the user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class EtlError(Exception):
    """A mistake in the call, the workflow or the data. The message says where, what and how to fix it."""


class RowError(EtlError):
    """A bad value, found where only the number of its row in the input is known."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message, row)
        self.message, self.row = message, row


class BadValue(RowError):
    """The same, where `row` is only a place in the columns that a function was given."""


class BadRow(EtlError):
    """The same, once the message has the row's place."""


class BadColumn(EtlError):
    """A column whose values or type cannot be read as they should. The other columns may be fine."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message, column)
        self.column = column

    def __str__(self) -> str:
        return str(self.args[0])


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else the first few."""
    names = list(known)
    by_lowercase = {known_name.lower(): known_name for known_name in names}
    if close := get_close_matches(name.lower(), by_lowercase, n=1):
        return f'did you mean "{by_lowercase[close[0]]}"?'
    if not names:
        return "there are none"
    return "there are " + ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def how_to_install(extra: str) -> str:
    """pip takes the extra from the etl that is installed, wherever that came from."""
    return f"run `pip install 'etlcli[{extra}]'`"
