"""The shapes of data, each with its workflow."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_numpy
from etlcli.backends.column import Array
from etlcli.errors import EtlError
from etlcli.fields import Field, Lengths, Tag
from etlcli.generate.draws import coin_flips, effect, key_column, power_law, scrambled

CRITEO_TERABYTE_SIZES = [
    227605432, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 130229467, 3067956, 405282, 10,
    2209, 11938, 155, 4, 976, 14, 292775614, 40790948, 187188510, 590152, 12973, 108, 36,
]  # fmt: skip

_MOST_VALUES_PER_ROW = 100_000
_EPOCH = 1_700_000_000


@dataclass(frozen=True)
class Shape(ABC):
    alpha: float
    text_keys: bool

    @property
    def values_per_row(self) -> int:
        return 8

    @abstractmethod
    def block(self, rng: np.random.Generator, first_row: int, rows: int) -> dict[str, pa.Array]: ...

    @abstractmethod
    def workflow(self) -> str: ...

    def _keys(self, ranks: Array, salt: int, size: int, valid: Array = None, lengths: Array = None) -> pa.Array:
        return key_column(scrambled(ranks, salt, size), self.text_keys, valid, lengths)


@dataclass(frozen=True)
class ClickLog(Shape):
    """Labels, counts I1.. and keys C1.., as Criteo's logs have."""

    slot_sizes: list[int]
    multi_hot: list[int]
    dense: int
    labels: int
    with_nulls: bool
    as_ids: bool = False  # for a trainer: keys from 0, the commonest first, and logarithms for the counts
    fixed_lengths: bool = False

    @property
    def values_per_row(self) -> int:
        return self.labels + self.dense + sum(self.multi_hot)

    @property
    def _label_names(self) -> list[str]:
        return ["label"] if self.labels == 1 else [f"label{i + 1}" for i in range(self.labels)]

    def block(self, rng: np.random.Generator, first_row: int, rows: int) -> dict[str, pa.Array]:
        columns = {}
        scores = np.zeros((self.labels, rows), np.float32)

        def present(share_missing: float) -> Array:
            return rng.random(rows, np.float32) >= share_missing if self.with_nulls and share_missing else None

        for i in range(self.dense):
            normal = rng.standard_normal(rows, np.float32)
            counts = np.exp(1 + i % 4 + 1.5 * normal).astype(np.int32) - 1
            values = np.log1p(counts.clip(0), dtype=np.float32) if self.as_ids else counts
            columns[f"I{i + 1}"] = from_numpy(values, present(0.03 * (i % 13)))
            scores += 0.6 * effect(np.arange(self.labels), i)[:, None] * normal
        for i, (size, longest) in enumerate(zip(self.slot_sizes, self.multi_hot, strict=True)):
            lengths = rng.integers(longest if self.fixed_lengths else 1, longest + 1, rows) if longest > 1 else None
            ranks = power_law(rng, size, rows if lengths is None else int(lengths.sum()), self.alpha)
            if self.as_ids:
                columns[f"C{i + 1}"] = key_column(ranks.astype(np.uint32), False, None, lengths)
            else:
                columns[f"C{i + 1}"] = self._keys(ranks, i, size, present((0, 0.04, 0, 0.35, 0)[i % 5]), lengths)
            first_ranks = ranks if lengths is None else ranks[np.cumsum(lengths) - lengths]
            for label in range(self.labels):
                scores[label] += effect(first_ranks, i + 100_003 * label)
        logits = scores * (3 / np.sqrt(self.dense + len(self.slot_sizes))) - 2.5
        return {
            name: from_numpy(coin_flips(rng, row)) for name, row in zip(self._label_names, logits, strict=True)
        } | columns

    def id_fields(self) -> list[Field]:
        """Of its blocks `as_ids`."""
        labels = [Field(name, pa.int32(), False, (Tag.TARGET, "binary")) for name in self._label_names]
        dense = [Field(f"I{i + 1}", pa.float32(), False, (Tag.CONTINUOUS,)) for i in range(self.dense)]
        slots = [Field(f"C{i + 1}", pa.int32()).as_ids("int32", size) for i, size in enumerate(self.slot_sizes)]
        for i, longest in enumerate(self.multi_hot):
            if longest > 1:
                lengths = Lengths(longest if self.fixed_lengths else 1, longest)
                slots[i] = replace(slots[i], type=pa.list_(pa.int32()), lengths=lengths).tagged([Tag.LIST])
        return labels + dense + slots

    def workflow(self) -> str:
        nodes = {
            "label": f"columns: [{_span('label', self.labels) if self.labels > 1 else 'label'}]\n"
            "    tags: [target, binary]",
            "dense": f"columns: [{_span('I', self.dense)}]\n"
            "    ops: [FillMissing, Clip: {min_value: 0}, LogOp, Normalize]",
            "sparse": f"columns: [{_span('C', len(self.slot_sizes))}]\n    ops: [Categorify]",
        }
        used = [name for name, count in zip(nodes, (self.labels, self.dense, 1), strict=True) if count]
        return (
            "nodes:\n" + "".join(f"  {name}:\n    {nodes[name]}\n" for name in used) + f"output: [{', '.join(used)}]\n"
        )


def _span(prefix: str, count: int) -> str:
    return f"{prefix}1..{prefix}{count}" if count > 1 else f"{prefix}1"


