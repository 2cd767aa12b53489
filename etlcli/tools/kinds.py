"""Tells from a column's name and values what it is to a model."""

import re
from enum import Enum, auto
from statistics import median
from unicodedata import normalize

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.times import epoch_unit
from etlcli.stats.description import Described
from etlcli.tools.inspecting import InspectedColumn

TARGET_NAMES = [
    "label", "target", "click", "clicked", "is_click", "is_clicked", "rating", "liked", "converted", "purchased", "y",
]  # fmt: skip
ENTITIES = {
    "user": {"user", "uid", "customer", "visitor", "member", "account"},
    "session": {"session", "sid", "visit"},
    "item": {"item", "iid", "product", "movie", "sku", "asin", "article", "video", "track", "song", "book"},
}

_ID_WORDS = {"id", "ids", "key", "uuid", "guid", "ip", "hash"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "day", "hour", "at", "created", "updated", "epoch"}
_CATEGORY_WORDS = {
    "type", "category", "cat", "class", "code", "zip", "zipcode", "postcode", "pos", "position", "gender", "sex",
    "country", "region", "city", "status", "brand", "group", "hour", "weekday", "month", "version", "level",
}  # fmt: skip
_NUMBER_WORDS = {
    "count", "cnt", "num", "n", "total", "price", "amount", "cost", "revenue", "age", "duration", "dwell", "score",
    "rating", "length", "size", "quantity", "qty", "views", "clicks", "seconds", "ms", "days", "timeframe", "year",
}  # fmt: skip
_DRESSED_NUMBER = re.compile(
    r"(?:[^\w\s]{0,2} ?)\d[\d.,' \u00a0\u202f]*(?:[eE][-+]\d+)?(?: [^\W\d]{1,4}| ?[^\w\s]{1,2})?"
)
_CODE = re.compile(r"0\d+|\d{16,}|\d+(\.\d+)*\.\d\d?(\.\d+)+|\d+(\.\d+)+\.\d\d?")
_THOUSANDS = re.compile(r"\d{1,3}([, ]\d{3})*")
_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}")
_TIME_LAYOUTS = {
    "date:%Y%m%d": r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "timestamp:%y%m%d%H": r"\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])",
    "timestamp:%Y%m%d%H": r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])",
}
_FEW = 1000


class Kind(Enum):
    ID = auto()
    CATEGORY = auto()
    COUNT = auto()  # with a long tail
    NUMBER = auto()
    TIME = auto()
    EMBEDDING = auto()
    PROSE = auto()
    EMPTY = auto()
    UNUSABLE = auto()


def words_of(name: str) -> list[str]:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    stems = "|".join(word for words in ENTITIES.values() for word in words)
    return [part for word in words for part in re.sub(f"^({stems})(id)$", r"\1 \2", word.lower()).split()]


def entity_of(name: str) -> str | None:
    """Whom the column names, if it is the id of a user, an item or a session."""
    words = set(words_of(name)) - {"id"}
    return next((entity for entity, names in ENTITIES.items() if len(words) == 1 and words <= names), None)


def kind_of(column: InspectedColumn) -> Kind:
    """Raises EtlError for text that is mostly numbers or dates, as it is of no use as a category."""
    values, dtype, words = column.values, column.field.element, words_of(column.field.name)
    if values is None or not values.count:
        return Kind.UNUSABLE if values is None else Kind.EMPTY
    is_named_id = bool(set(words[-1:]) & _ID_WORDS or entity_of(column.field.name))
    if dtypes.is_time(dtype) or (not is_named_id and (time_unit(column) or time_layout(column))):
        return Kind.TIME
    if dtypes.is_text(dtype):
        return _kind_of_text(column, values, is_named_id, bool(set(words) & _CATEGORY_WORDS))
    if pa.types.is_boolean(dtype):
        return Kind.CATEGORY
    if (
        column.is_from_text
        and not column.declared
        and set(words) & {"date", "day", "time", "timestamp", "at"}
        and (30_000 < (values.min or 0) <= (values.max or 0) < 55_000)
    ):
        raise EtlError(
            f'column "{column.field.name}" holds {values.max:g}, which may be a spreadsheet\'s number for a date; '
            "declare it in input.types as timestamp:serial if so, or else as float64"
        )
    are_whole = all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in values.examples)
    if is_named_id and are_whole:
        if pa.types.is_floating(dtype) and (values.max or 0) >= 1e15:
            raise EtlError(
                f'the ids in column "{column.field.name}" are floats, such as {values.max:g}, and so have lost digits, '
                "as a spreadsheet leaves them; export them as text, or declare the column a string in input.types"
            )
        return Kind.ID
    lengths = column.lengths
    if lengths and pa.types.is_floating(dtype) and lengths.min == lengths.max:
        return Kind.EMBEDDING
    has_tail = (values.skewness or 0) > 1 and values.min is not None and -5 <= values.min <= values.quantiles[50]
    as_number = Kind.COUNT if has_tail and values.distinct > 2 else Kind.NUMBER
    if not are_whole or set(words) & _NUMBER_WORDS or words[:1] + words[2:] == ["i"]:  # Criteo's I1, and its C1 below
        return as_number
    if set(words) & _CATEGORY_WORDS or words[:1] + words[2:] == ["c"]:
        return Kind.CATEGORY
    if pa.types.is_floating(dtype) or (as_number is Kind.COUNT and not lengths and _starts_small(values)):
        return as_number
    if values.distinct <= _FEW:
        return Kind.CATEGORY
    is_dense = 2 * values.distinct > (values.max or 0) - (values.min or 0) and (values.min or 0) >= 0
    has_favourites = bool(values.top) and values.top[0][1] > 8 * values.count / values.distinct
    return (
        Kind.ID
        if lengths or values.distinct == values.count or is_dense or has_favourites or (values.max or 0) > 1e7
        else as_number
    )


