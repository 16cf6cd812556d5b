"""An update holds what differs between two exports. `write.py` makes one, and `apply.py` applies it.

This is a stored format. An update is a folder whose `shardwise.json` is that of the newer export, except that `files`
lists the update's own, and that it has the key `update`: `version`, the `base_step`, a checksum of the older export as
`base`, and the `checksums` of the update's files. A file of the newer export that has not changed is left out. Any
other is stored as follows.

| The export's file       | In the update              | Which has                                                     |
|-------------------------|----------------------------|---------------------------------------------------------------|
| `table-<n>.safetensors` | `table-<n>.parquet`        | `row` and `value`: each changed row's number, and its bytes   |
| `ids-<n>.arrow`         | `ids-<n>.changes.arrow`    | the ids whose row has changed, with row 0 for one that left   |
| the model's code        | the same name              | the whole text, so that it can be read before it is run       |
| any other               | its name and `.xor.zst`    | its bytes XOR those of the older file, compressed with zstd   |

Tables and their ids are matched by the table's name, and the other files by their own.
"""

import json
from collections.abc import Mapping

import numpy as np
import xxhash

from orchestrator.job.schema import Job
from orchestrator.serving.export import stored_form

VERSION = 1


def identity_of(checksums: Mapping[str, str]) -> str:
    """One checksum for a whole export, from those of its files."""
    return xxhash.xxh3_128_hexdigest(json.dumps(checksums, sort_keys=True).encode())


def rows_name(table_file: str) -> str:
    return f"{table_file.removesuffix('.safetensors')}.parquet"


def ids_name(vocabulary_file: str) -> str:
    return f"{vocabulary_file.removesuffix('.arrow')}.changes.arrow"


def xor_name(file: str) -> str:
    return f"{file}.xor.zst"


def is_code(file: str) -> bool:
    return file.endswith(".py")


def comparable_rows(table: str, old: Job, new: Job, bits: int | None) -> int:
    """The number of a table's first rows that the older export has too, and in the same form."""
    if table not in old.tables or old.dim_of(table) != new.dim_of(table):
        return 0
    has_same_dtype = stored_form(old, table, bits)[0] == stored_form(new, table, bits)[0]
    return min(old.rows_of(table), new.rows_of(table)) * has_same_dtype


def xor(content: bytes, older: bytes | memoryview) -> bytes:
    """The result is as long as `content`. Doing this twice gives `content` back."""
    found = np.frombuffer(content, np.uint8).copy()
    shared = min(len(content), len(older))
    found[:shared] ^= np.frombuffer(older, np.uint8)[:shared]
    return found.tobytes()
