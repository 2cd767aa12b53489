"""Turns raw files into temporary typed parts, and settles on one type for each column of their text."""

import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import structs
from etlcli.backends.arrow import from_arrow
from etlcli.errors import BadColumn
from etlcli.io.options import InputOptions, by_column, declared_type
from etlcli.io.raw import inference
from etlcli.io.raw.base import Block, RawFile
from etlcli.io.raw.inference import TIME_TYPES, TYPES, Notation
from etlcli.io.raw.times import LAYOUT_TYPES
from etlcli.progress import Advance
from etlcli.store.arrow_parts import Stored, store

_MARKED_NUMBER = re.compile(r"[^\w\s]?\d+(([^\w\s]| |\\xa0)\d+)+[^\w\s]?")


class Seen(NamedTuple):
    """What some rows show of an undeclared column. JSON data."""

    fits: list[str] = TYPES
    reason: str = ""  # the value that left it no type but string
    marks: list[str] = []  # noqa: RUF012 - for missing, as they were spelt
    is_doubtful: bool = False  # whether that value is among numbers or times, or resembles one

    def and_then(self, later: "Seen") -> "Seen":
        fits = [name for name in self.fits if name in later.fits]
        marks, cause = sorted({*self.marks, *later.marks}), self if self.reason else later
        return Seen(fits, cause.reason, marks, cause.is_doubtful)

    @property
    def type_name(self) -> str:
        """A column of nothing but NA is text."""
        return "string" if self.marks and self.fits[0] == "null" else self.fits[0]


class Converted(NamedTuple):
    """JSON data."""

    parts: list[Stored]
    seen: dict[str, Seen]
    rewritten: dict[str, list[str]]  # the types that each column was read as, where that lost its spelling
    notes: list[str]


