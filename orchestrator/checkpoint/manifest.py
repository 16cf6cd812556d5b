"""The manifest, which lists all that a checkpoint consists of. A checkpoint exists once its manifest does.

The rows of the tables are stored in layers: a base with every row, then a chain of deltas with the rows that changed.
Each column block of a table is stored as a table of its own. All layers of a checkpoint have the blocks of its job.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BeforeValidator, Field, ValidationError

from orchestrator.checkpoint.cursor import Cursor
from orchestrator.checkpoint.records import FOLDER, SHARED_KEY, File, IdMapping, Record
from orchestrator.errors import DamagedError, UserError
from orchestrator.job.data import Text
from orchestrator.job.model_code import ModelCode
from orchestrator.job.schema import Job, with_stored_version
from orchestrator.store import Store, get_when_visible

#: Version 2 has added the cursor, the snapshots, and vocabularies in layers.
VERSION = 2
_MANIFEST_KEY = re.compile(rf"{FOLDER}/step-(\d{{10,}})(?:\.(\d+))?\.json")
_REMEMBERED_REQUESTS = 100
#: In a save's folder, these are the dense state and the listing of the rows files. The listing is written last.
DENSE_NAME = "dense.safetensors"
LISTING_NAME = "layer.json"


class Listing(Record):
    """The content of `layer.json`: the rows files of one layer."""

    files: tuple[File, ...]


class Layer(Record):
    """The rows that one save wrote. Its files are listed in a separate file, so that a manifest stays small."""

    listing: File
    bytes: int


class DataFileRecord(Record):
    """Identifies one file of training data, so that a resume notices when it has changed."""

    name: str
    #: This is None for a text file.
    rows: int | None
    fingerprint: str


class Origin(Record):
    """Everything that a run's result depends on: the job, the data, the model's code and what was derived from them."""

    job: Annotated[Job, BeforeValidator(with_stored_version)]
    data: tuple[DataFileRecord, ...]
    model_source: str | None
    #: The text of the modules beside the model's file, by path. It is None in a run from before they were stored.
    model_modules: dict[str, str] | None = None
    #: The steps that the model had taken in other runs. The optimizers' step counts continue from there.
    earlier_steps: int = 0
    #: The statistics of the standardized and bucketed columns, or None until they have been measured.
    statistics: dict[str, tuple[float, ...]] | None = None
    #: The vocabulary, which maps ids to rows, of each table with `ids: exact`. A created table's is a single file, as
    #: is any in a manifest of version 1.
    ids: dict[str, IdMapping | File] = Field(default_factory=dict)
    #: The catalogue of a task that finds items, unless its data is streamed.
    catalogue: File | None = None
    #: The snapshot that the run keeps to of each Delta or Iceberg table, by `train` or `eval` and by the table's id.
    snapshots: dict[str, dict[str, int]] = Field(default_factory=dict)
    #: The number of data rows that are trained on, if it is known. The rows after them are held out for evaluation.
    train_rows: int | None = None
    #: If the data is text without a header, this is `data.text` with the column names filled in.
    text: Text | None = None

    @property
    def model_code(self) -> ModelCode | None:
        return None if self.model_source is None else ModelCode(self.model_source, self.model_modules or {})


class EvalState(Record):
    """What a run's evaluations have shown so far."""

    #: This identifies the metric and the evaluation data. If either changes, earlier evaluations no longer count.
    basis: str
    step: int
    metrics: dict[str, Any]
    best_step: int
    best_metrics: dict[str, Any]
    #: The number of consecutive evaluations that improved on `to_beat` by no more than `min_delta`.
    stale: int
    to_beat: float | None


class Point(NamedTuple):
    """Identifies a checkpoint within a run. Editing rows makes a checkpoint of the same step with the next `edit`."""

    step: int
    edit: int = 0

    def __str__(self) -> str:
        return f"step {self.step}, edit {self.edit}" if self.edit else f"step {self.step}"


