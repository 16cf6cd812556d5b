"""`data.stream`: every row once, in one order on any workers."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwise
from orchestrator.checkpoint.history import History
from orchestrator.cli import defaults
from orchestrator.data import pieces
from orchestrator.data.stream import blocks, files
from orchestrator.errors import StorageError, UserError
from orchestrator.job.load import load_job
from tests.support.reading import drafted, write_parquet
from tests.support.reference import Reference
from tests.support.runs import Case, assert_same, clicks, in_soak
from tests.support.streams import rows_by_step, streamed

STREAM = {"stream": True, "shuffle_window": 96}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_TEXT_BLOCK_BYTES", 150)
    monkeypatch.setattr(blocks, "_LEAST_GROUP_BYTES", 400)
    monkeypatch.setattr(files, "_LEAST_TEXT_BYTES", 100)
    monkeypatch.setattr(pieces, "_PIECE_ROWS", 13)


def numbered_job(path, batch=16, microbatches=4, **data):
    """Its only dense value is the row's number."""
    data = {"train": str(path), "label": "label", "dense": "n", "dense_transform": "none", "stream": True} | data
    train = {"global_batch": batch, "microbatches": microbatches}
    return load_job({"data": data, "tables": {"user": {"rows": 9}}, "train": train, "checkpoint": {"retry_s": 0.2}})


def write_rows(path, numbers, bad=()):
    rows = [{"n": n, "label": 7 if n in bad else n % 2, "user": f"u{n % 5}"} for n in numbers]
    text = "A title\nof two lines\nn,label,user\n" + "".join(
        f"{row['n']},{row['label']},{row['user']}\n" for row in rows
    )
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        schema = pa.schema({"n": pa.int64(), "label": pa.int64(), "user": pa.string()})
        pq.write_table(pa.Table.from_pylist(rows, schema), path, row_group_size=1 + len(rows) % 37)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


def numbers_of(batches):
    return [batch.dense[:, 0].astype(int).tolist() for batch in batches]


@pytest.mark.parametrize("seed", [*range(12), *map(in_soak, range(12, 24))])
def test_every_row_comes_once_an_epoch_and_reading_can_begin_at_any_step(tmp_path, small_blocks, seed):
    random = np.random.default_rng(seed)
    suffixes = ["parquet"] if seed % 3 == 0 else ["parquet", "csv", "gz", "jsonl"]
    ends = np.cumsum([60, *random.choice([0, 1, 2, 30, 200], random.integers(12))]).tolist()
    bad = set(random.integers(ends[-1], size=5 * (seed % 2)).tolist())
    for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        write_rows(tmp_path / f"{number:02}.{random.choice(suffixes)}", range(start, stop), bad)
    settings = {"skip_bad_rows": 5, "shuffle_window": int(random.integers(1, 90))}
    if seed % 4 == 1:
        settings["filter"] = "user != 'u3'"
    job = numbered_job(tmp_path, int(random.integers(6, 40)), int(random.integers(1, 7)), **settings)
    kept = [n for n in range(ends[-1]) if "filter" not in settings or n % 5 != 3]

    epoch = streamed(job)
    steps, cursors = [], []
    for step, batch in enumerate(epoch):
        assert 0 < batch.samples == batch.global_samples <= job.train.global_batch
        steps += numbers_of([batch])
        cursors.append(epoch.cursor_at(step))
    assert sorted(n for step in steps for n in step) == [n for n in kept if n not in bad]
    assert epoch.skipped_rows == len(bad.intersection(kept))
    assert [cursor.samples for cursor in cursors] == np.cumsum([0, *map(len, steps[:-1])]).tolist()
    for step in random.integers(len(steps), size=3):
        rest = streamed(job, cursor=cursors[step], step=step)
        assert numbers_of(rest) == steps[step:]
        assert rest.cursor_at(len(steps)) == epoch.cursor_at(len(steps))
    assert numbers_of(streamed(job, epoch=1)) != steps


