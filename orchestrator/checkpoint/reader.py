"""Fill any row ranges from a checkpoint's layers, whichever plans wrote them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from orchestrator.checkpoint import tensorfile
from orchestrator.checkpoint.manifest import DamagedError, File, Layer, Listing, Manifest
from orchestrator.store import Store, get_when_visible
from planner.plan import Rows

#: Sets some parts of all the rows of a range, or of those that an index lists by their numbers in the table.
Put = Callable[[Rows, np.ndarray | None, Mapping[str, np.ndarray]], None]


def read_file(store: Store, file: File, wait_s: float | None = None) -> bytes:
    """A file counts as damaged only after a wait for it to show, or after a second read of wrong bytes."""
    for _ in range(2):
        try:
            content = get_when_visible(store, file.key, wait_s)
        except FileNotFoundError:
            raise DamagedError(store.location, file.key, "is missing") from None
        if xxhash.xxh3_64_hexdigest(content) == file.checksum:
            return content
    raise DamagedError(store.location, file.key, "is damaged: its checksum is not the one recorded")


def files_of(store: Store, layer: Layer) -> tuple[File, ...]:
    try:
        return Listing.model_validate_json(read_file(store, layer.listing)).files
    except ValueError:
        raise DamagedError(store.location, layer.listing.key, "is damaged: it does not list files") from None


def fill_from_layers(store: Store, manifest: Manifest, wanted: Mapping[str, Sequence[Rows]], put: Put) -> None:
    """Oldest first, and a file at a time. Files that hold none of the wanted rows are not read."""
    for file in (file for layer in manifest.layers for file in files_of(store, layer)):
        overlaps = [(have, have & rows) for have in file.ranges for rows in wanted.get(have.table, ()) if have & rows]
        if overlaps:
            arrays = tensorfile.decode(read_file(store, file))
            for have, shared in overlaps:
                put_rows(arrays, have, shared, put)


def put_rows(arrays: Mapping[str, np.ndarray], have: Rows, shared: Rows, put: Put) -> None:
    """Pass on what a file's `arrays` hold of `shared`."""
    parts = {key.rpartition(".")[2]: values for key, values in arrays.items() if key.rpartition(".")[0] == have.table}
    index = parts.pop("rows", None)
    taken = shared.within(have) if index is None else slice(*np.searchsorted(index, [shared.start, shared.stop]))
    put(shared, None if index is None else index[taken], {name: values[taken] for name, values in parts.items()})


def damage_in(store: Store, manifest: Manifest, whole: set[str]) -> Iterator[DamagedError]:
    """Read every file of a checkpoint. `whole` remembers those that passed, since checkpoints share them."""
    files = [*manifest.origin.ids.values(), *filter(None, [manifest.dense])]
    for layer in manifest.layers:
        try:
            files += files_of(store, layer)
        except DamagedError as error:
            yield error
    wait_s = None
    for file in files:
        try:
            if file.key not in whole:
                read_file(store, file, wait_s)
                whole.add(file.key)
        except DamagedError as error:
            wait_s = 0  # one wait has given all the files time to show
            yield error