@dataclass(frozen=True)
class Converter:
    columns: Sequence[str]
    declared: Mapping[str, str]
    keys: Collection[str]  # columns whose values are told apart exactly
    seen: Mapping[str, Seen]  # so far
    null_values: Mapping[str, list[str]]
    notation: Notation

    def convert(self, file: RawFile, folder: str, block_bytes: int, threads: int, advance: Advance) -> Converted:
        names = [name for name in self.columns if name in file.types]
        inferred = [name for name in names if file.is_text and name not in self.declared]
        result, tally = Converted([], {name: self.seen[name] for name in inferred}, {}, []), Counter[str]()
        verbatim = [name for name in names if file.is_text and not self._may_be_float(name)]
        # A block starts from what the ones before it have shown by then, which only saves it work.
        blocks = file.blocks(names, verbatim, block_bytes, folder)
        work = (partial(self._part, file, read, dict(result.seen), folder) for read in blocks)
        for part, own_tally, seen, rewritten in _in_order(work, threads):
            result.parts.extend([part] if part else [])
            result.seen.update({name: result.seen[name].and_then(seen[name]) for name in inferred})
            for name, type_name in rewritten.items():
                result.rewritten[name] = sorted({*result.rewritten.get(name, ()), type_name})
            tally.update(own_tally)
            advance(part.rows if part else 0)
        return result._replace(notes=file.reviewed(tally))

    def _may_be_float(self, name: str) -> bool:
        if name in self.declared:
            return pa.types.is_floating(dtypes.element(declared_type(self.declared[name])))
        return "float64" in self.seen[name].fits and name not in self.keys and name not in self.null_values

    def _part(
        self, file: RawFile, read: Callable[[], Block], seen: dict[str, Seen], folder: str
    ) -> tuple[Stored | None, Mapping[str, int], dict[str, Seen], dict[str, str]]:
        block, rewritten = read(), dict[str, str]()
        arrays = {x: self.typed(block, x, seen, rewritten) for x in block.columns} if file.is_text else block.columns
        return store(folder, block.rows, arrays) if block.rows else None, block.tally, seen, rewritten

    def typed(self, block: Block, name: str, seen: dict[str, Seen], rewritten: dict[str, str]) -> pa.Array:
        """An undeclared column's entries in `seen` and `rewritten` are brought up to date."""
        column = block.columns[name]
        text = column.values if pa.types.is_list(column.type) else column

        def found(fails: Callable[[pa.Array], bool]) -> tuple[str, str]:
            row = at = inference.first_failure(text, fails)
            if lists := from_arrow(column).lists:
                row = int(np.searchsorted(lists.offsets, at, "right")) - 1
            value = str(text[at].as_py())
            return block.place_of(row), repr(value if len(value) <= 60 else value[:57] + "...")

        if spellings := self.null_values.get(name):
            text = inference.without(text.cast(pa.string()), spellings)
        if type_name := self.declared.get(name):
            type_name = type_name.removeprefix("list<").removesuffix(">") if text is not column else type_name
            if (values := inference.parse(text, type_name, self.notation)) is None:
                place, value = found(lambda part: inference.parse(part, type_name, self.notation) is None)
                raise BadColumn(
                    f'{place}: column "{name}" holds {value}, which is not {type_name}; {_advice(value)}', name
                )
        else:
            before = seen[name]
            infer = partial(inference.infer, candidates=before.fits, is_key=name in self.keys, notation=self.notation)
            fits, values, is_verbatim, marks = infer(text)
            seen[name] = before.and_then(Seen(fits, "", marks))
            if fits in ([], ["string"]) and before.fits != fits:
                place, value = found(lambda part: infer(part).fits == fits)
                if not fits:
                    raise BadColumn(
                        f'{place}: column "{name}" holds {value}, but it was {_in_words(before.fits[0])} in the fit; '
                        f"{_advice(value)}, or to convert it, declare its type in input.types",
                        name,
                    )
                had_a_type = "null" not in before.fits or any(infer(x).fits != fits for x in _ends(text))
                seen[name] = seen[name]._replace(
                    reason=f"it holds {value} at {place}; {_advice(value)}",
                    is_doubtful=had_a_type or bool(_MARKED_NUMBER.fullmatch(value[1:-1])),
                )
            if not is_verbatim:
                rewritten[name] = "null" if pa.types.is_null(values.type) else fits[0]
        return structs.with_elements(column, values) if pa.types.is_list(column.type) else values


def _ends(text: pa.Array) -> list[pa.Array]:
    return [(present := text.drop_null())[:1], present[-1:]]


def _advice(shown: str) -> str:
    if any(map(str.isdigit, shown)) and "#" not in shown:  # as in #DIV/0!
        return (
            "if that is a number or a time, see input.decimal, input.thousands and input.types, or mend it in Compute"
        )
    return "if that means missing, list it in input.null_values"


def _in_words(type_name: str) -> str:
    return "a time" if type_name in TIME_TYPES else "a boolean" if type_name == "bool" else "a plain integer"