class Manifest(Record):
    step: int
    edit: int = 0
    samples: int
    origin: Origin
    #: The dense model and its optimizer state, or None if the checkpoint has only tables.
    dense: File | None
    #: A layer with every row. If it is None, the deltas apply to the initial rows, which are computed from the seed.
    base: Layer | None
    #: The layers of changed rows, oldest first.
    deltas: tuple[Layer, ...]
    #: The names of the latest row requests that this checkpoint includes, so that none is carried out twice.
    requests: tuple[str, ...] = ()
    eval_state: EvalState | None = Field(default=None, alias="standing")
    #: See `fingerprint.py`. None if it was not computed, since that takes a pass over all rows.
    fingerprint: str | None = None
    #: Only a run on streamed data has one. For cached data, the step says all.
    cursor: Cursor | None = None

    @property
    def point(self) -> Point:
        return Point(self.step, self.edit)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.base, *self.deltas) if self.base else self.deltas

    @property
    def folders(self) -> set[str]:
        """The folders that hold its layers and its dense state."""
        files = [self.dense, *(layer.listing for layer in self.layers)]
        return {file.folder for file in files if file}

    @property
    def shared_files(self) -> list[File]:
        """Its files outside the saves' folders: the vocabularies, the catalogue, and the lists of followed files."""
        files = [file for ids in self.origin.ids.values() for file in ([ids] if isinstance(ids, File) else ids.files)]
        files += filter(None, [self.origin.catalogue])
        followed = self.cursor and self.cursor.followed
        return files + [file for file, _ in followed.lists] if followed else files

    def uses(self, key: str) -> bool:
        """Return whether the checkpoint needs the file `key`."""
        if SHARED_KEY.fullmatch(key):
            return any(file.key == key for file in self.shared_files)
        folder, _, name = key.rpartition("/")
        if name == DENSE_NAME:
            return self.dense is not None and key == self.dense.key
        if name == LISTING_NAME:  # the listing also marks its folder as finished, so it stays while any file does
            return folder in self.folders
        return any(layer.listing.folder == folder for layer in self.layers)

    def dumps(self) -> bytes:
        content = json.loads(self.model_dump_json(by_alias=True))
        return json.dumps({"version": VERSION, "checksum": _checksum(content), "checkpoint": content}).encode()


@dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint with the location of its run folder, which may be another run's."""

    location: str
    manifest: Manifest
    #: If set, the only rows files that its reader needs, oldest layer first. It then reads no listing.
    files: tuple[File, ...] | None = None
    #: The keys of those files that are read past the page cache.
    uncached: frozenset[str] = frozenset()
    #: The warm start of the tables that a run has added to this checkpoint's model.
    added: "CheckpointRef | None" = None


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def recent_requests(last: Manifest | None, requests: Sequence[str]) -> tuple[str, ...]:
    """Return the request names for a new manifest: the latest ones of `last`, followed by `requests`."""
    earlier = last.requests[-_REMEMBERED_REQUESTS:] if last else ()
    return (*earlier, *requests)


def manifest_key(step: int, edit: int = 0) -> str:
    edit_suffix = f".{edit}" if edit else ""
    return f"{FOLDER}/step-{step:010}{edit_suffix}.json"


def saved_points(store: Store) -> list[Point]:
    """Return the step and edit number of each manifest that the store lists, oldest first."""
    matches = map(_MANIFEST_KEY.fullmatch, store.list(FOLDER, deep=False))
    return sorted(Point(int(match[1]), int(match[2] or 0)) for match in matches if match)


def saved_steps(store: Store) -> list[int]:
    return sorted({point.step for point in saved_points(store)})


def read_manifest(store: Store, step: int, edit: int = 0, wait_s: float | None = None) -> Manifest:
    """Read and verify a manifest. A missing one is waited for, for `wait_s` or else the store's usual time."""
    key = manifest_key(step, edit)
    try:
        document = json.loads(get_when_visible(store, key, wait_s))
        if document["version"] > VERSION:
            raise UserError(
                f"{store.location}/{key} has format version {document['version']}, and this Shardwise reads up to "
                f"{VERSION}. Use the newer Shardwise that wrote it."
            )
        content = document["checkpoint"]
        if _checksum(content) == document["checksum"] and (content["step"], content.get("edit", 0)) == (step, edit):
            return Manifest.model_validate(content)
    except ValidationError as error:
        unknown_fields = [one["loc"] for one in error.errors() if one["type"] == "extra_forbidden"]
        if unknown_fields:
            field = ".".join(map(str, unknown_fields[0]))
            raise UserError(
                f"{store.location}/{key} has {field}, which this Shardwise does not know. "
                "Use the newer Shardwise that wrote it."
            ) from None
    except FileNotFoundError:
        raise DamagedError(store.location, key, "is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise DamagedError(store.location, key, "is damaged: it is not the manifest that was written")