def _starts_small(values: Described) -> bool:
    """Of counts, the small ones are the commonest. Among codes and ids, a value's size says nothing."""
    common = [value for value, count in values.top if count > 1]
    return bool(common) and median(common) <= max(10, values.quantiles[50] / 20)


def _kind_of_text(column: InspectedColumn, values: Described, is_named_id: bool, is_named_category: bool) -> Kind:
    examples = [x.strip() for x in values.examples]
    if separator_of(column):
        return Kind.CATEGORY
    if column.field.type_reason.startswith("it holds") and not is_named_id and not is_named_category:
        numbers = [x for x in examples if _DRESSED_NUMBER.fullmatch(x)]
        is_measure = (
            set(words_of(column.field.name)) & _NUMBER_WORDS or len(numbers) > 20 or not "".join(numbers).isdigit()
        )
        are_numbers = 2 * len(numbers) > len(examples) and is_measure and not any(map(_CODE.fullmatch, numbers))
        if are_numbers or 2 * sum(bool(_DATE.match(x)) for x in examples) > len(examples):
            raise EtlError(
                f'column "{column.field.name}" looks like {"numbers" if are_numbers else "dates"}, but '
                f"{column.field.type_reason}. Or else declare its type in input.types, which may be string"
            )
    if not is_named_id and 2 * sum(x.count(" ") > 1 for x in examples) > len(examples):
        return Kind.PROSE if values.distinct > max(values.count / 2, 50) else Kind.CATEGORY
    return Kind.ID if is_named_id or values.distinct > _FEW else Kind.CATEGORY


def separator_of(column: InspectedColumn) -> str | None:
    """Of text that spells a list: `a|b`, `1,2,3` or `[1, 2]`, whose separator is given as `[`."""
    if column.values is None or not (examples := column.values.examples) or column.field.type != pa.string():
        return None
    if all(x.startswith("[") and (x.endswith("]") or len(x) > 200) for x in examples):
        return "["
    if 10 * sum("|" in x and " | " not in x for x in examples) > len(examples):
        return "|"
    for mark in ",; ":
        if all(re.fullmatch(rf"\d+({mark}\d+)*{mark}?", x) for x in examples) and any(
            x.count(mark) > 1 for x in examples
        ):
            return None if all(map(_THOUSANDS.fullmatch, examples)) else mark
    return None


def time_unit(column: InspectedColumn) -> str | None:
    values = column.values
    if values is None or values.min is None or values.max is None or not dtypes.is_number(column.field.element):
        return None
    is_named = bool(set(words_of(column.field.name)) & _TIME_WORDS)
    return epoch_unit(values.min, values.max) if is_named or values.distinct > 50 else None


def time_layout(column: InspectedColumn) -> str | None:
    """The type that reads a text file's 20240131 as a date."""
    values = column.values
    if not (values and column.is_from_text and column.field.type == pa.int64()):
        return None
    if not set(words_of(column.field.name)) & _TIME_WORDS:
        return None
    texts = list(map(str, [*values.examples, values.min, values.max]))
    return next((name for name, form in _TIME_LAYOUTS.items() if all(re.fullmatch(form, x) for x in texts)), None)


def near_twins(column: InspectedColumn) -> tuple[str, str] | None:
    """Two values that differ only in spaces, letter case, a last point or Unicode form."""
    seen: dict[str, str] = {}
    for value in column.values.examples if column.values and dtypes.is_text(column.field.element) else ():
        if (other := seen.setdefault(normalize("NFKC", value).casefold().strip().rstrip("."), value)) != value:
            return other, value
    return None
