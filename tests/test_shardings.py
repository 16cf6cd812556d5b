"""Replicated, column-wise and row-wise within a node: each against plain PyTorch, and against the others to the bit."""

import itertools
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import get_args
from unittest import mock

import numpy as np
import pytest

import shardwise
from orchestrator.checkpoint import fingerprint, reader
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import CheckpointRef
from orchestrator.driver.planning import Planning
from orchestrator.errors import UserError
from orchestrator.job.changes import changes
from planner import search
from planner.plan import Placement, Plan, Rows
from planner.specs import Sharding
from tests.support.forked import forked_backend
from tests.support.reference import Reference, expected_weights
from tests.support.runs import MODELS, Case, assert_same

SHARDINGS = list(get_args(Sharding))
#: `it.em@` has two columns, and blocks whose width needs padding.
BLOCKS = {
    "user": {"column_blocks": 4},
    "it.em@": {"dim": 6, "column_blocks": 2},
    "tags": {"dim": 2, "column_blocks": 2},
}


def on_nodes(nodes, **options):
    return partial(forked_backend, nodes=nodes, **options)


def in_blocks(folder, sharding, **sections):
    return Case(folder, shardings=[sharding] * 3 + ["auto"], tables=BLOCKS).update(**sections)


def planned(case, table="user"):
    return [(event["tables"][table]["sharding"], event["tables"][table]["ranks"]) for event in case.events("planned")]


def stored_fingerprint(case):
    return fingerprint.of_checkpoint(CheckpointRef(case.store.location, History(case.store, print).newest()))


@pytest.mark.parametrize(
    ("sharding", "nodes", "exchange", "ranks"),
    [
        ("replicated", "aaa", "auto", ["0-2"]),
        ("column_wise", "aaa", "auto", ["0-2"]),
        ("table_row_wise", "abab", "pooled", ["0-1", "2-3"]),
        ("table_row_wise", "abb", "rows", ["0", "1-2"]),
    ],
)
def test_without_microbatches_each_matches_pytorch(tmp_path, sharding, nodes, exchange, ranks):
    case = in_blocks(tmp_path, sharding, train={"max_steps": 23}, data={"eval_fraction": 0.1})
    case.update(tables={name: {"exchange": exchange} for name in BLOCKS})
    case.update(tables={"it.em@": {"columns": ["item", {"name": "history", "weights": "history_weights"}]}})
    result = case.train(len(nodes), on_nodes(nodes))
    assert planned(case)[0] in [(sharding, one) for one in ranks]
    assert_same(case.weights(), expected_weights(case))
    assert result["fingerprint"] == stored_fingerprint(case)


@contextmanager
def pinning_in_turn(shardings):
    """Each new plan gives the tables in `BLOCKS` the next sharding."""
    turns = iter(shardings)

    def plan(planning, workers, current):
        pin = next(turns)
        tables = tuple(replace(one, pin=pin) if one.name in BLOCKS else one for one in planning.workload.tables)
        return search.find_plan(replace(planning.workload, tables=tables), planning._cluster_of(workers), current)

    with mock.patch.object(Planning, "plan", plan):
        yield


@pytest.mark.soak
def test_a_resize_from_each_sharding_to_every_other_changes_no_bit(tmp_path):
    # A tour that takes each pair once, in its direction.
    tour = SHARDINGS[:1]
    for new in range(1, len(SHARDINGS)):
        tour += [SHARDINGS[new], *(one for old in SHARDINGS[1:new] for one in (old, SHARDINGS[new])), SHARDINGS[0]]
    assert sorted(itertools.pairwise(tour)) == sorted(itertools.permutations(SHARDINGS, 2))
    settings = {"train": {"microbatches": 4, "max_steps": len(tour) + 2}, "checkpoint": {"every_steps": 4}}
    sizes = itertools.cycle([3, 4, 2, 3, 2, 4])
    case = in_blocks(tmp_path / "resized", "auto", **settings)
    case.scripted(*({"step": step, "do": f"resize {next(sizes)}"} for step in range(len(tour) - 1)))
    with pinning_in_turn(tour):
        result = case.train("2:4", on_nodes("aabb"))
    case.assert_all_fired()
    assert [sharding for sharding, _ in planned(case)] == tour
    assert_same(case.weights(), expected_weights(case))
    calm = in_blocks(tmp_path / "calm", "table_wise", **settings).train(1)
    assert result["fingerprint"] == calm["fingerprint"] == stored_fingerprint(case)


