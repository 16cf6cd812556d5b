"""Which columns `recommend` and `embed` read: those of a query, or those of an item."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from orchestrator.data.layout import Layout
from orchestrator.errors import UserError
from orchestrator.job.schema import Job
from orchestrator.serving.new_items import with_new_items

Side = Literal["item", "query"]


def check_finds_items(job: Job) -> None:
    if not job.task.finds_items:
        raise UserError("This model predicts labels. Use predict, or train one with task.type: retrieval or next_item.")


def check_has_raw_ids(job: Job) -> None:
    if job.tables[job.item_table].ids == "hash":
        raise UserError(
            f"tables.{job.item_table} has ids: hash, so the model does not know its items' ids. "
            f"Give the items to choose from as --catalogue, with the column {item_column_names(job)[0]}. "
            "Or train with ids: exact."
        )


def item_column_names(job: Job) -> list[str]:
    """A file of items has their ids in a column of the first of these names that it has."""
    check_finds_items(job)
    column = job.columns[job.task.item_column]
    return list(dict.fromkeys([column.source or job.task.item_column, column.table, "item"]))


def side_layout(job: Job, layout: Layout, side: Side, item_column: str | None = None) -> Layout:
    """`item_column` is the data column of the items' ids, if that is not the one of training."""
    check_finds_items(job)
    if side not in ("item", "query"):
        raise UserError(f"A side is item or query, and not {side!r:.60}.")
    features = job.task.item_features
    holding_items = job.task.item_column, job.task.seen
    id_columns = (with_new_items(one) if one.name in holding_items else one for one in layout.id_columns)
    layout = replace(layout, id_columns=tuple(id_columns))
    if side == "query":
        return layout.only(job.query_columns, set(job.data.dense) - set(features))
    items = layout.only(job.item_columns, features)
    first, *others = items.id_columns
    first = replace(first, holds="item", source=item_column or first.source)
    return replace(items, id_columns=(first, *others), event_columns=())


def catalogue_layout(job: Job, layout: Layout, has_columns: Callable[[Layout], bool]) -> Layout:
    """A catalogue has all features of its items, or none. With none, a row may list several, as training data does."""
    options = [side_layout(job, layout, "item", name) for name in item_column_names(job)]
    items = next((one for one in options if has_columns(one.only([job.task.item_column], ()))), options[0])
    features = [items.only([name] if name in job.columns else [], [name]) for name in job.task.item_features]
    if any(map(has_columns, features)):
        return items
    return replace(items.only([], ()), id_columns=(replace(items.id_columns[0], holds="ids"),))