def test_uneven_parquet_files_still_give_full_batches(tmp_path):
    for number, rows in enumerate([range(1), range(1, 900), range(900, 903), range(903, 1000)]):
        write_rows(tmp_path / f"{number}.parquet", rows)
    assert [len(step) for step in numbers_of(streamed(numbered_job(tmp_path, 64)))] == [64] * 15 + [40]


def test_the_streamed_order_never_changes(tmp_path):
    for number in range(3):
        write_rows(tmp_path / f"{number}.parquet", range(40 * number, 40 * number + 40))
    steps = numbers_of(streamed(numbered_job(tmp_path, 8, 2, shuffle_window=32), epoch=1))
    assert [steps[0], steps[-1]] == [[51, 54, 46, 41, 27, 20, 28, 23], [9, 12, 17, 10, 119, 109, 111, 110]]


def test_only_a_few_of_many_files_are_opened_before_the_first_step(tmp_path, monkeypatch):
    for number in range(300):
        write_rows(tmp_path / f"{number:03}.parquet", range(3 * number, 3 * number + 3))
    opened = set()
    real = files.Describer.describe
    monkeypatch.setattr(
        files.Describer, "describe", lambda self, name, *more: opened.add(name) or real(self, name, *more)
    )
    batches = iter(streamed(numbered_job(tmp_path, shuffle_window=16)))
    first = numbers_of([next(batches)])
    assert len(opened) < 30
    assert sorted(n for step in first + numbers_of(batches) for n in step) == list(range(900))


