"""The records by which a manifest refers to files."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from planner.plan import Rows

FOLDER = "checkpoints"
_SAVED_KEY = rf"{FOLDER}/\d+-[0-9a-f]{{8}}/[\w-][\w.-]*"
#: The key of a vocabulary's file or of a list of followed files, which several checkpoints may share. It has the round
#: of streamed data that wrote the file, and its checksum.
SHARED_KEY = re.compile(rf"{FOLDER}/(?:ids|followed)/(?:(\d+)-)?[0-9a-f]{{16}}\.arrow")
#: Files of this size or more are written past the page cache, and a worker may load their rows in the same way.
LEAST_UNCACHED_BYTES = 2 * 2**20


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, populate_by_name=True)


class File(Record):
    """One file of a checkpoint."""

    #: Only keys of these forms are ever opened.
    key: Annotated[str, Field(pattern=f"^({_SAVED_KEY}|{SHARED_KEY.pattern})$")]
    bytes: int
    #: XXH3-64 of the whole file, in hexadecimal.
    checksum: str
    #: A rows file holds all the rows of each range, or only those that its tensor `<table>.rows` lists.
    ranges: tuple[Rows, ...] = ()

    @property
    def folder(self) -> str:
        return self.key.rpartition("/")[0]


class IdLayer(Record):
    """Some entries of a vocabulary, with a file for each equal range of the ids' hashes. See `data/vocabulary.py`."""

    files: tuple[File, ...]
    entries: int


class IdMapping(Record):
    """The vocabulary of a table with `ids: exact`."""

    #: The oldest layer comes first. An id's entry in a later one replaces those before it.
    layers: tuple[IdLayer, ...] = ()
    #: The number of ids that have a row. Their rows are 1 to this.
    ids: int = 0
    #: The number of times that it has been updated, also in earlier runs. An entry names the last that saw its id.
    updates: int = 0

    @property
    def files(self) -> list[File]:
        return [file for layer in self.layers for file in layer.files]
