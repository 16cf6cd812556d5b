"""`shardwise serve`, over real connections."""

import gc
import json
import os
import re
import shutil
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwise
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.reader import files_of
from orchestrator.errors import StorageError, UserError
from orchestrator.serving import model as model_module
from orchestrator.serving.server import app, follower
from orchestrator.serving.server.listen import check_access
from orchestrator.serving.server.preparing import Preparer
from orchestrator.store.temporary import MARKER
from tests.support import runs
from tests.support.nodes import driver, free_port, ray_nodes
from tests.support.retrieval import RetrievalCase
from tests.support.runs import ROOT, SHARDWISE, Case, clicks, in_soak, wait_until
from tests.support.serving import Client, exported, served, varied_case, varied_clicks
from tests.support.streams import following

ROWS = varied_clicks(40, seed=5).to_pylist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    case = varied_case(tmp_path_factory.mktemp("din"), train={"max_steps": 3})
    case.train()
    return exported(case, "model")


def scores_at(case, step=None, rows=ROWS):
    return shardwise.load(exported(case, "expected", step=step)).predict(rows).tolist()


def wait_for_step(client, step):
    wait_until(lambda: client.ok("/health") == {"step": step})


@contextmanager
def steady_requests(client, rows=ROWS):
    """Yields the distinct answers, which two clients collect until the block ends."""
    answers, stop = set(), threading.Event()

    def ask():
        while not stop.is_set():
            answer = client.ok("/predict", {"rows": rows})
            answers.add((answer["step"], tuple(answer["predictions"])))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield answers
        finally:
            stop.set()
        for one in clients:
            one.result()


