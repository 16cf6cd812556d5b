"""Faults on several real Ray nodes. New workers are slow to start, so each run meets many."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nodes import driver, is_running, pending_demand, pids_of, ray_nodes, status_of
from tests.support.reference import Reference, expected_weights
from tests.support.runs import assert_same, shardwise, wait_until


def seen_in_final_model(case):
    """The rows of each step, as the last generation that took that step saw them."""
    steps = {}
    for generation, step, rows in map(json.loads, (case.folder / "seen.jsonl").read_text().splitlines()):
        steps.setdefault(step, {}).setdefault(generation, []).extend(round(row * 641) for row in rows)
    return {step: sorted(tries[max(tries)]) for step, tries in steps.items()}


def test_a_run_follows_its_cluster_and_survives_it(case):
    case.update(train={"max_steps": 40}, checkpoint={"every_steps": 5}, workers={"hang_timeout_s": 5})
    case.update(data={"dense_transform": "none"}).scripted(
        {"step": 2, "do": "hold"},  # until a node arrives
        {"step": 6, "rank": 1, "do": "drain"},
        {"step": 6, "do": "hold"},
        {"step": 11, "do": "await node-added"},
        {"step": 11, "do": "hold"},
        {"step": 17, "do": "kill-node"},
        {"step": 22, "rank": 1, "do": "freeze"},
        watch=True,
    )
    with (
        ray_nodes(1) as cluster,
        driver(case.command("2:3", "--address", cluster.address), case.folder / "log") as run,
    ):
        wait_until(lambda: case.events("waiting"))
        wait_until(lambda: pending_demand(cluster) == 2)
        assert status_of(case.store)["state"] == "waiting"
        cluster.add_node()
        wait_until(lambda: case.fired(0))
        first = pids_of(case.store)
        cluster.add_node()
        wait_until(lambda: case.fired(3))
        cluster.add_node()
        (case.folder / "node-added").touch()
        wait_until(lambda: case.fired(6))
        survivor = pids_of(case.store)[0]
        wait_until(lambda: case.events("finished"))
        assert status_of(case.store)["step"] == 40
        assert run.wait(60) == 0
        wait_until(lambda: pending_demand(cluster) == 0)
    case.assert_all_fired()
    assert case.changes() == [
        ("resized", 3, 3),
        ("resized", 7, 2),
        ("resized", 12, 3),
        ("recovered", 15, 2),
        ("recovered", 20, 2),
    ]
    assert int((case.folder / "fired-5").read_text()) == first[0], "rank 0 kept its process through three resizes"
    assert survivor not in first
    said = (case.folder / "log").read_text()
    assert "workers.min is 2" in said
    assert "raylet" not in said
    reference = Reference(case.job()).train(40)
    assert_same(case.weights(), reference.weights())
    assert seen_in_final_model(case) == {step: sorted(reference.rows_of(step)) for step in range(40)}


@pytest.mark.soak
def test_faults_in_a_save_a_recovery_a_resize_and_an_evaluation_and_of_the_driver(case):
    case.update(checkpoint={"every_steps": 5}, data={"eval_fraction": 0.1}).scripted(
        {"in": "save", "step": 10, "do": "kill"},
        {"in": "restore", "step": 5, "rank": 1, "do": "kill"},
        {"step": 11, "do": "hold"},
        {"in": "reshard", "step": 12, "do": "kill"},
        {"step": 17, "do": "await nothing"},
        {"in": "evaluate", "step": 20, "rank": 1, "do": "kill"},
    )
    with ray_nodes(2, 1) as cluster:
        command = case.command("1:3", "--address", cluster.address)
        with driver(command, case.folder / "log") as first:
            wait_until(lambda: case.fired(4))
            second = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert (second.returncode, "in use by a running driver" in second.stderr) == (2, True)
            workers = pids_of(case.store)
            first.kill()
            assert shardwise("status", case.run_dir).stdout.startswith("interrupted at step")
            wait_until(lambda: not any(map(is_running, workers)) and pending_demand(cluster) == 0)
        with driver(case.command(2, "--address", cluster.address), case.folder / "log") as again:
            assert again.wait(120) == 0
    case.assert_all_fired()
    assert [event["step"] for event in case.events("started", "recovered")] == [0, 5, 10, 15, 20]
    assert_same(case.weights(), expected_weights(case))
    assert json.loads((case.run_dir / "result.json").read_text())["eval_samples"] == 64


A_TASK_ON_EACH_NODE = """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.init()
for node in ray.nodes():
    on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    ray.get(ray.remote(lambda: None).options(num_cpus=0, scheduling_strategy=on_node).remote())
