"""`shardwise checkpoints`."""

from contextlib import suppress

from orchestrator.checkpoint.manifest import DamagedError, read_manifest, saved_points
from orchestrator.checkpoint.reader import damage_in
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.store import Store
from planner.units import counted, show_bytes


def list_checkpoints(store: Store, verify: bool) -> None:
    points, whole, faults = saved_points(store), set[str](), dict[str, None]()
    if not points:
        raise UserError(f"{store.location} holds no checkpoint. Give the --run-dir of a run that has saved.")
    best_step = None
    with suppress(DamagedError):
        best_step = (eval_state := read_manifest(store, *points[-1]).eval_state) and eval_state.best_step
    for point in points:
        try:
            manifest = read_manifest(store, *point)
            size_bytes = sum(part.bytes for part in (manifest.dense, *manifest.layers) if part)
            chain = f"{'a base' if manifest.base else 'the seed'} and {counted(len(manifest.deltas), 'delta')}"
            line = f"{manifest.samples:,} samples, {show_bytes(size_bytes)} in {chain}"
            if point.step == best_step:
                line += ", the best"
            found = list(damage_in(store, manifest, whole)) if verify else []
        except DamagedError as error:
            line, found = "unreadable", [error]
        if point in saved_points(store):  # a running job may just have retired it
            print(f"{point}: {line}" + (": DAMAGED" if found else ": whole" if verify else ""), flush=True)
            faults |= dict.fromkeys(map(str, found))
    if faults:
        raise ShardwiseError("\n".join([*faults, "A resume falls back to the newest whole checkpoint."]))
