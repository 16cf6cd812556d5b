"""One page about a run, from its events. It opens offline."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.control.commands import read_status
from orchestrator.events import Event, read_events
from orchestrator.store import Store
from orchestrator.telemetry import charts
from planner.units import counted, show_bytes, show_seconds

_WIDE = 1060
_METRICS = {"auc": "AUC", "user_auc": "AUC by user", "logloss": "Log loss", "calibration": "Calibration"}
_METRICS |= {"rmse": "RMSE", "mae": "Mean absolute error"}
_MOST_MARKS, _MOST_LINES = 600, 200


def report(store: Store) -> str:
    status, events = read_status(store), on_one_clock(read_events(store))
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page.filters.update(bytes=show_bytes, seconds=show_seconds, count="{:,.0f}".format, share="{:.0%}".format)
    span_s, evaluations = events[-1]["at_s"] if events else 0, _named(events, "evaluated")
    changes = _named(events, "started", "resized", "failure", "recovered", "edited", "changed", "stopped", "finished")
    return page.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        name=store.location.rpartition("/")[2],
        status=status,
        steps=(steps := _named(events, "step")),
        samples=next((event["samples"] for event in reversed(events) if "samples" in event), 0),
        span_s=span_s,
        metrics={label: e[key] for e in evaluations[-1:] for key, label in _METRICS.items() if e.get(key) is not None},
        charts=_charts(steps, evaluations, span_s),
        timeline=_timeline(events, span_s),
        spent_s=time_spent_s(events),
        changes=[(event["at_s"], _story(event)) for event in changes[-_MOST_LINES:]],
        plan=next(reversed(_named(events, "planned")), None),
        measured=_named(events, "measured")[-_MOST_LINES:],
        parts_s=_recent_parts_s(steps),
        frame=charts,
    )


def on_one_clock(events: list[Event]) -> list[Event]:
    """Adds `at_s`: the time since training began, without the time between one driver's end and the next start."""
    found, at_s, latest, running = [], 0.0, 0.0, False
    for event in itertools.dropwhile(lambda event: event["event"] != "started", events):
        running = running and event["event"] not in ("started", "changed", "skipped")
        at_s += max(event["time"] - latest, 0) if running else 0
        latest = max(latest, event["time"]) if running else event["time"]
        running = (running or event["event"] == "started") and event["event"] not in ("stopped", "finished")
        found.append(event | {"at_s": at_s})
    return found


def time_spent_s(events: list[Event]) -> dict[str, float]:
    spent_s, step, step_s = defaultdict[str, float](float), 0, 0.0
    for event in events:
        match event["event"]:
            case "step":
                step, step_s = event["step"], sum(_recent_parts_s([event]).values())
            case "started":  # a driver that died lost what it had not saved
                spent_s["steps done twice"] += max(step - event["step"], 0) * step_s
                step = event["step"]
            case "recovered":
                spent_s["recovery"] += event["pause_s"]
                spent_s["steps done twice"] += event["steps_redone"] * step_s
                step = event["step"]
            case "resized":
                spent_s["resizing"] += event["pause_s"]
            case "checkpoint":
                spent_s["checkpoints"] += event["stall_s"]
            case "evaluated":
                spent_s["evaluation"] += event["took_s"]
    useful_s = max((events[-1]["at_s"] if events else 0) - sum(spent_s.values()), 0)
    return {"useful steps": useful_s, **{name: seconds for name, seconds in spent_s.items() if seconds}}


def _named(events: list[Event], *names: str) -> list[Event]:
    return [event for event in events if event["event"] in names]


def _recent_parts_s(steps: list[Event]) -> dict[str, float]:
    recent = [event["time_parts_s"] for event in steps[-20:]]
    names = dict.fromkeys(name for parts in recent for name in parts if name != "other")
    return {name: statistics.fmean([parts.get(name, 0) for parts in recent]) for name in names}


def _charts(steps: list[Event], evaluations: list[Event], span_s: float) -> list[charts.Chart]:
    speeds = [
        (after["at_s"], (after["samples"] - before["samples"]) / (after["at_s"] - before["at_s"]))
        for before, after in itertools.pairwise(steps)
        if after["step"] > before["step"] and after["at_s"] > before["at_s"]
    ]
    series = {"Training loss": [(event["at_s"], event["loss"]) for event in steps], "Samples a second": speeds}
    for key, label in _METRICS.items():
        series[label] = [(event["at_s"], event[key]) for event in evaluations if event.get(key) is not None]
    return [charts.chart(name, points, span_s, points is speeds) for name, points in series.items() if points]


def _timeline(events: list[Event], span_s: float) -> dict[str, Any] | None:
    sizes = [(event["at_s"], event["workers"]) for event in _named(events, "started", "resized", "recovered")]
    if not sizes:
        return None
    most = max(workers for _, workers in sizes)
    marks = {"resize": "resized", "failure": "failure", "checkpoint": "checkpoint"}
    found = {label: _named(events, name) for label, name in marks.items()}
    return {
        "bands": [
            (charts.x_of(start_s, span_s, _WIDE), charts.x_of(stop_s, span_s, _WIDE), workers / most, workers)
            for (start_s, workers), (stop_s, _) in itertools.pairwise([*sizes, (span_s, 0)])
        ],
        "marks": {
            label: [(charts.x_of(e["at_s"], span_s, _WIDE), _story(e)) for e in some[:: len(some) // _MOST_MARKS + 1]]
            for label, some in found.items()
        },
        "counts": [counted(len(some), label) for label, some in found.items()],
        "ticks": charts.time_ticks(span_s, _WIDE),
    }


def _story(event: Event) -> str:
    step, workers = f"step {event.get('step', 0):,}", counted(event.get("workers", 0), "worker")
    match event["event"]:
        case "started":
            return f"{'Resumed' if event['step'] else 'Started'} at {step} on {workers}"
        case "resized":
            moved = f"{show_bytes(event['bytes_moved'])} moved in {show_seconds(event['pause_s'])}"
            return f"Resized to {workers} at {step}: {moved}"
        case "failure":
            return f"Failure: {event['cause'].splitlines()[0]}"
        case "recovered":
            return f"Recovered on {workers} after {show_seconds(event['pause_s'])}, back at {step}"
        case "checkpoint":
            return f"Checkpoint of {step}: {show_bytes(event['bytes'])}, a stall of {show_seconds(event['stall_s'])}"
        case "edited":
            return f"Rows of {event['table']} were changed at {step}"
        case "changed":
            return f"{event['key']} went from {event['old']} to {event['new']}"
    return f"{event['event'].capitalize()} at {step}"
