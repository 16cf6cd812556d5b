"""Ways to make a process's storage misbehave, or to watch it."""

import errno
import json
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from orchestrator.store.folder import FolderStore
from tests.support.flaky import FlakyStorage

_patches, _mended = ExitStack(), threading.Event()


def _wrap(patches, method, wrapper):
    real = getattr(FolderStore, method)

    def wrapped(store, key, *arguments, **options):
        call = wrapper if key.startswith("checkpoints") else lambda real, key, *given: real(*given)
        return call(lambda *given: real(store, key, *given, **options), key, *arguments)

    patches.enter_context(mock.patch.object(FolderStore, method, wrapped))


@contextmanager
def recording(folder):
    """Log every change to the checkpoints. Another process can act on one only after it is logged."""

    def logger(kind):
        def log(real, key, *content):
            data = b"".join(content[0]) if kind == "put" else b"".join(content)
            with open(folder / "changes.jsonl", "ab", buffering=0) as file:
                file.write(json.dumps([kind, key, data.hex()]).encode() + b"\n")
            return real(*content)

        return log

    with ExitStack() as patches:
        for kind in ("put", "put_if_absent", "delete"):
            _wrap(patches, kind, logger(kind))
        yield


def act(action, folder, argument):
    """A script's cue, which holds for the rest of this worker's life or until `mend-writes`."""

    def stall(real, key, chunks):
        _mended.wait()
        real(chunks)

    def fail(real, key, chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    def forbid(real, key):
        assert argument not in key, f"{key} was read"
        return real()

    if action == "flaky-writes":
        _patches.enter_context(FlakyStorage(folder / "run", int(argument)).installed())
    elif action == "record":
        _patches.enter_context(recording(folder))
    elif action == "mend-writes":
        _patches.close()
        _mended.set()
    elif action == "forbid-reads":
        for method in ("get", "get_uncached"):
            _wrap(_patches, method, forbid)
    else:
        _wrap(_patches, "put", {"stall-writes": stall, "fail-writes": fail}[action])
