"""Reads and writes `events.jsonl`, the log of what happened in a run, with one JSON object on each line."""

import json
import time
from typing import Any

from orchestrator.store import Store

KEY = "events.jsonl"
#: The file that holds the result of a finished run.
RESULT_KEY = "result.json"
Event = dict[str, Any]


def event_line(name: str, **fields: Any) -> bytes:
    return json.dumps({"event": name, "time": time.time(), **fields}).encode() + b"\n"


def append_event(store: Store, name: str, **fields: Any) -> None:
    store.append(KEY, event_line(name, **fields))


def read_events(store: Store) -> list[Event]:
    """Return the events on all complete lines. A running job may be halfway through writing the last line."""
    *lines, _ = store.read_log(KEY).split(b"\n")
    return [json.loads(line) for line in lines]
