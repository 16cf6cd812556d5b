"""How long training stands still when the cluster changes, beside TorchRec in Ray Train. About 25 minutes."""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import bars, publish, spread, table, tables_of, write_job
from orchestrator.control.commands import request_resize
from orchestrator.events import Event, read_events
from orchestrator.store import open_store
from tests.support.nodes import driver, pids_of, ray_nodes
from tests.support.runs import SHARDWISE, wait_until

EVERY_S, EVENTS, BATCH = 30, 20, 2048
KINDS = ("a node is added", "a worker is killed", "a node is drained")
COMMANDS = {"Shardwise": [*SHARDWISE, "train"], "peer": [sys.executable, "-m", "benchmarks.peers.ray_train"]}


@dataclass(frozen=True)
class Churn:
    pauses_s: dict[str, list[float]]
    useful_samples_per_s: float


def standstills(events: list[Event]) -> list[tuple[float, float]]:
    """When each gap with a change of workers in it began, and how much longer than a step it was."""
    steps, generation = [], 0
    for event in events:
        generation += event["event"] in ("resized", "recovered")
        if event["event"] == "step":
            steps.append((event["time"], event.get("pids", generation)))
    gaps = [(before[0], after[0] - before[0], before[1] != after[1]) for before, after in itertools.pairwise(steps)]
    step_s = statistics.median(length for _, length, _ in gaps)
    return [(began, length - step_s) for began, length, changed in gaps if changed]


def churn(side: str, job: Path) -> Churn:
    store = open_store(str(job.parent / side))

    def steps() -> list[Event]:
        return [event for event in read_events(store) if event["event"] == "step"]

    with ray_nodes(1, 1) as cluster:
        command = [*COMMANDS[side], str(job), "--run-dir", store.location, "--address", cluster.address]
        with driver(command, job.parent / f"{side}.log"):
            wait_until(lambda: len(steps()) > 20 and steps()[-1]["workers"] == 2, 300)
            began, first_step, struck = time.time(), steps()[-1]["step"], []
            for number, kind in zip(range(EVENTS), itertools.cycle(KINDS)):
                struck.append((time.time(), kind))
                if kind == KINDS[0]:
                    node = cluster.add_node(wait=False).node_id
                elif kind == KINDS[1]:
                    _kill(steps()[-1].get("pids") or pids_of(store))
                else:
                    _drain(cluster.address, node)
                time.sleep(began + (number + 1) * EVERY_S - time.time())
            useful_steps = steps()[-1]["step"] - first_step
    pauses_s, found = defaultdict(list), standstills(read_events(store))
    for at, kind in struck:
        # Only a pause that this event alone caused: training was running, and was again before the next one.
        running = not any(start < at - 1 < start + length for start, length in found)
        own = [length for start, length in found if at - 1 <= start and start + length < at + EVERY_S]
        pauses_s[kind] += own[:1] if running else []
    return Churn(pauses_s, useful_steps * BATCH / (EVENTS * EVERY_S))


def _kill(pids: list[int]) -> None:
    try:
        os.kill(pids[-1], signal.SIGKILL)
    except ProcessLookupError:
        print("The worker was already gone: this side is spared a kill.")


def _drain(address: str, node: str) -> None:
    command = [str(Path(sys.executable).with_name("ray")), "drain-node", "--address", address, "--node-id", node]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "benchmark"]
    subprocess.run([*command, "--deadline-remaining-seconds", "25"], check=True, capture_output=True)


def resizes(job: Path) -> list[Event]:
    """Go from 3 workers to 2 and back, twice."""
    store = open_store(str(job.parent / "scale"))
    command = [*COMMANDS["Shardwise"], str(job), "--run-dir", store.location]
    with driver([*command, "--set", "checkpoint.every_steps=1000000"], job.parent / "scale.log"):
        for workers in (3, 2, 3, 2, 3):
            if read_events(store):
                request_resize(store, workers)
            wait_until(lambda n=workers: [e.get("workers") for e in read_events(store)[-5:]] == [n] * 5, 300)
    return [event for event in read_events(store) if event["event"] == "resized"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"workers": {"min": 1, "max": 3}, "checkpoint": {"every_steps": 50, "keep": 2}}
        jobs = {size: write_job(Path(folder, str(size)), tables_of(size), 200_000, **settings) for size in (512, 5120)}
        ours, peer = churn("Shardwise", jobs[512]), churn("peer", jobs[512])
        print(ours, peer, sep="\n", flush=True)
        scaled = {size: resizes(job) for size, job in jobs.items()}

    rows = [
        (kind, spread(own), spread(theirs), f"1/{statistics.median(theirs) / statistics.median(own):.0f}")
        for kind in KINDS
        if (own := ours.pauses_s[kind]) and (theirs := peer.pauses_s[kind])
    ]
    speeds = ours.useful_samples_per_s, peer.useful_samples_per_s
    rows.append(("useful samples/s", f"{speeds[0]:,.0f}", f"{speeds[1]:,.0f}", f"{speeds[0] / speeds[1]:.1f} times"))
    publish(
        "Resizing and recovery",
        "elasticity",
        "The model is DLRM with 512 MB in 26 tables, at batch 2,048. It runs on 2 to 3 one-core workers, with a "
        "checkpoint every 50 steps. Both sides go through the same 20 events, one every 30 s. The peer is TorchRec "
        "in Ray Train's elastic trainer with `torch.distributed.checkpoint`, tuned as "
        "`benchmarks/peers/ray_train.py` describes. A pause is the gap between two steps, minus the time of an "
        "ordinary step. Pauses that lasted into the next event are left out, and only the peer had any. Useful "
        "samples are those that count in the final model.",
        bars(
            "pauses",
            "Seconds that training stands still",
            {
                f"{kind}: {name}": statistics.median(side.pauses_s[kind])
                for kind in KINDS
                for name, side in (("Shardwise", ours), ("peer", peer))
                if side.pauses_s[kind]
            },
            "{:.2f}",
        ),
        table(["Training stands still when", "Shardwise", "Peer", "Ratio"], rows),
        "The next table shows requested resizes between 2 and 3 workers, without checkpoints. Its pause is the "
        "`pause_s` of the run's `resized` events, and not the gap between two steps.",
        table(
            ["Tables", "Moved", "Pause"],
            [
                (
                    f"{size:,} MB",
                    spread([e["bytes_moved"] / 1e6 for e in found], "MB"),
                    spread([e["pause_s"] for e in found]),
                )
                for size, found in scaled.items()
            ],
        ),
    )


if __name__ == "__main__":
    main()
