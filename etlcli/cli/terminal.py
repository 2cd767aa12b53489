"""Tables for the terminal. Names and values are the user's text, and never markup or control codes."""

from collections.abc import Iterable, Sequence

import click


def as_text(text: str) -> str:
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def tell(message: str) -> None:
    click.echo(as_text(message), err=True)


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], unbroken: Sequence[str] = ()
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, overflow="fold", no_wrap=heading in unbroken) for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(as_text, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000
    console.print(as_text(title), style="bold")
    console.print(table)
    console.print()
