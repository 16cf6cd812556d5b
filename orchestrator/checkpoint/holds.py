"""Holds: small files that tell retention to keep some folders of a run's checkpoints.

A reader holds the checkpoint that it is reading. A checkpoint that seems damaged is held until the user lets it go.
"""

import json
import re
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from orchestrator.checkpoint.manifest import FOLDER, Manifest, Point, manifest_key
from orchestrator.errors import ShardwiseError
from orchestrator.store import Store, get_when_visible, read_optional

VERSION = 1
_HOLD_KEY = re.compile(rf"{FOLDER}/(reader|set-aside)-[0-9a-f]{{8}}\.json")
#: A reader renews its hold. The hold of one that was killed runs out, with room for clocks that differ.
_RENEW_EVERY_S = 60
_LASTS_S = 3600


@contextmanager
def held(store: Store, manifest: Manifest) -> Iterator[None]:
    """Keep a checkpoint's files for the duration. In a folder that cannot be written, this does nothing."""
    key = f"{FOLDER}/reader-{uuid.uuid4().hex[:8]}.json"
    released = threading.Event()

    def write() -> None:
        with suppress(OSError, ShardwiseError):
            store.put(key, [_content(manifest.folders, time.time() + _LASTS_S)], durable=False)

    def renew() -> None:
        while not released.wait(_RENEW_EVERY_S):
            write()

    renewal = threading.Thread(target=renew, daemon=True)
    renewal.start()
    try:
        write()
        yield
    finally:
        released.set()
        renewal.join()
        with suppress(OSError, ShardwiseError):
            store.delete(key)


def set_aside(store: Store, point: Point, folders: Collection[str]) -> str:
    """Take a checkpoint out of the run, and keep its files. Returns a sentence that says where they are."""
    name = f"{FOLDER}/set-aside-{uuid.uuid4().hex[:8]}"
    key = manifest_key(*point)
    store.put(f"{name}.json", [_content(folders, until=None)])
    kept = f"Its files are kept until you delete {store.location}/{name}.json."
    content = read_optional(store, key)
    if content is None:  # it may yet show, so its name is left alone
        return kept
    copy_key = f"{name}.{key.rpartition('/')[2]}"
    store.put(copy_key, [content])
    store.delete(key)
    return f"Its manifest is now {store.location}/{copy_key}. {kept}"


def held_folders(store: Store, keys: Collection[str]) -> set[str]:
    """The folders that the holds among `keys` keep. Holds that have run out are deleted."""
    folders: set[str] = set()
    for key in keys:
        if not (match := _HOLD_KEY.fullmatch(key)):
            continue
        content = read_optional(store, key) if match[1] == "reader" else get_when_visible(store, key)
        if not content:  # its reader has just finished, or lost power
            continue
        try:
            hold = json.loads(content)
            expired = hold["until"] is not None and hold["until"] < time.time()
            folders.update(() if expired else hold["folders"])
        except (ValueError, KeyError, TypeError):
            if match[1] != "reader":
                raise OSError(f"{store.location}/{key} is damaged. Delete it") from None
            expired = True  # a file appears whole or not at all, so its reader has lost power
        if expired:
            store.delete(key)
    return folders


def _content(folders: Collection[str], until: float | None) -> bytes:
    return json.dumps({"version": VERSION, "folders": sorted(folders), "until": until}).encode()