_GENRES = [
    "Drama", "Comedy", "Thriller", "Romance", "Action", "Horror", "Documentary", "Crime", "Adventure", "Sci-Fi",
    "Children", "Animation", "Mystery", "Fantasy", "War", "Western", "Musical", "Film-Noir",
]  # fmt: skip


class Ratings(Shape):
    """Ratings with each movie's genres, at the size of MovieLens 25M."""

    USERS, MOVIES = 162_541, 62_423

    def block(self, rng: np.random.Generator, first_row: int, rows: int) -> dict[str, pa.Array]:
        users = power_law(rng, self.USERS, rows, self.alpha / 2)  # People differ less than movies do.
        movies = power_law(rng, self.MOVIES, rows, self.alpha)
        taste = 0.6 * effect(users, 0) + 0.9 * effect(movies, 1) + effect(users, 2) * effect(movies, 3)
        ratings = np.clip(np.round(2 * (3.5 + taste + 0.6 * rng.standard_normal(rows))) / 2, 0.5, 5).astype(np.float32)
        traits = scrambled(movies, 4, self.MOVIES).astype(np.int64)
        lengths = 1 + traits % 3
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        nth = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        genres = pa.array(_GENRES).take((np.repeat(traits // 3, lengths) + 5 * nth) % len(_GENRES))
        return {
            "userId": self._keys(users, 0, self.USERS),
            "movieId": self._keys(movies, 1, self.MOVIES),
            "genres": pa.ListArray.from_arrays(offsets.astype(np.int32), genres),
            "timestamp": from_numpy(_EPOCH + first_row + np.arange(rows)),
            "rating": from_numpy(ratings),
            "liked": from_numpy((ratings >= 4).astype(np.int32)),
        }

    def workflow(self) -> str:
        return """\
nodes:
  user: {columns: [userId], ops: [Categorify], tags: [user, id]}
  movie: {columns: [movieId], ops: [Categorify], tags: [item, id]}
  genres: {columns: [genres], ops: [Categorify], tags: [item]}
  time: {columns: [timestamp], ops: [Normalize], tags: [context]}
  rating: {columns: [rating], tags: [target, regression]}
  liked: {columns: [liked], tags: [target, binary]}
output: [user, movie, genres, time, rating, liked]
"""


class Sessions(Shape):
    """Shop events, one a row. Most clicks move to an item near the last, so the next item can be predicted."""

    ITEMS, CATEGORIES = 50_000, 300

    def block(self, rng: np.random.Generator, first_row: int, rows: int) -> dict[str, pa.Array]:
        row = np.arange(rows)
        opens = (rng.random(rows) < 0.2) | (row == 0)
        start = np.maximum.accumulate(row * opens)
        last_jump = np.maximum.accumulate(row * (opens | (rng.random(rows) < 0.25)))
        walked = np.cumsum(rng.integers(1, 4, rows))
        items = (power_law(rng, self.ITEMS, rows, self.alpha)[last_jump] + walked - walked[last_jump]) % self.ITEMS
        waited = np.cumsum(rng.integers(1, 120, rows))
        sessions = (first_row + start).astype(np.uint64)
        return {
            "session_id": key_column(sessions, self.text_keys),
            "time": from_numpy(_EPOCH + first_row + start + waited - waited[start]),
            "item_id": self._keys(items, 0, self.ITEMS),
            "category": self._keys(items // 8 % self.CATEGORIES, 1, self.CATEGORIES),
            "price": from_numpy(np.round(np.exp(3 + 2 * effect(items, 2)), 2)),
            "purchased": from_numpy(coin_flips(rng, 1.5 * effect(items, 3) - effect(items, 2) - 3)),
        }

    def workflow(self) -> str:
        return """\
nodes:
  session: {columns: [session_id], tags: [session, id]}
  time: {columns: [time], tags: [time]}
  item: {columns: [item_id], ops: [Categorify], tags: [item, id]}
  category: {columns: [category], ops: [Categorify], tags: [item]}
  price: {columns: [price], ops: [LogOp, Normalize], tags: [item]}
  label: {columns: [purchased], tags: [target, binary]}
output: [session, time, item, category, price, label]
"""


def choose_shape(
    preset: str | None,
    keys: str,
    alpha: float,
    slot_sizes: list[int] | None,
    multi_hot: list[int] | None,
    dense: int | None,
    labels: int | None,
) -> Shape:
    text_keys = keys == "string"
    if slot_sizes is None:
        if (multi_hot, dense, labels) != (None, None, None):
            raise EtlError("--multi-hot, --dense and --labels go with --slot-sizes")
        if preset in ("movielens", "sessions"):
            return (Ratings if preset == "movielens" else Sessions)(alpha, text_keys)
        return ClickLog(alpha, text_keys, CRITEO_TERABYTE_SIZES, [1] * 26, 13, 1, with_nulls=True)
    if preset:
        raise EtlError("give --preset or --slot-sizes, not both")
    multi_hot = multi_hot or [1] * len(slot_sizes)
    if len(multi_hot) != len(slot_sizes):
        raise EtlError(f"--multi-hot has {len(multi_hot)} lengths, but --slot-sizes has {len(slot_sizes)} slots")
    if max(slot_sizes) > 2**53 or sum(multi_hot) > _MOST_VALUES_PER_ROW:
        raise EtlError(f"a slot has at most 2^53 keys, and a row at most {_MOST_VALUES_PER_ROW:,} keys")
    dense, labels = 13 if dense is None else dense, 1 if labels is None else labels
    return ClickLog(alpha, text_keys, slot_sizes, multi_hot, dense, labels, with_nulls=False)
