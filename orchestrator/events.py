"""`events.jsonl`: what happened in a run, one JSON object a line."""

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
    """All whole lines: a running job may be halfway through the last one."""
    *lines, _ = store.read_log(KEY).split(b"\n")
    return [json.loads(line) for line in lines]
