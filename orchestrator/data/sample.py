"""What a sample of the training data says about each table's load."""

import math
from dataclasses import replace

import numpy as np

from orchestrator.data.decode import Skipped, decode
from orchestrator.data.order import SampleOrder
from orchestrator.data.pieces import sample_pieces
from orchestrator.data.sources import Sources, estimated_rows
from orchestrator.job.schema import Job
from planner.specs import TableSpec, Workload

_ROWS = 2**15
_LOAD_RANGES = 64
_READ_AHEAD_BYTES = 2**25


def with_estimated_rows(job: Job, train: Sources) -> Job:
    """Sizes for the exact tables that leave theirs out, for until their ids have been counted."""
    if all(table.rows for table in job.tables.values()):
        return job
    layout, skipped = train.layout, Skipped(train.layout.skip_bad_rows)
    pieces = [decode(piece, layout, skipped)[1] for piece in sample_pieces(train.files, layout.columns, _ROWS)]
    scale = estimated_rows(train.files) / max(sum(len(piece[0].offsets) - 1 for piece in pieces), 1)
    seen = {table: [np.empty(0, np.uint32)] for table in layout.exact_tables}
    for column, bags in ((column, piece[n]) for piece in pieces for n, column in enumerate(layout.id_columns)):
        seen.get(column.table, []).append(bags.rows)
    return job.with_rows({table: 1 + distinct_in_all(np.concatenate(rows), scale) for table, rows in seen.items()})


def distinct_in_all(sample: np.ndarray, scale: float) -> int:
    """In data `scale` times as large as the sample. Distinct ids grow as a power of the ids drawn."""
    half, whole = (max(len(np.unique(some)), 1) for some in (sample[::2], sample))
    return round(whole * max(scale, 1) ** min(math.log2(whole / half), 1))


def measured(workload: Workload, job: Job, train: Sources) -> Workload:
    """`workload` with ids a sample, distinct rows a batch and skew from the data. The same data gives the same."""
    layout, skipped = train.layout, Skipped(train.layout.skip_bad_rows)
    pieces = [decode(piece, layout, skipped)[1] for piece in sample_pieces(train.files, layout.columns, _ROWS)]
    if not (samples := sum(len(piece[0].offsets) - 1 for piece in pieces)):
        return workload
    # A random place for each sample, so that the first ones make a batch as shuffling would.
    places = np.random.default_rng(0).permutation(samples) if job.data.shuffle else np.arange(samples)
    numbers = {column: number for number, column in enumerate(job.columns)}
    tables = []
    for table in workload.tables:
        columns = [[piece[numbers[column]] for piece in pieces] for column in job.columns_of(table.name)]
        rows = np.concatenate([bags.rows for column in columns for bags in column]).astype(np.int64)
        owners = np.concatenate([np.repeat(places, np.concatenate([np.diff(b.offsets) for b in c])) for c in columns])
        stated = job.tables[table.name].ids_per_sample
        tables.append(_with_load(table, rows, owners, samples, workload.global_batch, stated))
    workload = replace(workload, tables=tuple(tables))
    return replace(workload, read_ahead_steps=read_ahead_steps(workload, estimated_rows(train.files)))


def _with_load(
    table: TableSpec, rows: np.ndarray, owners: np.ndarray, samples: int, batch: int, stated: float | None
) -> TableSpec:
    ids_per_sample = len(rows) / samples if stated is None else stated
    if not len(rows):
        return replace(table, ids_per_sample=ids_per_sample)
    seen = min(batch, samples)
    half, whole = (max(len(np.unique(rows[owners < count])), 1) for count in (seen // 2, seen))
    # Distinct ids grow as a power of the ids drawn, which carries a small sample to a large batch.
    drawn = batch * ids_per_sample / (seen * len(rows) / samples)
    growth = min(math.log2(whole / half), 1)
    distinct = min(whole * drawn**growth, table.rows, batch * ids_per_sample)
    ranges = min(_LOAD_RANGES, table.rows)
    load = np.bincount(rows * ranges // table.rows, minlength=ranges) / len(rows)
    return replace(
        table, ids_per_sample=ids_per_sample, distinct_per_batch=distinct, load=tuple(load.tolist()), growth=growth
    )


def read_ahead_steps(workload: Workload, rows: int) -> int:
    values = workload.input_floats + sum(table.ids_per_sample + table.bags_per_sample for table in workload.tables)
    fitting_steps = int(_READ_AHEAD_BYTES // (4 * workload.global_batch * values))
    return max(1, min(SampleOrder(range(rows), workload.global_batch).run_length, fitting_steps))