def _in_order[T](work: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Takes on no more than it can soon start, unlike `pool.map`."""
    if threads == 1:
        yield from (each() for each in work)
        return
    waiting = deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for each in work:
            waiting.append(pool.submit(each))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class RawInput:
    """The raw files of one input. Those that are text share their columns' types."""

    def __init__(self, raw_files: Sequence[RawFile], options: InputOptions) -> None:
        self.files = {file.origin: file for file in raw_files}
        texts = [file for file in raw_files if file.is_text]
        names = list(dict.fromkeys(name for file in texts for name in file.types))
        self._notation = Notation(options.decimal, options.thousands)
        nulls = options.null_values if isinstance(options.null_values, dict) else {"*": options.null_values}
        self._null_values = {k: v for k, v in by_column(nulls, names, "null_values", strict=False).items() if v}
        self.seen = dict.fromkeys(names, Seen())
        for name in {name for file in texts for name in file.quoted}:
            self.seen[name] = Seen(["null", *TIME_TYPES, "string"], "its values are in quotes; see input.types")

    def missing_marks(self) -> dict[str, list[str]]:
        """By column, the texts that are read as missing."""
        blank = {name: [""] for file in self.files.values() if file.reads_empty_as_missing for name in file.types}
        return blank | {name: [*blank.get(name, ()), *marks] for name, marks in self._null_values.items()}

    def expect(self, name: str, fitted: pa.DataType) -> bool:
        """Narrows the column to what can be read as its type in the fit. False if it has to be declared instead."""
        if pa.types.is_integer(fitted):
            self.seen[name] = Seen(["int64", "uint64", "float64"])
        elif dtypes.is_time(fitted):
            self.seen[name] = Seen(TIME_TYPES)
        return pa.types.is_integer(fitted) or dtypes.is_time(fitted)

    def converter(self, columns: Sequence[str], declared: Mapping[str, str], keys: Collection[str]) -> Converter:
        return Converter(columns, declared, keys, dict(self.seen), self._null_values, self._notation)

    def sampled(self, columns: Sequence[str], declared: Mapping[str, str], keys: Collection[str]) -> dict[str, Seen]:
        """With what the top of the first file shows of those columns, if they are undeclared."""
        seen, converter = dict(self.seen), self.converter(columns, declared, keys)
        if block := next(filter(None, (file.sample() for file in self.files.values())), None):
            for name in (name for name in columns if name in block.columns and name not in declared):
                converter.typed(block, name, seen, {})
        return seen

    def stale(self, converted: Mapping[str, Converted], keys: Collection[str]) -> list[str]:
        """Takes in what the files showed. Returns those to parse again, as they lost a spelling that now matters."""
        for path, file in converted.items():
            for name, found in file.seen.items():
                before, self.seen[name] = self.seen[name], self.seen[name].and_then(Seen(*found))
                if not self.seen[name].fits:
                    raise BadColumn(f'{path}: column "{name}" mixes {before.fits[0]} and {Seen(*found).fits[0]}', name)
        for name in {name for file in converted.values() for name in file.seen}:
            self._settle(name, name in keys, next(path for path, file in converted.items() if name in file.seen))
        return [
            path
            for path, file in converted.items()
            if not all(_widens(x, self.seen[name].type_name) for name, types in file.rewritten.items() for x in types)
        ]

    def _settle(self, name: str, is_key: bool, path: str) -> None:
        seen = self.seen[name]
        kind = seen.type_name.partition(":")[0]
        rivals = [x for x in seen.fits if x in LAYOUT_TYPES and x.startswith(f"{kind}:")]
        if len(rivals) > 1 and not (is_key and "string" in seen.fits):
            raise BadColumn(
                f'{path}: the dates in column "{name}" can be read in several ways; declare it in input.types as '
                f"{' or '.join(map(repr, rivals))}",
                name,
            )
        if len(rivals) > 1 or seen.type_name == "string":
            self.seen[name] = seen._replace(fits=["string"], marks=[])

    def type_of(self, path: str, name: str, seen: Mapping[str, Seen] | None = None) -> pa.DataType:
        file = self.files[path]
        if not file.is_text or not dtypes.is_computable(file.types[name]):
            return file.types[name]
        return dtypes.with_element(file.types[name], declared_type((seen or self.seen)[name].type_name))

    def notes_on(self, columns: Sequence[str], keys: Collection[str]) -> list[str]:
        marked, notes = dict[str, list[str]](), []
        for name, seen in ((name, self.seen[name]) for name in columns if name in self.seen):
            if seen.marks:
                marked.setdefault(", ".join(seen.marks), []).append(f'"{name}"')
            if seen.is_doubtful and name not in keys:
                notes.append(f'Read "{name}" as text: {seen.reason}.')
        return [f"Read {marks} as missing in {', '.join(names)}." for marks, names in marked.items()] + notes


def _widens(written: str, final: str) -> bool:
    if written == final or final == "string":
        return written == final
    return written == "null" or (final not in LAYOUT_TYPES and written not in LAYOUT_TYPES)