def test_it_answers_as_predict_does_and_describes_itself(folder):
    model = shardwise.load(folder)
    with served(folder, memory_bytes=0) as client:
        assert client.ok("/predict", {"rows": ROWS}) == {"predictions": model.predict(ROWS).tolist(), "step": 3}
        rows = [{name: value for name, value in row.items() if name != "user"} for row in ROWS]
        answer = client.ok("/predict", {"rows": rows, "context": {"user": "u7"}})
        assert answer["predictions"] == model.predict([row | {"user": "u7"} for row in rows]).tolist()
        assert client.ok("/predict", {"rows": []}) == {"predictions": [], "step": 3}
        assert client.ok("/health") == {"step": 3}
        metrics = client.ok("/metrics")
        assert 'shardwise_serve_requests_total{route="predict",status="200"} 3.0' in metrics
        assert "shardwise_serve_step 3.0" in metrics
        paths = client.ok("/openapi.json")["paths"]
        assert set(paths) == {"/predict", "/recommend", "/health", "/metrics"}
        assert (
            "context" in paths["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        )


@pytest.mark.parametrize("name", ["table-2.safetensors", "dense.safetensors", "ids-0.arrow"])
def test_a_half_copied_export_is_refused_by_every_reader(folder, tmp_path, name):
    file = shutil.copytree(folder, copy := tmp_path / "copy") / name
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    pq.write_table(pa.Table.from_pylist(ROWS), rows := tmp_path / "rows.parquet")
    serve = partial(shardwise.serving_app, memory_bytes=0)
    for read in (shardwise.load, serve, lambda one: shardwise.predict(one, rows, tmp_path / "scores.parquet")):
        with pytest.raises(UserError, match=f"{name} has been damaged or edited"):
            read(copy)
    file.write_bytes(content[: len(content) // 2])
    described = json.loads((copy / "shardwise.json").read_text())
    del described["checksums"]  # as in an older export
    (copy / "shardwise.json").write_text(json.dumps(described))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        shardwise.load(copy)


@pytest.mark.parametrize("name", ["table-2.safetensors", "ids-0.arrow"])
def test_a_file_that_is_overwritten_stops_the_answers_and_one_that_is_replaced_does_not(folder, tmp_path, name):
    file = shutil.copytree(folder, copy := tmp_path / "copy") / name
    model = shardwise.load(copy, memory_bytes=0)
    with served(copy, memory_bytes=0) as client:
        answer = client.ok("/predict", {"rows": ROWS})
        (tmp_path / "other").write_text("other")
        os.replace(tmp_path / "other", copy / "table-1.safetensors")
        assert client.ok("/predict", {"rows": ROWS}) == answer
        file.write_bytes(b"")
        for status, body in (client.request("/predict", {"rows": ROWS}), client.request("/health")):
            assert status == 503 and f"{name} was overwritten" in body["error"]
    with pytest.raises(StorageError, match=f"{name} was overwritten"):
        model.predict(ROWS)


def test_a_path_that_is_no_run_and_no_export_is_named(folder):
    for path in (folder / "absent", folder / "shardwise.json"):
        with pytest.raises(UserError, match="holds no run and no export"):
            shardwise.serving_app(path)


def test_bad_input_gets_a_4xx_status_and_an_error_that_names_the_place(folder):
    row = ROWS[0]
    with served(folder, max_rows=5, max_body_bytes=5000) as client:
        for path, body, status, message in [
            ("/predict", b"{", 400, "The body: Invalid JSON"),
            ("/predict", b"\xff", 400, "The body: Invalid JSON"),
            ("/predict", b"[" * 4000, 400, "The body: Invalid JSON"),
            ("/predict", {}, 400, "rows: Field required"),
            ("/predict", {"rows": [row, 3]}, 400, r"rows\[1\]: "),
            ("/predict", {"rows": [row], "contxt": {}}, 400, "contxt: Extra inputs"),
            ("/predict", {"rows": [{"x": 1}]}, 400, "The rows have no column row, nor .*user"),
            ("/predict", {"rows": [{"x": 1, "roww": 1}]}, 400, "They have roww: if that is row, rename it"),
            ("/predict", {"rows": [row, row | {"x": "many"}]}, 400, "Row 2, column x: the value is 'many'"),
            ("/predict", {"rows": [row | {"item": 50}]}, 400, "Row 1, column item: .* from 0 to 49"),
            ("/predict", {"rows": [row | {"user": {"a": 1}}]}, 400, "Row 1, column user"),
            ("/predict", {"rows": [row | {"tags": [[1], [2]]}]}, 400, "column tags"),
            ("/predict", {"rows": [row | {"x": 10**400}]}, 400, "column x"),
            ("/predict", {"rows": [row] * 6}, 413, "over 5 rows"),
            ("/predict", {"rows": [row] * 100}, 413, "over 5,000 bytes"),
            ("/predict", {"rows": [{}] * 5, "context": {"tags": "1" * 4500}}, 413, "With the context in each"),
            ("/predict", iter([b" " * 3000] * 2), 413, "over 5,000 bytes"),
            ("/recommend", {"rows": [row]}, 400, "This model predicts labels"),
            ("/recommend", {"rows": [row], "k": 0}, 400, "k: Input should be greater"),
            ("/predict", None, 405, "Method Not Allowed"),
            ("/other", None, 404, "Not Found"),
        ]:
            found, answer = client.request(path, body)
            assert found == status and re.search(message, answer["error"]), (body, answer)
        assert len(client.ok("/predict", {"rows": [row] * 5})["predictions"]) == 5


def test_requests_beyond_the_limit_are_refused_while_others_wait_and_a_stalled_body_frees_its_place(
    folder, monkeypatch
):
    go_on, predict = threading.Event(), model_module.predict
    monkeypatch.setattr(model_module, "predict", lambda *arguments: go_on.wait(60) and predict(*arguments))
    body = {"rows": ROWS[:1]}
    with served(folder, max_requests=2, max_rows=3) as client, ThreadPoolExecutor() as pool:
        waiting = [pool.submit(client.ok, "/predict", body)]
        wait_until(lambda: "shardwise_serve_open_requests 1.0" in client.ok("/metrics"))
        assert client.request("/predict", {"rows": ROWS[:4]})[0] == 413 and not waiting[0].done()
        waiting.append(pool.submit(client.ok, "/predict", body))
        wait_until(lambda: "shardwise_serve_open_requests 2.0" in client.ok("/metrics"))
        status, answer = client.request("/predict", body)
        assert status == 503 and "2 requests already" in answer["error"]
        go_on.set()
        assert [one.result()["step"] for one in waiting] == [3, 3]

        monkeypatch.setattr(app, "_RECEIVE_S", 0.1)
        assert Client(client.port, {"Content-Length": "99"}).request("/predict", b"{")[0] == 408
        assert "shardwise_serve_open_requests 0.0" in client.ok("/metrics")


def test_a_token_is_needed_for_all_but_the_health(folder):
    with served(folder, token="secret") as client:
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            {"Authorization": "secret"},
            {"Authorization": "Bearer é"},
        ):
            stranger = Client(client.port, headers)
            assert [stranger.request("/predict", {"rows": []})[0], stranger.request("/metrics")[0]] == [401, 401]
        assert client.ok("/health") == {"step": 3}
        assert Client(client.port, {"Authorization": "Bearer secret"}).ok("/predict", {"rows": []})["step"] == 3


def test_an_address_other_than_loopback_needs_a_token_or_the_flag():
    for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        check_access(host, None, False)
    for host in ("0.0.0.0", "::", "", "a-name"):
        with pytest.raises(UserError, match="SHARDWISE_TOKEN"):
            check_access(host, None, False)
        check_access(host, "secret", False)
        check_access(host, None, True)
    with pytest.raises(UserError, match="Remove one"):
        check_access("127.0.0.1", "secret", True)


@pytest.mark.parametrize("memory_bytes", [0, in_soak(2**28)])
def test_it_follows_deltas_bases_edits_and_a_new_run_and_each_answer_is_of_one_step(
    tmp_path, monkeypatch, memory_bytes
):
    calls = []
    for name in ("_rows_of_deltas", "_differing_rows"):
        find = getattr(follower, name)
        monkeypatch.setattr(follower, name, lambda *given, name=name, find=find: calls.append(name) or find(*given))
    case = varied_case(tmp_path, checkpoint={"every_steps": 1, "keep": 100})
    case.train(1, train__max_steps=1)
    with served(case.run_dir, memory_bytes=memory_bytes) as client:
        with steady_requests(client) as answers:
            for last, workers in ((2, 2), (3, 1), (16, 2)):
                case.train(workers, train__max_steps=last)
                wait_until(lambda: any(step == last for step, _ in list(answers)))  # noqa: B023
        assert set(calls) == {"_rows_of_deltas", "_differing_rows"}
        assert [(step, list(scores)) for step, scores in sorted(answers)] == [
            (step, scores_at(case, step)) for step in sorted({step for step, _ in answers})
        ]

        def wait_for_scores(before):
            expected = scores_at(case)
            assert expected != before
            wait_until(lambda: client.ok("/predict", {"rows": ROWS})["predictions"] == expected)
            return expected

        scores = scores_at(case)
        shardwise.RowStore(case.run_dir).write("flag", [0, 1], np.ones((2, 8), np.float32))
        scores = wait_for_scores(scores)
        for settings in ({"optimizer__sparse__lr": 0.5}, {"train__seed": 9}, {"tables__tags__rows": 99}):
            shutil.rmtree(case.run_dir)
            case.train(1, train__max_steps=2, **settings)
            scores = wait_for_scores(scores)


def test_if_storage_fails_it_keeps_its_model_and_says_how_old_that_is(tmp_path):
    case = varied_case(tmp_path)
    case.train(1, train__max_steps=1)
    with served(case.run_dir, memory_bytes=0) as client:
        case.train(1, train__max_steps=2)
        wait_for_step(client, 2)
        answer = {"predictions": scores_at(case), "step": 2}
        run_dir = case.run_dir
        case.run_dir = run_dir.rename(tmp_path / "away")
        wait_until(lambda: "lists no checkpoint" in client.ok("/health").get("error", ""))
        assert client.ok("/health")["stale_s"] > 0 and client.ok("/predict", {"rows": ROWS}) == answer

        case.train(1, train__max_steps=3)
        file = case.run_dir / files_of(case.store, History(case.store, print).newest().layers[-1])[0].key
        whole = file.read_bytes()
        file.write_bytes(whole[::-1])
        file = run_dir / file.relative_to(case.run_dir)
        case.run_dir = case.run_dir.rename(run_dir)
        wait_until(lambda: "is damaged" in client.ok("/health").get("error", ""))
        assert client.ok("/predict", {"rows": ROWS}) == answer

        file.write_bytes(whole)
        wait_for_step(client, 3)
        assert client.ok("/predict", {"rows": ROWS})["predictions"] == scores_at(case)


def test_it_waits_for_a_followed_run_and_takes_its_new_and_evicted_ids(tmp_path, capsys):
    settings = {"data": {"train": "log", "follow": True}, "train": {"max_steps": None, "epochs": 1}}
    case = Case(tmp_path, tables={"user": {"ids": "exact", "rows": 30, "evict": True}}, **settings)
    (tmp_path / "log").mkdir()
    rows = [row | {"user": f"{number % 3}-{number}"} for number, row in enumerate(clicks(20).to_pylist())]

    def add_file(day):
        data = clicks(96, day).set_column(3, "user", [[f"{day}-{number % 20}" for number in range(96)]])
        pq.write_table(data, tmp_path / "log" / f"{day}.parquet")

    add_file(0)
    with following(case, 1) as caught_up:
        wait_until(lambda: runs.read_events(case.store))
        with served(case.run_dir) as client:
            for day in (1, 2):
                add_file(day)
                caught_up(96 * (day + 1))
                wait_for_step(client, 3 * (day + 1))
                assert client.ok("/predict", {"rows": rows})["predictions"] == scores_at(case, rows=rows)


@pytest.mark.parametrize(("task", "ids"), [("retrieval", "hash"), ("next_item", "exact")])
def test_it_recommends_as_the_model_does_and_frees_the_earlier_step(tmp_path, monkeypatch, request, task, ids):
    scorers, prepare = weakref.WeakSet(), Preparer.__call__
    monkeypatch.setattr(Preparer, "__call__", lambda self, scorer: scorers.add(scorer) or prepare(self, scorer))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    gc.disable()
    request.addfinalizer(gc.enable)
    case = RetrievalCase(tmp_path, task, ids=ids)
    case.train(train__max_steps=2)
    pq.write_table(pa.table({"item": range(30)}), tmp_path / "items.parquet")
    rows = case.rows.to_pylist()[:20]
    with served(case.run_dir, catalogue=tmp_path / "items.parquet" if ids == "hash" else None) as client:
        case.train(train__max_steps=4)
        wait_for_step(client, 4)
        wait_until(lambda: len(scorers) == 1)
        assert len(list(tmp_path.glob(f"shardwise-export-*/{MARKER}"))) == 1
        model = shardwise.load(exported(case, "model"))
        model.set_catalogue(list(range(30)) if ids == "hash" else None)
        assert client.ok("/recommend", {"rows": rows, "k": 4}) == model.recommend(rows, 4)._asdict() | {"step": 4}
        scores = client.ok("/predict", {"rows": rows})["predictions"]
        assert None in scores
        np.testing.assert_array_equal(np.array(scores, float), model.predict(rows))


def test_the_command_listens_on_loopback_with_its_limits_and_ends_on_sigterm(folder, tmp_path):
    log, scratch = tmp_path / "log", tmp_path / "scratch"
    command = [*SHARDWISE, "serve", folder.with_name("run"), "--port", "0", "--max-rows", "2"]
    with driver(command, log, env=os.environ | {"SHARDWISE_TOKEN": "secret", "TMPDIR": str(scratch)}) as server:
        port = wait_until(lambda: re.search(r"Serving on http://127.0.0.1:(\d+)", log.read_text()))[1]
        client = Client(int(port), {"Authorization": "Bearer secret"})
        assert client.ok("/predict", {"rows": ROWS[:2]})["step"] == 3
        assert client.request("/predict", {"rows": ROWS[:3]})[0] == 413
        assert Client(int(port)).request("/predict", {"rows": ROWS[:2]})[0] == 401
        refused = runs.shardwise("serve", folder, "--port", port)
        assert refused.returncode == 2 and "Choose another host or port" in refused.stderr
        server.send_signal(signal.SIGTERM)
        server.wait(30)
    assert "Traceback" not in log.read_text() and not list(scratch.glob("shardwise-*"))


@pytest.mark.soak
def test_replicas_under_ray_serve_follow_the_run(tmp_path):
    case = varied_case(tmp_path)
    case.train(1, train__max_steps=1)
    client, log = Client(free_port()), tmp_path / "log"
    command = [sys.executable, ROOT / "examples" / "serve_with_ray.py", case.run_dir, "--port", str(client.port)]
    with ray_nodes(2) as cluster, driver(command, log, env=os.environ | {"RAY_ADDRESS": cluster.address}) as serving:
        wait_until(lambda: "2 replicas" in log.read_text() or serving.poll() is not None)
        with steady_requests(client) as answers:
            wait_until(lambda: answers)
            case.train(1, train__max_steps=2)
            wait_until(lambda: {client.ok("/health")["step"] for _ in range(30)} == {2} and len(answers) == 2)
        assert answers == {(step, tuple(scores_at(case, step))) for step in (1, 2)}
        assert len({re.search(r"_created{.* (\S+)", client.ok("/metrics"))[1] for _ in range(60)}) == 2