"""


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_ray_job_submit_and_stop(case, tmp_path_factory):
    case.scripted({"step": 6, "do": "hold"})
    (case.folder / "model.py").write_text(Path(case.job().model.use.split(":")[0]).read_text())
    case.update(
        model={"use": "./model.py:Scripted"}, checkpoint={"every_steps": 100}
    )  # no save by the clock ends the hold
    case.run_dir = tmp_path_factory.mktemp("shared")
    with ray_nodes(1, 1, dashboard=True) as cluster:

        def ray_job(verb, *arguments):
            command = [
                Path(sys.executable).with_name("ray"),
                "job",
                verb,
                "--address",
                f"http://{cluster.webui_url}",
            ]
            return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)

        def submit(run_dir, *options):
            patience = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}})
            train = [
                sys.executable,
                "-m",
                "orchestrator",
                "train",
                "job.yaml",
                "--workers",
                "2",
                "--run-dir",
                run_dir,
            ]
            return ray_job(
                "submit", "--working-dir", case.folder, "--runtime-env-json", patience, *options, "--", *train
            )

        # These nodes share one folder for a job's files, which each deletes and fills again when it first needs them.
        unpacked = ray_job("submit", "--working-dir", case.folder, "--", sys.executable, "-c", A_TASK_ON_EACH_NODE)
        assert unpacked.returncode == 0, unpacked.stdout
        refused = submit("run")
        assert refused.returncode != 0
        assert "temporary directory" in refused.stdout
        assert submit(case.run_dir, "--no-wait", "--submission-id", "clicks").returncode == 0
        wait_until(lambda: case.fired(0))
        assert len({worker["node"] for worker in status_of(case.store)["workers"]}) == 2
        assert ray_job("stop", "--no-wait", "clicks").returncode == 0
        wait_until(lambda: status_of(case.store)["state"] == "stopped")
    assert [event["step"] for event in case.events("checkpoint", "stopped")] == [7, 7]
    case.train(1)  # elsewhere: the data and the model file have moved
    assert_same(case.weights(), expected_weights(case))


_FROM_A_RAY_DATASET = """
import json, sys
import pyarrow.parquet as pq, ray, shardwise
from orchestrator.prepare import rounds
rounds.SMALL_BYTES = 0  # so that Ray's tasks count the ids of each round
address, job, data, run = sys.argv[1:]
ray.init(address=address)
table = pq.read_table(data)
dataset = ray.data.from_arrow([table[start : start + 100] for start in range(0, len(table), 100)])
print(json.dumps(shardwise.train(job, run, 2, overrides={"data.train": dataset})))
"""


@pytest.mark.soak
def test_a_ray_dataset_is_streamed_with_exact_ids_on_ray_as_its_file_is_without(case):
    case.update(data={"stream": True, "shuffle": False}, tables={"user": {"ids": "exact", "rows": 31, "evict": True}})
    expected = case.train(1)
    with ray_nodes(3) as cluster:
        arguments = cluster.address, case.file, case.folder / "clicks.parquet", case.folder / "on-ray"
        command = [sys.executable, "-c", _FROM_A_RAY_DATASET, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == expected
