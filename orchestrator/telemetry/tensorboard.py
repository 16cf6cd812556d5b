"""Write a run's numbers as TensorBoard event files, with tensorboardX."""

import functools
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.store import Store

FOLDER = "tensorboard"
_FLUSH_EVERY_S = 1.0
#: On object storage a file is uploaded whole with each addition, so files are kept short and uploads rare.
_UPLOAD_EVERY_S = 10.0
_UPLOADED_FILE_BYTES = 2**18


class TensorBoard:
    def __init__(self, store: Store) -> None:
        self._store = store
        #: The local folder that files are written in, if the run folder is on object storage.
        self._staging = None if "://" not in store.location else tempfile.TemporaryDirectory(prefix="shardwise-")
        self._writer: Any = None
        self._file_suffix = ""
        self._has_unflushed = False
        self._flushed_at = 0.0

    def add(self, step: int, wall_time: float, numbers: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in numbers.items()]
        self._write(step=step, wall_time=wall_time, summary={"value": values})

    def forget_after(self, step: int) -> None:
        """Tell TensorBoard to drop the steps after `step`, since they will be done again."""
        self._write(step=step + 1, wall_time=time.time(), session_log={"status": "START"})

    def flush(self, at_once: bool) -> None:
        every_s = _UPLOAD_EVERY_S if self._staging else _FLUSH_EVERY_S
        if not self._has_unflushed or (not at_once and time.monotonic() - self._flushed_at < every_s):
            return
        self._writer.flush()
        if self._staging:
            self._upload(next(Path(self._staging.name).glob(f"*{self._file_suffix}")))
        self._has_unflushed = False
        self._flushed_at = time.monotonic()

    def _write(self, **fields: Any) -> None:
        library = _event_file_writer()
        if self._writer is None:
            folder = Path(self._staging.name) if self._staging else self._store.local_path(FOLDER)
            folder.mkdir(exist_ok=True)
            self._file_suffix = f".{time.time_ns()}"  # TensorBoard reads the files in the order of their names
            self._writer = library.EventsWriter(str(folder / "events"), self._file_suffix)
        self._writer.write_event(library.event_pb2.Event(**fields))
        self._has_unflushed = True

    def _upload(self, file: Path) -> None:
        content = file.read_bytes()
        self._store.put(f"{FOLDER}/{file.name}", [content])
        if len(content) > _UPLOADED_FILE_BYTES:
            self._writer.close()
            self._writer = None
            file.unlink()


@functools.cache
def _event_file_writer() -> ModuleType:
    """Import tensorboardX's writer without importing torch.

    tensorboardX imports torch if it can, only for a type annotation, and that would cost the driver seconds.
    """
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from tensorboardX import event_file_writer
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return event_file_writer
