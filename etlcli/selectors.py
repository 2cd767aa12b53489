"""Column selectors: a name, a range (`I1..I13`), a glob (`C*`) or `tag:NAME`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from etlcli.errors import EtlError, suggestion
from etlcli.fields import expand_tag

MAX_RANGE = 100_000

_GLOB = re.compile(r"[*?\[]")
_RANGE = re.compile(r"(?P<prefix>.*?)(?P<first>\d{1,18})(?P<suffix>\D*)\.\.(?P=prefix)(?P<last>\d{1,18})(?P=suffix)")


def expand_range(selector: str) -> list[str]:
    """The names in a range, or else the selector alone. Leading zeros are kept: `f01..f12`."""
    match = _RANGE.fullmatch(selector)
    if not match:
        return [selector]
    first, last = int(match["first"]), int(match["last"])
    if not 0 <= last - first < MAX_RANGE:
        raise EtlError(f'the range "{selector}" must count upwards, over at most {MAX_RANGE:,} names')
    return [f"{match['prefix']}{i:0{len(match['first'])}}{match['suffix']}" for i in range(first, last + 1)]


def plain_names(selectors: Iterable[str]) -> list[str]:
    """Those that the selectors spell out, as against patterns and tags."""
    plain = (x for x in selectors if not x.startswith("tag:") and not _GLOB.search(x))
    with suppress(EtlError):  # Selecting will report a bad range, with its place.
        return list(islice((name for selector in plain for name in expand_range(selector)), MAX_RANGE))
    return []


def select(selector: str, columns: Mapping[str, Sequence[str]]) -> list[str]:
    """The matching names, never none. `columns` gives each column's tags, in column order."""
    if selector in columns:
        return [selector]
    if selector.startswith("tag:"):
        tag = selector.removeprefix("tag:")
        if tagged := [name for name, tags in columns.items() if set(expand_tag(tag)) <= set(tags)]:
            return tagged
        known = dict.fromkeys(tag for tags in columns.values() for tag in tags)
        raise EtlError(f'no column has the tag "{tag}"; {suggestion(tag, known)}')
    if _GLOB.search(selector):
        if matching := [name for name in columns if fnmatchcase(name, selector)]:
            return matching
        raise EtlError(f'no column matches "{selector}"; {suggestion(selector, columns)}')
    if fields := [name for name in columns if name.startswith(f"{selector}.")]:  # of a struct
        return fields
    names = expand_range(selector)
    for name in names:
        if name not in columns:
            raise EtlError(f'no column "{name}"; {suggestion(name, columns)}')
    return names
