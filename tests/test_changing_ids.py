"""Ids that come and go in exact tables, and the row of unknown ids."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import shardwise
from orchestrator.checkpoint.initial_rows import initial_values
from orchestrator.data import id_counts, vocabulary
from orchestrator.job.workload import table_spec
from orchestrator.prepare import vocabularies
from shardwise import RowStore
from tests.support.reading import write_parquet
from tests.support.reference import Reference
from tests.support.runs import Case, assert_same, clicks
from tests.support.streams import rows_by_step
from tests.support.vocabularies import Updater, mapping


class PlainVocabulary:
    """The rules of admission and eviction, in dictionaries."""

    def __init__(self, room, min_count, evict):
        self.room, self.min_count, self.evict = room, min_count, evict
        self.counts, self.last_seen, self.admitted, self.updates = Counter(), {}, set(), 0

    def add(self, ids):
        self.updates += 1
        self.counts.update(ids)
        self.last_seen |= dict.fromkeys(ids, self.updates)
        wanted = [one for one in set(ids) - self.admitted if self.counts[one] >= self.min_count]
        unused = sorted(self.admitted - set(ids), key=lambda one: (self.last_seen[one], xxhash.xxh64_intdigest(one)))
        evicted = unused[: max(len(self.admitted) + len(wanted) - self.room, 0) if self.evict else 0]
        self.admitted -= set(evicted)
        for one in evicted:
            del self.counts[one]
        wanted.sort(key=lambda one: (-self.counts[one], xxhash.xxh64_intdigest(one)))
        self.admitted |= set(wanted[: self.room - len(self.admitted)])
        return evicted


@pytest.mark.parametrize("seed", range(8))
def test_admission_and_eviction_follow_their_rules_in_any_number_of_partitions(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    room, min_count, evict = int(random.integers(20, 200)), 1 + seed % 3, seed % 4 > 0
    rounds = [(random.zipf(1.2, random.integers(400)) % 150 + 25 * number).astype("S").tolist() for number in range(12)]
    every_id = sorted({one for ids in rounds for one in ids})

    def rows_after_each_round(name):
        updater = Updater(Case(tmp_path / name, rows=1), rows=room + 1, min_count=min_count, evict=evict)
        plain, history = PlainVocabulary(room, min_count, evict), [{}]
        for ids in rounds:
            update, evicted = updater.add(ids), plain.add(ids)
            found = updater.vocabulary(pa.array(every_id, pa.large_binary())).tolist()
            rows = {one: row for one, row in zip(every_id, found, strict=True) if row}
            assert rows.keys() == plain.admitted and sorted(rows.values()) == list(range(1, len(rows) + 1))
            assert update.evicted_rows.tolist() == sorted(history[-1][one] for one in evicted)
            assert all(rows[one] == row for one, row in history[-1].items() if one not in evicted)
            assert len(updater.mapping.layers) <= 4
            history.append(rows)
        return history, max(len(layer.files) for layer in updater.mapping.layers)

    whole, files = rows_after_each_round("whole")
    monkeypatch.setattr(vocabularies, "MERGED_ENTRIES", 60)
    monkeypatch.setattr(vocabularies, "PARTITION_ENTRIES", 50)
    monkeypatch.setattr(id_counts, "HELD_ENTRIES", 40)
    monkeypatch.setattr(id_counts, "_BATCH_ENTRIES", 8)
    cut, more_files = rows_after_each_round("cut")
    assert cut == whole and files == 1 < more_files


def test_a_small_change_writes_little_and_one_key_opens_one_file_a_layer(case, monkeypatch):
    monkeypatch.setattr(vocabularies, "PARTITION_ENTRIES", 500)
    updater = Updater(case, rows=10_000)
    (first,) = updater.add([b"%d" % n for n in range(4000)]).mapping.layers
    old, new = updater.add([b"new", b"7"]).mapping.layers
    assert (old, len(old.files), new.entries) == (first, 8, 2)
    opened = updater.vocabulary
    assert opened(pa.array([b"8"], pa.large_binary()))[0] > 0 and len(opened._opened) == 2

    case.store.put("ids.arrow", vocabulary.as_one_file(opened.with_rows))
    from_export = vocabulary.Vocabulary(case.store.location, ((vocabulary.VocabularyFile("ids.arrow"),),))
    wanted = pa.array([b"new", *(b"%d" % n for n in range(4001))], pa.large_binary())
    assert from_export(wanted).tolist() == opened(wanted).tolist() and len(from_export) == 4001


def test_a_streamed_run_admits_ids_as_it_goes_with_the_same_bits_on_any_workers(tmp_path):
    settings = {
        "data": {"stream": True, "shuffle_window": 32},
        "tables": {"tags": {"ids": "exact", "rows": 1001, "min_count": 2}, "user": {"ids": "exact", "rows": 21}},
        "train": {"epochs": 2, "max_steps": 24},
    }
    settings["tables"]["user"] |= {"evict": True, "unknown_rate": 0.5}
    calm = Case(tmp_path / "calm", **settings).scripted()
    result = calm.train(1)
    counts = Counter(str(tag) for tags in clicks(641)["tags"].to_pylist() for tag in tags)
    assert set(mapping(calm)["tags"]) == {tag for tag, count in counts.items() if count >= 2}
    updates = [event for event in calm.events("ids") if event["table"] == "user"]
    assert [event["step"] for event in updates] == [0, 1, 3, 7, 15] and updates[1]["evicted"]

    rough = Case(tmp_path / "rough", **settings, checkpoint={"every_steps": 5, "keep": 1}).scripted(
        {"step": 2, "do": "resize 2"}, {"step": 8, "rank": 1, "do": "kill"}, {"step": 14, "do": "stop"}
    )
    assert rough.train("1:3") is None
    assert rough.train(2) == result
    rough.assert_all_fired()


def test_a_streamed_run_with_exact_ids_matches_pytorch(case):
    case.update(data={"stream": True, "shuffle_window": 64}, tables={"tags": {"ids": "exact", "rows": 1001}})
    case.scripted(watch=True).train(1, tables__tags__unknown_rate=0)
    reference = Reference(case.job(), mapping(case))
    reference.rows_of = rows_by_step(case, 641).__getitem__
    assert_same(case.weights(), reference.train(20).weights())


def day(folder, users):
    case = Case(folder, tables={"user": {"ids": "exact", "rows": 11, "evict": True}}, train={"microbatches": 2})
    table = clicks(64).set_column(3, "user", pa.array([f"u{users[n % len(users)]}" for n in range(64)]))
    write_parquet(case.folder / "clicks.parquet", table)
    return case


def test_peer_memory_does_not_bring_back_the_rows_that_a_start_has_reset(tmp_path):
    (parent := day(tmp_path / "parent", range(10))).scripted().train(1)
    results = []
    saved = {"step": 2, "do": "await run/checkpoints/step-0000000000.json"}
    for name, ranks in (("calm", []), ("first", [0]), ("second", [1])):
        kills = ({"step": 3, "rank": rank, "do": "kill"} for rank in ranks)
        case = day(tmp_path / name, range(10, 20)).scripted(saved, *kills)
        case.update(checkpoint={"memory": "1MiB", "peer_every_steps": 5, "every_steps": 100})
        case.update(tables={"user": {"sharding": "table_wise"}})
        results.append(case.train(2, train__start_from=parent.run_dir, train__max_steps=6))
        case.assert_all_fired()
    assert results[0] == results[1] == results[2]


def test_the_next_days_run_evicts_the_unseen_and_resets_their_rows_and_state(tmp_path):
    monday, tuesday = day(tmp_path / "monday", range(10)), day(tmp_path / "tuesday", range(4, 13))
    monday.train(1)
    tuesday.train(2, train__start_from=monday.run_dir, train__max_steps=0)
    assert "Table user has 10 ids, 3 of them new. The 3 longest unseen made room." in tuesday.said
    old, new = mapping(monday)["user"], mapping(tuesday)["user"]
    assert len(old.keys() - new.keys()) == 3 and old.keys() - new.keys() < {"u0", "u1", "u2", "u3"}

    def saved(case):
        RowStore(case.run_dir).save("user", case.folder / "user.parquet")
        return {row.pop("id"): row for row in pq.read_table(case.folder / "user.parquet").to_pylist()}

    before, after = saved(monday), saved(tuesday)
    assert all(after[user] == before[user] for user in old.keys() & new.keys())
    for user in new.keys() - old.keys():
        fresh = initial_values(table_spec(tuesday.job(), "user"), np.array([new[user]]), 0)
        assert [np.ravel(values).tolist() for values in after[user].values()] == [
            values.ravel().tolist() for values in fresh.values()
        ]


def test_the_row_of_unknown_ids_learns_what_rare_ids_are_like(tmp_path):
    """Known users hardly click, and those who come only once mostly do."""
    random = np.random.default_rng(0)
    is_new = random.random(4000) < 0.3
    users = np.where(is_new, np.arange(100, 4100), random.integers(20, size=4000))
    write_parquet(tmp_path / "log", pa.table({"label": random.random(4000) < 0.1 + 0.8 * is_new, "user": users}))

    def gap_to_the_truth(name, **table):
        case = Case(tmp_path / name, rows=1)
        case.document = {
            "data": {"train": "../log", "label": "label"},
            "tables": {"user": {"ids": "exact", "dim": 4} | table},
            "model": {"use": "dcn_v2"},
            "optimizer": {"sparse": {"lr": 0.3}},
            "train": {"global_batch": 100, "epochs": 4},
        }
        case.update().train(1)
        first = initial_values(table_spec(case.job().with_rows({"user": 9}), "user"), np.array([0]), 0)["weight"]
        moved = np.abs(RowStore(case.run_dir).read("user", ["never seen"]) - first).max()
        shardwise.export(case.run_dir, case.folder / "model")
        return moved, abs(shardwise.load(case.folder / "model").predict([{"user": "never seen"}])[0] - 0.9)

    moved, gap = gap_to_the_truth("default")
    assert moved > 0.1 > gap and gap_to_the_truth("never", unknown_rate=0)[0] == 0