@pytest.mark.parametrize(("peer_steps", "kernel"), [(None, "auto"), (3, "fbgemm")])
def test_they_recover_to_the_same_bits(tmp_path, peer_steps, kernel):
    settings = {"train": {"microbatches": 6}, "optimizer": {"kernel": kernel}, "tables": BLOCKS}
    case = Case(
        tmp_path / "killed", shardings=["column_wise", "table_row_wise", "replicated", "replicated"], **settings
    )
    case.update(checkpoint={"every_steps": 5, "peer_every_steps": peer_steps, "memory": "1MiB"})
    case.scripted({"step": 7, "rank": 0, "do": "kill"}).update(model={"args": {"rough": True}})
    result = case.train("3:4", on_nodes("abab"))
    case.assert_all_fired()
    assert case.events("recovered")[0]["source"] == ("peers" if peer_steps else "storage")
    calm = Case(tmp_path / "calm", shardings=["table_wise"] * 4, model={"use": f"{MODELS}:Rough"}, **settings)
    assert result["fingerprint"] == calm.train(1)["fingerprint"] == stored_fingerprint(case)


def test_blocks_of_an_elementwise_optimizer_change_nothing_and_may_change_on_a_resume(tmp_path):
    settings = {
        "train": {"microbatches": 4},
        "optimizer": {"sparse": {"type": "adam"}},
        "precision": {"tables": "fp16"},
    }
    whole, cut = (Case(tmp_path / name, **settings) for name in ("whole", "cut"))
    cut.train(1, train__max_steps=5)
    blocks = {"tables__user__sharding": "column_wise", "tables__user__storage": "disk"}
    cut.train(2, train__max_steps=12, tables__user__column_blocks=4, checkpoint__every_steps=3, **blocks)
    result = cut.train(1, tables__user__column_blocks=2)
    assert result["fingerprint"] == whole.train(1)["fingerprint"] == stored_fingerprint(cut)


def test_blocks_that_change_what_is_learned_cannot_change_and_rows_are_read_and_changed_whole(tmp_path):
    case = in_blocks(tmp_path, "column_wise", train={"max_steps": 4})
    case.train(2)
    with pytest.raises(UserError, match=r"tables\.user\.column_blocks: 4 -> 2"):
        case.train(2, tables__user__column_blocks=2)
    reference = Reference(case.job()).train(4)
    gradient = np.zeros((50, 6), np.float32)
    gradient[[3, 40]] = np.arange(12).reshape(2, 6)
    with shardwise.RowStore(case.run_dir) as rows:
        rows.apply("it.em@", [3, 40], gradient[[3, 40]])
        reference.apply("it.em@", [3, 40], reference.tables["it.em@"].new_tensor(gradient))
        assert_same({"w": rows.read("it.em@", range(50))}, {"w": reference.weights()["tables.it.em@.weight"]})
        rows.save("it.em@", tmp_path / "rows.parquet")
        rows.load("it.em@", tmp_path / "rows.parquet")
    case.train(1, train__max_steps=9)
    assert_same(case.weights(), reference.train(9).weights())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"sharding": "column_wise"}, "needs column_blocks of 2 or more"),
        ({"column_blocks": 3}, r"column_blocks \(3\) must divide the dim \(8\); use one of 1, 2, 4, 8"),
        ({"sharding": "replicated", "storage": "disk"}, "remove storage"),
        ({"sharding": "replicated", "exchange": "pooled"}, "remove exchange: pooled"),
    ],
)
def test_settings_that_cannot_work_are_refused(case, table, message):
    with pytest.raises(UserError, match=message):
        case.update(tables={"user": table}).job()


def test_each_worker_is_sent_only_its_own_files_of_a_checkpoint(tmp_path):
    case = Case(tmp_path, shardings=["row_wise"] * 3 + ["replicated"], checkpoint={"every_steps": 1})
    case.train(3, train__max_steps=2)
    source = CheckpointRef(case.store.location, History(case.store, print).newest())
    placements = {name: Placement(table.rows, "row_wise", range(3)) for name, table in case.job().tables.items()}
    plan = Plan(3, placements | {"flag": Placement.whole(2, 2)})
    writers = [{file.key.split("rows-")[1][0] for file in own.files} for own in reader.by_rank(source, plan)]
    assert writers == [{"0"}, {"1"}, {"0", "2"}], "only rank 0 has saved the replicated table"
    with mock.patch.object(reader, "files_of", side_effect=AssertionError("a listing was read")):
        reader.fill_from_layers(replace(source, files=()), {"user": [Rows("user", 0, 101)]}, None)


def test_a_table_without_blocks_shows_no_change_of_them(case):
    plain = case.update(optimizer={"sparse": {"type": "sgd"}}).job()
    found = changes(plain, case.job(optimizer__sparse__max_norm=1, tables__user__column_blocks=1))
    assert [change.key for change in found] == ["optimizer.sparse.max_norm"]
