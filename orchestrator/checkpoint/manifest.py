"""What a checkpoint consists of. It exists once its manifest does."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.data import Text
from orchestrator.job.schema import Job, with_stored_version
from orchestrator.store import Store, get_when_visible
from planner.plan import Rows

VERSION = 1
FOLDER = "checkpoints"
_MANIFEST_KEY = re.compile(rf"{FOLDER}/step-(\d{{10,}})(?:\.(\d+))?\.json")
#: Only keys of these forms are ever opened.
_FILE_KEY = rf"^{FOLDER}/\d+-[0-9a-f]{{8}}/[\w-][\w.-]*$"
_IDS_KEY = rf"^{FOLDER}/ids/[0-9a-f]{{16}}\.arrow$"
_REMEMBERED_REQUESTS = 100
#: The names of a save's dense state, and of the list of its rows files. The list is written last.
DENSE_NAME = "dense.safetensors"
LISTING_NAME = "layer.json"


class DamagedError(ShardwiseError):
    """A checkpoint's file is missing, or is not what was written."""

    def __init__(self, location: str, key: str, problem: str) -> None:
        super().__init__(location, key, problem)
        self.key = key

    def __str__(self) -> str:
        return "{}/{} {}.".format(*self.args)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, populate_by_name=True)


class File(Record):
    key: Annotated[str, Field(pattern=f"{_FILE_KEY}|{_IDS_KEY}")]
    bytes: int
    #: XXH3-64 of the whole file, in hexadecimal.
    checksum: str
    #: It holds all the rows of each range, or those that its tensor `<table>.rows` lists.
    ranges: tuple[Rows, ...] = ()

    @property
    def folder(self) -> str:
        return self.key.rpartition("/")[0]


class Listing(Record):
    files: tuple[File, ...]


class Layer(Record):
    """The rows that one save wrote. Its files are listed apart, so that a manifest stays small."""

    listing: File
    bytes: int


class DataFileRecord(Record):
    name: str
    #: None for text.
    rows: int | None
    fingerprint: str


class Origin(Record):
    """All that a run's result depends on."""

    job: Annotated[Job, BeforeValidator(with_stored_version)]
    data: tuple[DataFileRecord, ...]
    model_source: str | None
    #: Steps that the model had taken in other runs. Optimizers count on from there.
    earlier_steps: int = 0
    #: Of standardized and bucketed columns. None until they have been measured.
    statistics: dict[str, tuple[float, ...]] | None = None
    #: The rows of the ids, for each table with `ids: exact`.
    ids: dict[str, File] = Field(default_factory=dict)
    #: The rows after these are held out.
    train_rows: int | None = None
    #: For text without a header: `data.text`, with the names that its columns were given.
    text: Text | None = None


class EvalState(Record):
    """What a run's evaluations have shown so far."""

    #: Stands for the metric and the evaluation data. With others, the comparison starts anew.
    basis: str
    step: int
    metrics: dict[str, Any]
    best_step: int
    best_metrics: dict[str, Any]
    #: Evaluations in a row that gained no more than `min_delta` on `to_beat`.
    stale: int
    to_beat: float | None


class Point(NamedTuple):
    """Which checkpoint. Editing rows makes another of the same step."""

    step: int
    edit: int = 0

    def __str__(self) -> str:
        return f"step {self.step}" + f", edit {self.edit}" * bool(self.edit)


class Manifest(Record):
    step: int
    edit: int = 0
    samples: int
    origin: Origin
    #: None where there are only tables.
    dense: File | None
    #: Every row. None: the initial rows, which follow from the seed.
    base: Layer | None
    #: Changed rows, oldest first.
    deltas: tuple[Layer, ...]
    #: The latest requests to change rows that it includes, so that none is carried out twice.
    requests: tuple[str, ...] = ()
    eval_state: EvalState | None = Field(default=None, alias="standing")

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

    def uses(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        if name == DENSE_NAME:
            return self.dense is not None and key == self.dense.key
        if name == LISTING_NAME:  # it also marks a folder as finished, so it stays while anything in there does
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


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def remembered(last: Manifest | None, requests: Sequence[str]) -> tuple[str, ...]:
    return (*(last.requests[-_REMEMBERED_REQUESTS:] if last else ()), *requests)


def manifest_key(step: int, edit: int = 0) -> str:
    return f"{FOLDER}/step-{step:010}{f'.{edit}' if edit else ''}.json"


def saved_points(store: Store) -> list[Point]:
    """Those that have a manifest, oldest first."""
    matches = map(_MANIFEST_KEY.fullmatch, store.list(FOLDER, deep=False))
    return sorted(Point(int(match[1]), int(match[2] or 0)) for match in matches if match)


def saved_steps(store: Store) -> list[int]:
    return sorted({point.step for point in saved_points(store)})


def read_manifest(store: Store, step: int, edit: int = 0, wait_s: float | None = None) -> Manifest:
    """`wait_s` is how long a missing manifest is waited for, if not the usual time."""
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
        if unknown := [".".join(map(str, one["loc"])) for one in error.errors() if one["type"] == "extra_forbidden"]:
            raise UserError(
                f"{store.location}/{key} has {unknown[0]}, which this Shardwise does not know. "
                "Use the newer Shardwise that wrote it."
            ) from None
    except FileNotFoundError:
        raise DamagedError(store.location, key, "is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise DamagedError(store.location, key, "is damaged: it is not the manifest that was written")
