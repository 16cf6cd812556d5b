"""Read a job's data as training does, in this process and without a cache."""

import numpy as np
import pyarrow.parquet as pq
import xxhash

from orchestrator.cli.drafting import draft
from orchestrator.data.decode import Skipped, decode
from orchestrator.data.pieces import read_pieces
from orchestrator.data.sources import open_sources
from orchestrator.job.data import Text
from orchestrator.job.load import load_job

TABLE_ROWS = 10**9


def job_of(path, ids=("user",), version=2, **data):
    """A job whose dense values are not transformed, so that they can be compared with the file's."""
    return load_job(
        {
            "data": {"train": str(path), "label": "label", "dense_transform": "none"} | data,
            "tables": {name: {"rows": TABLE_ROWS} for name in ids},
            "behavior_version": version,
        }
    )


def decoded(path, ids=("user",), version=2, **data):
    """Each float column's values and each id column's bags, by name."""
    sources = open_sources(job_of(path, ids, version, **data), "train")
    layout = sources.layout
    skipped = Skipped(layout.skip_bad_rows)
    columns = {name: [] for name in [*layout.float_columns, *ids]}
    for stripe in sources.stripes:
        for piece in read_pieces(stripe, layout.columns):
            floats, bags = decode(piece, layout, skipped)
            for name, values in zip(layout.float_columns, floats, strict=True):
                columns[name] += values.tolist()
            for name, own in zip(ids, bags, strict=True):
                columns[name] += [bag.tolist() for bag in np.split(own.rows, own.offsets[1:])[:-1]]
    return columns


def bags_of(*cells):
    """The table rows of cells that are each an id's text, a list of them, or None."""
    lists = [[] if cell is None else [cell] if isinstance(cell, str) else cell for cell in cells]
    return [[xxhash.xxh64_intdigest(text.encode()) % TABLE_ROWS for text in one] for one in lists]


def drafted(path):
    """The job that `init` writes for the data."""
    file = path.with_name("drafted.yaml")
    file.write_text(draft(str(path), file, {"name": "label"}, Text())[0])
    return load_job(file)


def write_parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
