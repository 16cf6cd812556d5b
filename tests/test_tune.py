"""Training inside Ray Tune's trials and other placement groups, on real Ray."""

import json
import os
import sys

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.checkpoint.manifest import saved_steps
from orchestrator.events import read_events
from orchestrator.store import open_store
from tests.support.nodes import driver, ray_nodes
from tests.support.runs import ROOT, Case

EVALUATING = {"data": {"eval_fraction": 0.2}, "evaluation": {"every_steps": 5}}


def run_script(cluster, folder, *arguments):
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    with driver([sys.executable, *map(str, arguments)], folder / "log", env=environment, cwd=folder) as script:
        assert script.wait(220) == 0
    return (folder / "log").read_text()


@pytest.mark.soak
def test_the_example_sweeps_four_trials_two_at_a_time(case):
    case.update(**EVALUATING)
    with ray_nodes(2) as cluster:
        said = run_script(cluster, case.folder, ROOT / "examples" / "tune_sweep.py", "job.yaml", "sweep")
    sweep = case.folder / "sweep"
    losses, spans = {}, []
    for file in sweep.glob("tune/*/result.json"):
        reports = [json.loads(line) for line in file.read_text().splitlines()]
        run = sweep / reports[0]["trial_id"]
        store = open_store(str(run))
        events = read_events(store)
        evaluated = [(event["step"], event["logloss"]) for event in events if event["event"] == "evaluated"]
        assert [(report["step"], report["logloss"]) for report in reports] == evaluated
        assert max(saved_steps(store)) == reports[-1]["step"], "a trial that Tune stopped has lost nothing"
        assert "failure" not in [event["event"] for event in events]
        losses[run] = reports[-1]["logloss"]
        spans.append((json.loads(store.get("control/000001.driver.json"))["time"], events[-1]["time"]))
    assert len(set(losses.values())) == 4
    first, second, *_ = sorted(spans)
    assert second[0] < first[1], "two trials ran at the same time"
    assert f"The best run is {min(losses, key=losses.get)}," in said
    page = (sweep / "report.html").read_text()
    assert "optimizer.sparse.lr" in page and all(run.name in page for run in losses)


def room_in(bundles, held, job):
    """What a driver finds that holds `held` of the first bundle, as a trial does."""

    class Driver:
        def look(self):
            from orchestrator.cluster import connection, tasks
            from orchestrator.cluster.actors import RayBackend
            from orchestrator.errors import UserError

            try:
                fitted = connection.fitted_to_reservation(job)
            except UserError as error:
                return str(error)
            backend = RayBackend(fitted, {})
            (group,) = tasks.map_tasks({}, lambda: ray.util.get_current_placement_group().id, [()], lambda: None)
            assert (group, backend.capacity()) == (ray.util.get_current_placement_group().id, fitted.workers.max)
            return [(place.options["num_cpus"], place.environment) for place in backend._reserved_places]

    group = ray.util.placement_group(bundles)
    strategy = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
    try:
        return ray.get(ray.remote(Driver).options(**held, scheduling_strategy=strategy).remote().look.remote())
    finally:
        ray.util.remove_placement_group(group)


@pytest.mark.soak
def test_workers_get_the_groups_free_resources_and_then_the_drivers(case):
    with ray_nodes() as cluster:
        cluster.add_node(num_cpus=4, num_gpus=2)
        with ray.init(cluster.address, log_to_driver=False):
            wide = case.job("1:8")
            assert room_in([{"CPU": 1}, {"CPU": 2}], {"num_cpus": 1}, wide) == [(1, {}), (1, {}), (0, {})]
            assert room_in([{"CPU": 1}, {"CPU": 1}], {"num_cpus": 0}, wide) == [(1, {}), (1, {})]
            gpus = room_in([{"CPU": 4, "GPU": 2}], {"num_cpus": 4, "num_gpus": 2}, wide)
            assert gpus == [(0, {"CUDA_VISIBLE_DEVICES": "0"}), (0, {"CUDA_VISIBLE_DEVICES": "1"})]
            refusal = room_in([{"CPU": 3}], {"num_cpus": 3}, case.job(2, workers__cpus=2))
            assert "room for 1 worker of 2 CPU each, and workers.min is 2" in refusal and "{'cpu': 4" in refusal


_TWO_WORKERS_IN_EACH_TRIAL = """
import sys
import shardwise
from ray import tune

def trial(config):
    from orchestrator.prepare import rounds
    rounds.SMALL_BYTES = 0  # so that Ray's tasks count the ids, from another thread
    return shardwise.train(config["folder"] + "/job.yaml", config["folder"] + "/run", "2:3")

first, second = folders = sys.argv[1:]
resources = {first: {"CPU": 2}, second: tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}])}
results = tune.Tuner(
    tune.with_resources(trial, lambda config: resources[config["folder"]]),
    param_space={"folder": tune.grid_search(folders)},
    run_config=tune.RunConfig(storage_path=first),
).fit()
assert not results.errors
"""


@pytest.mark.soak
def test_trials_with_several_workers_recover_and_learn_what_a_lone_run_does(tmp_path):
    sections = {
        "data": {"stream": True},
        "tables": {"user": {"ids": "exact"}},
        "train": {"microbatches": 4},
        "checkpoint": {"every_steps": 5},
    }
    expected = Case(tmp_path / "lone", **sections).train(1)
    cases = [Case(tmp_path / name, **sections).scripted({"step": 7, "rank": 1, "do": "kill"}) for name in "ab"]
    with ray_nodes(2, 1, 1) as cluster:
        said = run_script(cluster, tmp_path, "-c", _TWO_WORKERS_IN_EACH_TRIAL, *(case.folder for case in cases))
    assert "so workers.max is 2 and not 3" in said
    for case in cases:
        assert case.changes() == [("recovered", 5, 2)]
        assert json.loads((case.run_dir / "result.json").read_text()) == expected