def test_failing_storage_is_retried_and_then_ends_the_batches(tmp_path, monkeypatch, small_blocks):
    write_rows(tmp_path / "a.parquet", range(200))
    job = numbered_job(tmp_path, shuffle_window=32)
    calm = numbers_of(streamed(job))
    calls, real = [], blocks.read_pieces

    def flaky(*arguments):
        calls.append(None)
        if fails(len(calls)):
            raise OSError(5, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(blocks, "read_pieces", flaky)
    fails = lambda call: call in (3, 7, 8)  # noqa: E731
    assert numbers_of(streamed(job)) == calm and len(calls) > 8
    fails = lambda call: True  # noqa: E731
    assert numbers_of(batches := streamed(job)) == []
    assert isinstance(batches.error, StorageError) and "Input/output error" in str(batches.error)


def test_labels_in_order_and_uneven_streams_get_warnings(tmp_path, capsys):
    rows = np.arange(4000)
    for name, labels in (("mixed", rows % 2), ("sorted", rows // 3000)):
        write_parquet(tmp_path / name, pa.table({"n": rows, "label": labels, "user": rows}), row_group_size=500)
    list(streamed(numbered_job(tmp_path / "mixed")))
    assert capsys.readouterr().out == ""
    list(streamed(numbered_job(tmp_path / "sorted")))
    assert capsys.readouterr().out.count("sorted or grouped by its label") == 1
    list(streamed(numbered_job(tmp_path / "mixed", filter="n < 1000")))
    assert "some streams have run out of rows" in capsys.readouterr().out


def test_a_streamed_run_matches_pytorch_and_keeps_its_bits_through_resizes_and_kills(tmp_path):
    settings = {"data": STREAM | {"eval_fraction": 0.1}, "train": {"epochs": 2, "max_steps": None}}
    calm = Case(tmp_path / "calm", **settings).scripted(watch=True)
    result = calm.train(1)
    steps = rows_by_step(calm, 641)
    assert (result["steps"], result["samples"], result["eval_samples"]) == (38, 2 * 577, 64)
    assert [sorted(n for step in epoch for n in step) for epoch in (steps[:19], steps[19:])] == [list(range(577))] * 2
    reference = Reference(calm.job())
    reference.rows_of = steps.__getitem__
    assert_same(calm.weights(), reference.train(38).weights())
    assert not calm.store.list("cache")

    rough = Case(
        tmp_path / "rough", **settings, checkpoint={"every_steps": 10, "peer_every_steps": 4, "memory": "1MiB"}
    )
    rough.update(tables={"tags": {"storage": "disk"}}).scripted(
        {"step": 1, "do": "resize 2"},
        {"step": 13, "rank": 1, "do": "kill"},
        {"step": 15, "do": "reach 2"},
        {"step": 17, "do": "resize 5"},
        {"step": 22, "rank": 3, "do": "kill"},
        {"step": 25, "do": "stop"},
    )
    assert rough.train("1:5", workers__max=5) is None
    assert rough.train(3) == result
    rough.assert_all_fired()
    assert [event["source"] for event in rough.events("recovered")] == ["peers", "peers"]
    assert rough.events("step")[-1]["samples"] == result["samples"]


def test_without_shuffling_a_streamed_run_equals_a_cached_one(tmp_path):
    settings = {"data": {"shuffle": False}, "train": {"microbatches": 4, "max_steps": 25}}
    cached = Case(tmp_path / "cached", **settings).train(1)
    assert Case(tmp_path / "streamed", **settings).train(2, data__stream=True) == cached


def test_a_late_bad_row_saves_and_stops_and_the_run_can_then_skip_it(tmp_path):
    def with_bad_row(name):
        data = {"train": "log", "stream": True, "shuffle_window": 32}
        case = Case(tmp_path / name, data=data, train={"epochs": 1, "max_steps": None})
        for number in range(16):
            table = clicks(40, seed=number)
            if number == 9:
                table = table.set_column(0, "label", pa.array([0] * 30 + [7] + [1] * 9))
            write_parquet(case.folder / "log" / f"{number}.parquet", table)
        return case

    case = with_bad_row("late")
    with pytest.raises(UserError, match=r"9.parquet, row 31, column label(?s:.*)carries on from step (\d+)") as caught:
        case.train(2)
    saved = History(case.store, print).newest().step
    assert saved == case.events("step")[-1]["step"] > 0 and f"step {saved}." in str(caught.value)
    result = case.train(1, data__skip_bad_rows=1)
    assert (result["samples"], result["skipped_rows"]) == (639, 1)
    assert with_bad_row("skipping").train(1, data__skip_bad_rows=1) == result


def test_a_resume_notices_changed_files(case):
    case.update(data=STREAM).train(1, train__max_steps=2)
    pq.write_table(clicks(641, seed=1), case.folder / "clicks.parquet", row_group_size=100)
    with pytest.raises(UserError, match=r"clicks\.parquet has other content"):
        case.train(1)


def test_dense_statistics_come_from_a_sample_and_go_into_the_export(case):
    case.update(data=STREAM | {"transforms": {"x": "standardize", "row": {"buckets": 4}}, "eval": "clicks.parquet"})
    result = case.train(1, train__max_steps=3)
    mean, deviation = History(case.store, print).newest().origin.statistics["x"]
    assert abs(mean) < 0.2 and 0.8 < deviation < 1.2
    assert shardwise.evaluate(case.run_dir, case.folder / "clicks.parquet")["auc"] == pytest.approx(result["auc"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__drop_last": True}, "drop_last: streams may end at different steps"),
        ({"tables__user": "{ids: exact}"}, "tables.user.rows is missing"),
        ({"data__follow": True}, "data.follow trains on each file once; remove train.epochs"),
        ({"data__follow": True, "train__epochs": 1, "data__eval_fraction": 0.1}, "remove eval_fraction"),
        ({"data__stream": False}, "shuffle_window needs stream or follow"),
        ({"data__settle_s": 1}, "settle_s needs follow"),
        ({"tables__user__evict": True}, "evict needs ids: exact"),
        ({"tables__user": "{ids: exact, rows: 9, min_count: 2, unknown_rate: 0.1}"}, "unknown_rate needs"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(case, settings, message):
    with pytest.raises(UserError, match=message):
        case.update(data=STREAM).job(**settings)


def test_init_streams_only_large_data(tmp_path, monkeypatch):
    write_parquet(tmp_path / "data", clicks(641))
    assert not drafted(tmp_path / "data").data.stream
    monkeypatch.setattr(defaults, "_STREAMED_ROWS", 600)
    assert drafted(tmp_path / "data").data.stream
