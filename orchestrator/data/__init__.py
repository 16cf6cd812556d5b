"""Reads the user's data files, and turns them into each worker's batches.

By default the files are decoded once, before the first step, into a cache of records that can be read at any row.
`prepare/data_cache.py` drives steps 2 to 4 below, and `worker/inputs.py` drives 5 and 6. Streamed data shares steps 2
and 3 and the form of the records, and `stream/__init__.py` describes the rest.

How a file becomes a batch
--------------------------

1. `sources.open_sources` finds the files (`search.py`). `describe.py` tells Parquet from text, and checks that they
   have the columns that the job reads (`layout.py`). For a text file, `file_start.py` detects the compression and the
   encoding, and `dialect.py` the separator and the header.
   The files are cut into *spans* (a row group, or a range of bytes), and consecutive spans are grouped into *stripes*.
   One task decodes one stripe.
2. `pieces.read_pieces` reads spans as *pieces*, which are Arrow record batches of bounded size. It calls the reader for
   the format: `parquet.py`, `text.py` (CSV and TSV) or `json_lines.py`.
3. `decode.py` filters a piece (`filters.py`), checks it, and converts it to floats and to *bags*: the embedding rows
   that each sample looks up. `columns.py` converts each column. Ids are normalized by `ids.py`, and then hashed
   (`hashing.py`), taken as row numbers, or looked up in a vocabulary (`vocabulary.py`, which `id_counts.py` and
   `vocabulary_update.py` build beforehand).
4. `cache.write_stripe` packs each sample into a *record* (`records.py`), and writes the records to *segment* files in
   the run folder. A `dataset.Dataset` lists the segments, and so gives each sample a global row number.
5. `order.SampleOrder` computes which rows a step trains on, and which of them each worker takes. With `data.group`,
   `order.GroupOrder` does, from the groups that `groups.py` has found in step 4.
6. `cached_batches.read_batches` fetches those records. `batches.Unpacker` standardizes or buckets the dense values
   (`statistics.py`), and builds a `Batch`.

Where a new file format goes
----------------------------

Apart from the places below, all code sees a binary file only as a `DataFile` without a `dialect`, whose `groups` list
its row groups: the parts that can be read by themselves, such as ORC's stripes. A format without such parts has one.
So the cache, streaming, scoring and `shardwise init` need no change.

1. Write a module beside `parquet.py` that yields some row groups as Arrow record batches of bounded size.
2. In `Describer.describe` (`describe.py`), recognize the format by its first bytes, as is done for Parquet. Check that
   the wanted columns exist, and return the file's `groups` and its Arrow schema. Parquet is the only binary format so
   far, so add a field to `DataFile` (`data_file.py`) that tells the two apart.
3. In `read_pieces` (`pieces.py`), branch on that field to a function like `_parquet_pieces`.
4. For `data.follow`, let `_ending_of` (`stream/arrivals.py`) tell a whole file from one that is still being written.

Then name the format in the error in `decode_start` (`file_start.py`) and in `FILES` (`cli/options.py`), and
test it in `tests/test_readers.py` and `tests/test_stream.py`.

A new text format is detected in `dialect.sniff` and parsed from `pieces._text_pieces` instead. If its rows name their
own columns, as those of JSON Lines do, also follow the uses of `Dialect.json_keys`. A table
format that keeps a log over Parquet files, such as Delta, goes into `table_formats.py` and `search._Search`.

The other modules
-----------------

- Values: `rules.py`, `cells.py`, `lists.py`, `arrays.py`, `arrow_types.py`, and for Python input `python_values.py`
  and `python_rows.py`.
- Files: `files.py`, `ranged_file.py`, `listing.py`, `partitions.py` for `key=value` folders, and `escapes.py`
  for quotes in CSV.
- `sample.py` estimates each table's load for the planner, and `dense_widths.py` finds the dense columns of vectors.
- `draft_sample.py`, `guess.py`, `distributions.py` and `holdout.py` serve `shardwise init`.
- `vectors.py` reads and writes embedding rows by id.
"""
