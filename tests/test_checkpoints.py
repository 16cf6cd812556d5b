"""Chains, compaction, damage, failing storage, and the ways back after a failure."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

from orchestrator import cli
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import _checksum, manifest_key, read_manifest, saved_steps
from orchestrator.checkpoint.reader import files_of, find_damage
from orchestrator.driver import checkpoint_schedule, replicas
from orchestrator.embeddings.host_reads import HostReads
from orchestrator.embeddings.storage.arena import Arena
from orchestrator.embeddings.streams import SideStream
from orchestrator.embeddings.tracking import dirty_bits
from orchestrator.embeddings.tracking.undo_log import Change, UndoLog
from orchestrator.errors import ShardwiseError, UserError
from orchestrator.job.sections import Checkpoint
from orchestrator.store.folder import FolderStore
from planner.plan import Rows
from planner.specs import TableSpec
from tests.support.reference import Reference, expected_weights
from tests.support.runs import Case, assert_same, clicks
from tests.support.storage import recording

FIXTURE = Path(__file__).with_name("fixtures") / "checkpoint-v1"


def chained(folder, **checkpoint):
    """A job whose tables are large beside what a few steps change, so that its checkpoints are deltas."""
    case = Case(folder, tables={"user": {"rows": 1500}}, optimizer={"sparse": {"eps": 1e-5}})
    return case.update(checkpoint={"every_steps": 2, "keep": 2, "memory": "1MiB"} | checkpoint)


def manifests(case):
    return [read_manifest(case.store, step) for step in saved_steps(case.store)]


def assert_nothing_is_left_over(case):
    for key in case.store.list("checkpoints"):
        assert any(key == manifest_key(one.step) or one.uses(key) for one in manifests(case))
    assert [error for one in manifests(case) for error in find_damage(case.store, one, set())] == []


@pytest.mark.parametrize("memory", ["1MiB", 1], ids=["set-aside", "over-budget"])
def test_every_checkpoint_of_a_chain_is_exact_through_resizes_and_compaction(tmp_path, memory):
    case = chained(tmp_path, keep=99, memory=memory).update(train={"max_steps": 30})
    case.scripted({"step": 4, "do": "resize 2"}, {"step": 20, "do": "resize 3"}).train("2:3")
    reference = Reference(case.job())
    for step in saved_steps(case.store):
        assert_same(case.weights(step), reference.train(step).weights())
    assert len(case.changes()) == 2
    assert case.events("compacted")
    assert (manifests(case)[0].base, len({one.base for one in manifests(case)}) > 2) == (None, True)
    assert max(len(one.deltas) for one in manifests(case)) < 9


def test_a_delta_holds_just_the_rows_that_changed_as_plain_safetensors(tmp_path):
    case = chained(tmp_path)
    case.train(1, train__max_steps=4)
    reference = Reference(case.job())
    samples = [reference.samples[row] for step in (2, 3) for row in reference.rows_of(step)]
    (file,) = files_of(case.store, manifests(case)[-1].deltas[-1])
    stored = load_file(case.run_dir / file.key)
    assert stored["user.rows"].tolist() == sorted({row for one in samples for row in reference.bag(one, "user")[0]})
    assert len(stored["user.weight"]) == len(stored["user.momentum1"]) == len(stored["user.rows"])


def test_retention_keeps_two_independent_bases_and_clears_what_crashes_left(tmp_path):
    case = chained(tmp_path, keep=1).update(train={"max_steps": 40})
    for key in ("0000000002-0123abcd/rows-0-0.safetensors", "step-0000000002.json.0123abcd.partial"):
        case.store.put(f"checkpoints/{key}", [b"debris"])
    case.train(2)
    older, newest = manifests(case)
    assert None not in (older.base, newest.base)
    assert not set(older.layers) & set(newest.layers)
    assert_nothing_is_left_over(case)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    case = chained(tmp_path_factory.mktemp("saved"), keep=3)
    case.train(2, train__max_steps=6)
    return case


@pytest.fixture
def copy(saved, tmp_path):
    shutil.copytree(saved.run_dir, tmp_path / "run")
    return chained(tmp_path, keep=3)


@pytest.mark.parametrize(
    ("part", "harm"), [("rows", "flip"), ("dense", "remove"), ("listing", "cut"), ("manifest", "flip")]
)
def test_damage_is_named_and_the_run_falls_back(copy, part, harm):
    newest = manifests(copy)[-1]
    layer = newest.deltas[-1]
    keys = {"rows": files_of(copy.store, layer)[-1].key, "dense": newest.dense.key, "listing": layer.listing.key}
    path = copy.run_dir / keys.get(part, manifest_key(6))
    content = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(content[:-9] if harm == "cut" else content[:-20] + bytes([content[-20] ^ 1]) + content[-19:])
    checked = CliRunner().invoke(cli.app, ["checkpoints", str(copy.run_dir), "--verify"])
    assert (checked.exception.exit_status, str(path) in str(checked.exception)) == (1, True)
    assert [line.rpartition(" ")[2] for line in checked.stdout.splitlines()] == ["whole", "whole", "DAMAGED"]
    assert_same(copy.weights(), expected_weights(copy, 4))
    copy.train(3, train__max_steps=8)
    assert (str(path) in copy.said, copy.events("started")[-1]["step"]) == (True, 4)
    assert_same(copy.weights(), expected_weights(copy, 8))


@pytest.mark.parametrize("pattern", ["*/rows-*", "step-*"])
def test_with_no_whole_checkpoint_it_stops_and_never_starts_afresh(copy, pattern):
    for path in (copy.run_dir / "checkpoints").glob(pattern):
        path.unlink()
    before = copy.store.list("checkpoints")
    with pytest.raises(ShardwiseError, match="no whole checkpoint left"):
        copy.train(1)
    assert copy.store.list("checkpoints") == before


def test_a_newer_format_is_refused_and_a_manifest_cannot_point_outside(copy):
    newest = manifests(copy)[-1]
    outside = newest.model_copy(update={"dense": newest.dense.model_copy(update={"key": "../job.yaml"})})
    copy.store.put(manifest_key(6), [outside.dumps()])
    assert History(copy.store, print).newest().step == 4
    stored = json.loads(newest.dumps())
    stored["checkpoint"]["origin"]["job"]["train"]["not_invented_yet"] = 1
    copy.store.put(manifest_key(6), [json.dumps(stored | {"checksum": _checksum(stored["checkpoint"])}).encode()])
    with pytest.raises(UserError, match="not_invented_yet, which this Shardwise does not know"):
        copy.train(1)
    copy.store.put(manifest_key(6), [json.dumps({"version": 3}).encode()])
    with pytest.raises(UserError, match="format version 3"):
        copy.train(1)


def test_the_stored_checkpoint_of_format_1_opens_and_trains_on(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    case = Case(tmp_path / "unused")
    case.file, case.run_dir = tmp_path / "job.yaml", tmp_path / "run"
    assert_same(case.weights(), load_file(tmp_path / "weights.safetensors"), tolerance=0)
    case.train(3, train__max_steps=16)
    assert_same(case.weights(), load_file(tmp_path / "weights-at-16.safetensors"))


def test_a_crash_at_any_write_commit_or_deletion_leaves_a_run_that_resumes_right(tmp_path):
    """Replays a real run's changes to its folder one at a time. A crash leaves some prefix of them."""
    case = chained(tmp_path / "whole", keep=1).update(train={"max_steps": 24})
    case.scripted({"step": 0, "do": "record"}, {"step": 0, "rank": 1, "do": "record"})
    with recording(case.folder):
        case.train(2)
    reference, crashed = Reference(case.job()), chained(tmp_path / "crashed", keep=1)
    expected = {step: {k: v.copy() for k, v in reference.train(step).weights().items()} for step in range(2, 25, 2)}
    changes = [json.loads(line) for line in (case.folder / "changes.jsonl").read_text().splitlines()]
    assert {kind for kind, *_ in changes} == {"put", "put_if_absent", "delete"}
    assert len(case.events("compacted")) >= 2
    newest = 0
    for number, (kind, key, content) in enumerate(changes):
        if kind == "delete":
            crashed.store.delete(key)
        else:
            crashed.store.put(key, [bytes.fromhex(content)], durable=False)
        if steps := saved_steps(crashed.store):
            assert steps[-1] >= newest
            assert [error for one in manifests(crashed) for error in find_damage(crashed.store, one, set())] == []
            assert_same(crashed.weights(), expected[newest := steps[-1]])
        if number in (len(changes) // 3, len(changes) // 2):
            again = chained(tmp_path / str(number), keep=1).update(
                model=case.document["model"], train={"max_steps": 24}
            )
            shutil.copytree(crashed.run_dir, again.run_dir)
            again.train(3)
            assert_same(again.weights(), expected[24])
            assert_nothing_is_left_over(again)


def test_what_is_saved_is_the_state_at_its_step_however_slow_the_writer(tmp_path):
    case = chained(tmp_path, keep=99).update(train={"max_steps": 12})
    case.scripted({"step": 0, "do": "stall-writes"}, {"step": 9, "do": "mend-writes", "at_once": True}).train(1)
    case.assert_all_fired()
    assert (saved_steps(case.store)[0], "storage is slow" in case.said) == (2, True)
    assert not {4, 6, 8} & set(saved_steps(case.store))
    for step in saved_steps(case.store):
        assert_same(case.weights(step), expected_weights(case, step))


def test_a_write_that_never_returns_meets_the_step_time_out(case):
    case.scripted({"step": 19, "do": "stall-writes"}).update(workers={"step_timeout_s": 3, "max_failures": 0})
    with pytest.raises(ShardwiseError, match=r"still being written after 3 s \(workers.step_timeout_s\)"):
        case.train(1)
    case.assert_all_fired()


def test_a_full_disk_is_retried_and_reported_and_earlier_checkpoints_stay_good(tmp_path):
    case = chained(tmp_path, retry_s=0.5)
    cues = [
        {"step": step, "do": do, "at_once": step == 7}
        for step, do in [(3, "fail-writes"), (7, "mend-writes"), (7, "hold"), (13, "fail-writes")]
    ]
    with pytest.raises(ShardwiseError, match=r"checkpoint.retry_s.*No space left on device.\n.*step 12 is intact"):
        case.scripted(*cues).train(1)
    assert_nothing_is_left_over(case)
    assert "No space left" in case.events("storage_error")[0]["cause"]
    case.train(2)
    assert_same(case.weights(), expected_weights(case))


def test_a_commit_that_fails_is_tried_again(tmp_path, monkeypatch):
    real, tries = FolderStore.put_if_absent, itertools.count()

    def failing_after_the_fact(store, key, data):
        created = real(store, key, data)
        if key.startswith("checkpoints") and next(tries) == 0:
            raise OSError("connection reset")
        return created

    monkeypatch.setattr(FolderStore, "put_if_absent", failing_after_the_fact)
    case = chained(tmp_path, every_steps=None)
    case.train(1)
    assert (next(tries), "connection reset" in case.said) == (2, True)
    assert_same(case.weights(), expected_weights(case))


def test_survivors_go_back_without_reading_their_rows(tmp_path):
    case = chained(tmp_path, every_steps=10).update(
        tables={name: {"sharding": "row_wise"} for name in ("it.em@", "flag")}
    )
    case.scripted({"step": 13, "do": "forbid-reads rows-0-"}, {"step": 14, "rank": 1, "do": "kill"}).train(2)
    case.assert_all_fired()
    assert case.changes() == [("recovered", 10, 2)]
    assert_same(case.weights(), expected_weights(case))


@pytest.mark.parametrize(
    ("workers", "faults", "back_to", "source"),
    [
        (3, [{"rank": 1}], 12, "peers"),
        (2, [{"rank": 1}, {"rank": 0, "do": "outlast"}], 12, "peers"),
        ("1:2", [{"rank": 0}], 12, "peers"),
        (3, [{"rank": 0}, {"rank": 1}], 10, "storage"),
        (3, [{"rank": 2}, {"in": "roll_back", "step": 12}], 10, "storage"),
    ],
    ids=["one-of-3", "survivor-in-mid-step", "one-of-2", "both-copies", "during-the-rescue"],
)
def test_peer_memory_costs_only_the_steps_since_its_commit(tmp_path, workers, faults, back_to, source):
    case = chained(tmp_path, every_steps=10, peer_every_steps=3)
    case.scripted(*({"step": 14, "do": "kill"} | fault for fault in faults)).train(workers)
    case.assert_all_fired()
    assert [(event["step"], event["source"]) for event in case.events("recovered")] == [(back_to, source)]
    assert_same(case.weights(), expected_weights(case))


@pytest.mark.parametrize("nodes", ["ab", "aabb", "abab", "aabbc", "aaabbcc"])
def test_a_replica_is_on_another_node(nodes):
    found = replicas.replica_ranks(nodes)
    assert sorted(found) == list(range(len(nodes)))
    assert all(nodes[replica] != node for replica, node in zip(found, nodes, strict=True))


def test_the_default_cadence_follows_the_cost_and_seconds_count_too():
    def due(age_s, cost_s, **settings):
        return checkpoint_schedule.due(
            Checkpoint(**settings), 7, checkpoint_schedule.LastSave(5, age_s, cost_s, 0, None)
        )

    assert [due(9, 0), due(11, 0), due(33, 1), due(100, 1)] == ["no", "now", "no", "now"]
    assert [due(2, 9, every_s=3), due(3, 9, every_s=3), due(99, 0, every_steps=10)] == ["no", "now", "no"]


def test_dirty_bits_on_a_device_agree_with_those_on_the_host():
    torch.manual_seed(0)
    host = torch.randint(16, (200,), dtype=torch.uint8)
    device = host.clone()
    assert np.array_equal(dirty_bits.sweep(host, 1, 9, 8), dirty_bits.sweep_on_device(device, 1, 9, 8))
    assert torch.equal(host, device)


def test_the_undo_log_of_a_device_holds_each_row_once_however_often_it_changes():
    arena, held = Arena([TableSpec("t", 9, 4, "sgd")]), Rows("t", 0, 9)
    log, weight = UndoLog({"t": held}, 2000), torch.from_numpy(arena.view(held)["weight"])
    bits = dirty_bits.DeviceDirtyBits({"t": held}, torch.device("cpu"))
    bits.by_table["t"].zero_()
    log.add_savepoint(0)
    for ids in torch.tensor([[1, 2, 2], [2, 1, 5]] * 100):
        if len(first := bits.mark_changed({"t": ids}, HostReads(SideStream(torch.device("cpu"))))()[0]):
            log.record([Change("t", first, first, {"weight": weight})])
        weight[ids] += 1
    log.roll_back(0, arena)
    assert not weight.any()


def test_a_new_run_goes_on_from_another_with_new_data_or_from_an_earlier_step(tmp_path):
    adam = {"sparse": {"type": "adam"}}
    monday = chained(tmp_path / "monday", keep=9).update(optimizer=adam)
    monday.train(2, train__max_steps=6)
    fork = chained(tmp_path / "fork").update(
        optimizer=adam, train={"start_from": "../monday/run", "start_from_step": 4}
    )
    fork.train(1, train__max_steps=8)
    assert fork.events("started")[0]["step"] == 4
    assert_same(fork.weights(), expected_weights(fork, 8))

    tuesday = chained(tmp_path / "tuesday").update(optimizer=adam, train={"start_from": "../monday/run", "seed": 1})
    pq.write_table(clicks(300, seed=1), tuesday.folder / "clicks.parquet")
    with pytest.raises(UserError, match=r"does not suit this job:\n  tables.user.rows"):
        tuesday.train(1, tables__user__rows=7)
    tuesday.train(3, train__max_steps=1)
    shutil.rmtree(monday.run_dir)
    tuesday.train(2, train__max_steps=5)
    reference = Reference(monday.job()).train(6).go_on_with(tuesday.job())
    assert_same(tuesday.weights(), reference.train(5).weights())
