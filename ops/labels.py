"""Ops that make labels for training and evaluating, and leave requests as they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.analysis import lineage, origins, value_operands
from etlcli.expr.functions import aggregates, basic, lists, sampling
from etlcli.expr.nodes import (
    Across,
    Coalesce,
    Constant,
    Expr,
    Grouping,
    Input,
    Take,
    Unfitted,
    Whole,
    apply,
    call,
    walk_by,
)
from etlcli.expr.values import Value, elements_of
from etlcli.fields import Field, Lengths, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, each, features_in, parameter, pending, picked
from etlcli.ops.keys import all_present, fetched, key_columns, position_in
from etlcli.ops.lists import as_list
from etlcli.ops.settings import Seed
from etlcli.ops.summary import Summary, with_keys
from etlcli.ops.windows import Sampled
from etlcli.stats.counts import Counts
from etlcli.stats.key_file import KEYS, MISSING_ID

__all__ = ["NegativeSample", "NextItem"]


def _absent(label: Field) -> Feature:
    """No input has this column, so the output goes without the target."""
    return Feature(label, Input(f"{label.name}, which requests do not have"))


class NextItem(Op):
    """Hold out each sequence's last item as its label. When serving, the lists stay whole and there is no label.

    Every selected list loses its last element, and other columns pass through. An output that holds the last event some
    other way, such as a list that went round this op or a `last` or `count` of the same Groupby, is refused.
    """

    item: str | None = parameter(
        "The list that gives the label; by default the only one, or the one tagged `item`.", None
    )
    label: str = parameter("The label's name. It is tagged `target`.", "next_item")

    example = Example("", {"items": [[3, 4, 5], [6]]}, {"items": [[3, 4], []], "next_item": [5, 6]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        sequences = {x.field.name: x for x in features_in(groups) if x.field.is_list or x.field.name == self.item}
        source, items = as_list(*sequences[self._item(sequences)])
        if padded := [field.name for field, _ in sequences.values() if field.lengths.padded]:
            raise EtlError(f'would take the padding of "{padded[0]}" for its last item; put it before ListSlice')
        label = (
            replace(source, name=self.label, type=source.element, lengths=Lengths())
            .untagged(Tag.LIST)
            .tagged([Tag.TARGET])
        )
        last = apply(lists.element_at, items, -1)
        label, last = (label, Coalesce(last, 0)) if label.cardinality else (replace(label, nullable=True), last)
        if context.role == "serve":
            return [*groups, [_absent(label)]]
        cut = {name: apply(lists.sliced, as_list(*x).expr, 0, -1) for name, x in sequences.items()}
        groupings = [rows for rows in lineage(context.rows) if isinstance(rows, Grouping)][:1]
        whole = {x for _, x in sequences.values()}
        context.guard(lambda outputs, targets: _refuse_leaks(outputs, {*cut.values()}, {last, *whole}, groupings))

        def shortened(field: Field, x: Expr) -> Feature:
            if field.name not in cut:
                return Feature(field, x)
            # The longest stays, as requests keep all their elements.
            lengths = field.lengths._replace(min=max(field.lengths.min - 1, 0))
            return Feature(replace(as_list(field, x).field, lengths=lengths), cut[field.name])

        return [*each(groups, shortened), [Feature(label, last)]]

    def _item(self, sequences: dict[str, Feature]) -> str:
        names = [self.item] if self.item else list(sequences)
        if len(names) > 1:
            names = [name for name in names if Tag.ITEM in sequences[name].field.tags]
            names = [name for name in names if Tag.ID in sequences[name].field.tags] or names
        if len(names) != 1 or names[0] not in sequences:
            raise EtlError(f"needs `item` to name one of its list columns; there are {', '.join(sequences) or 'none'}")
        return names[0]


def _refuse_leaks(outputs: Sequence[Feature], cut: set[Expr], leaking: set[Expr], groupings: list[Grouping]) -> None:
    def holds_last_event(node: Expr) -> bool:
        if not (isinstance(node, Across) and node.grouping in groupings):
            return node in leaking
        return node.function is not aggregates.any_value and not node.name.startswith("first of")

    def inner(node: Expr) -> list[Expr]:
        return [] if isinstance(node, Across) else value_operands(node)

    for field, x in outputs:
        if Tag.TARGET not in field.tags and any(map(holds_last_event, walk_by([x], inner, cut))):
            raise EtlError(
                f'holds out the last event, but the output "{field.name}" would still show it; pass its list through '
                "this op and compute from that, as with len(x) or list_avg(x), or tag it as a target"
            )


class NegativeSample(Op):
    """After each row, add copies of it with items that its user never had, and a label of 0. Requests get none.

    Items are drawn, with replacement, from those of the fit, less the user's own in the fit and in this input. A draw
    depends on the seed and the row's position alone. Other targets are missing in the copies. Item features must come
    after it, since the copies would keep those of the real item; so that is refused.
    """

    user: str = parameter("The column of users. A row without one avoids only its own item.")
    item: str = parameter("The column of items.")
    n: Annotated[int, pydantic.Field(ge=1, le=10_000)] = parameter("Negatives for each row.", 1)
    strategy: Literal["uniform", "popularity"] = parameter("How likely each item is.", "uniform")
    power: Annotated[float, pydantic.Field(ge=0, le=1)] = parameter(
        "Popularity is the item's count to this power.", 1.0
    )
    seed: Seed = parameter("Of the draws.", 0)
    label: str = parameter(
        "A selected column to set to 0 in the copies, or else a new int8 one that is 1 in real rows.", "label"
    )

    example = Example(
        "user: user, item: item",
        {"user": ["u", "v"], "item": ["a", "b"]},
        {"user": ["u", "u", "v", "v"], "item": ["a", "b", "b", "a"], "label": [1, 0, 1, 0]},
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        selected = {feature.field.name: feature for feature in features_in(groups)}
        if self.item not in selected:
            raise EtlError(f'replaces "{self.item}", so that must be among its columns')
        user, item = key_columns([context.column(self.user), selected[self.item]])
        new_label = Field(self.label, pa.int8(), False, (Tag.TARGET, "binary"))
        drawn = self._drawn(user, item, context)
        if context.role == "serve":
            return groups if self.label in selected else [*groups, [_absent(new_label)]]
        counts = Constant(self.n + 1, np.dtype("int64"), context.rows)
        rows = Sampled(context.rows, apply(basic.repeated_rows, counts), self.n + 1)
        is_real = apply(sampling.is_own, Constant(False, np.dtype(bool), rows), self.n)
        storage = dtypes.number_storage(item.field.type)
        items = apply(sampling.interleaved, item.expr, drawn.cast(storage) if storage else drawn, self.n, rows=rows)

        def sampled(field: Field, x: Expr) -> Feature:
            if field.name == self.item:
                return Feature(field, items)
            if field.name == self.label:
                zero = Constant(0, dtypes.storage(field.require_single().require_numeric().type), rows)
                return Feature(field.tagged([Tag.TARGET]), apply(basic.choose, is_real, x, zero))
            if Tag.TARGET in field.tags:
                return Feature(replace(field, nullable=True), apply(basic.keep_where, x, is_real))
            return Feature(field, x)

        stale = {x for field, x in selected.values() if field.name != self.item and Tag.ITEM in field.tags} | {
            item.expr
        }
        context.guard(lambda outputs, targets: _refuse_stale(outputs, rows, stale, origins([item.expr])))
        copies = each(picked(groups, context, rows), sampled)
        return copies if self.label in selected else [*copies, [Feature(new_label, is_real.cast("int8"))]]

    def _drawn(self, user: Feature, item: Feature, context: Context) -> Expr:
        """The items, `n` rows for each row."""
        if item.field.vocabulary:  # The id of a missing key stands for no item.
            is_item = call("not_equal", item.expr, MISSING_ID + item.field.id_offset)
            item = Feature(item.field, apply(basic.keep_where, item.expr, is_item))
        items = context.learn("items", Counts(item.field.type, 0, 0, None), [item])
        number = position_in(items, item.expr)
        rows, there = with_keys(context.rows, [user])
        summary = Summary(context, "history", rows, [there(user)], whole_groups=True)
        had = summary.whole("items", sampling.distinct, there(Feature(item.field, number)).expr)
        history = summary.stored({"items": Feature(Field("items", pa.list_(pa.int32())), had)})
        if waiting := pending([items, history], [item.expr, user.expr]):
            return waiting
        assert not isinstance(items, Unfitted)
        present = all_present([user])

        def by_user(name: str) -> Grouping:
            return Grouping(
                context.rows, (user.expr,), f"{context.name}/{name}", context.subject, alone=present and ~present
            )

        earlier = None
        if not context.is_fit_input:  # Only each user's first row carries that list.
            is_first = Across(by_user("firsts"), "is first", sampling.is_first, ())
            earlier = fetched(history, call("where", is_first, position_in(history, user.expr), -1), "items")
        line = Whole(items, "count", sampling.line, (self.power,)) if self.strategy == "popularity" else None
        arguments = (
            number,
            earlier,
            apply(basic.mixed, context.position(), self.seed),
            line,
            items.size,
            self.n,
            "NegativeSample",
        )
        numbers = Across(by_user("draws"), "draws", sampling.draws, arguments, width=8 * self.n)
        return fetched(items, elements_of(Value(pa.list_(pa.int32()), numbers))[0].expr, KEYS)


def _refuse_stale(outputs: Sequence[Feature], rows: Sampled, stale: set[Expr], of_item: set[Expr]) -> None:
    def inner(node: Expr) -> list[Expr]:
        return [] if isinstance(node, Across) or getattr(node, "rows", None) is rows else value_operands(node)

    def depends_on_item(x: Expr) -> bool:
        earlier = walk_by([x], lambda node: [] if isinstance(node, Across) else value_operands(node))
        return any(node in stale or node in of_item for node in earlier)

    for field, x in outputs:
        copied = (node.operand for node in walk_by([x], inner) if isinstance(node, Take) and node.rows is rows)
        if Tag.TARGET not in field.tags and any(map(depends_on_item, copied)):
            raise EtlError(f'would give negatives the real item\'s "{field.name}"; compute or join that after this op')
