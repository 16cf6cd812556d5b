"""Evaluation during a run, and what a run shows of itself."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardwise
from orchestrator.checkpoint.history import History
from orchestrator.checkpoint.manifest import saved_steps
from orchestrator.telemetry.report import time_spent_s, with_elapsed_time
from tests.support.reference import expected_weights
from tests.support.runs import Case, assert_same

#: It overfits within a few evaluations.
OVERFITTING = {
    "data": {"eval_fraction": 0.3},
    "optimizer": {"dense": {"lr": 0.01}},
    "train": {"max_steps": 200},
    "evaluation": {"every_steps": 6, "metric": "logloss", "patience": 3},
    "checkpoint": {"keep": 1},
}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("calm"), **OVERFITTING)
    case.result = case.train(1)
    return case


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    case = Case(tmp_path_factory.mktemp("disturbed"), **OVERFITTING)
    case.scripted(
        {"step": 2, "do": "resize 1"},
        {"step": 7, "do": "resize 2"},
        {"step": 10, "do": "kill"},
        {"in": "evaluate", "step": 12, "do": "kill"},
        {"in": "save", "step": 18, "do": "kill"},
        {"step": 19, "do": "stop"},
    )
    assert case.train("1:2") is None
    case.result = case.train(2)
    case.assert_all_fired()
    return case


def test_a_run_stops_early_and_keeps_its_best_checkpoint(calm):
    losses = {event["step"]: event["logloss"] for event in calm.events("evaluated")}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(6, best + 19, 6))
    assert (calm.result["steps"], calm.result["stopped_early"], calm.result["best"]["step"]) == (best + 18, True, best)
    assert best in saved_steps(calm.store) and best + 6 not in saved_steps(calm.store)
    assert shardwise.export(calm.run_dir, calm.folder / "best", best=True)["step"] == best
    assert_same(calm.weights(best), expected_weights(calm, best), 1e-4)


def test_the_verdict_survives_failures_and_a_resume(calm, disturbed):
    assert (disturbed.result["steps"], disturbed.result["best"]["step"]) == (
        calm.result["steps"],
        calm.result["best"]["step"],
    )
    assert disturbed.result["best"] == pytest.approx(calm.result["best"], abs=1e-4)
    assert disturbed.train(1) == disturbed.result
    assert disturbed.train(1, evaluation__patience=4)["steps"] == disturbed.result["steps"] + 6


def test_tensorboard_reads_each_step_once(disturbed):
    board = EventAccumulator(str(disturbed.run_dir / "tensorboard")).Reload()
    for tag, name, key in (("train/loss", "step", "loss"), ("eval/auc", "evaluated", "auc")):
        expected = {event["step"]: event[key] for event in disturbed.events(name)}
        assert [one.step for one in board.Scalars(tag)] == sorted(expected)
        assert {one.step: one.value for one in board.Scalars(tag)} == pytest.approx(expected)


def test_the_report_is_one_offline_page_in_which_names_stay_text(disturbed, tmp_path):
    page = shardwise.report(disturbed.run_dir)
    for shown in (
        "Training loss",
        "AUC",
        "Samples a second",
        "3 failures",
        "useful steps",
        "row-wise",
        "Resumed at step 20",
    ):
        assert shown in page
    odd = Case(tmp_path, train={"max_steps": 0}, model={"use": "dlrm"})
    odd.document["tables"] = {"<script>": {"rows": 9, "columns": "user"}}
    odd.update().train(1)
    assert "&lt;script&gt;" in shardwise.report(odd.run_dir)
    assert not any(word in page + shardwise.report(odd.run_dir) for word in ("<script", "http", "src="))


def test_useful_time_leaves_out_pauses_repeats_and_the_time_between_drivers():
    events = [
        {"event": "started", "time": 100, "step": 0},
        {"event": "step", "time": 110, "step": 10, "time_parts_s": {"dense": 1, "other": 9}},
        {"event": "recovered", "time": 112, "step": 6, "pause_s": 2, "steps_redone": 4},
        {"event": "step", "time": 126, "step": 20, "time_parts_s": {"dense": 1}},
        {"event": "started", "time": 900, "step": 17},
        {"event": "finished", "time": 913, "step": 30},
    ]
    assert time_spent_s(with_elapsed_time(events)) == {"useful steps": 30, "recovery": 2, "steps done twice": 7}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluation__every_steps": 5}, "evaluation needs data.eval"),
        ({"evaluation__patience": 5}, "they need every_steps"),
        ({"evaluation": "{every_steps: 1, metric: rmse}", "data__eval_fraction": 0.1}, "has no rmse"),
        ({"evaluation__user_column": "tags", "data__eval_fraction": 0.1}, "a sample has one user"),
    ],
)
def test_an_evaluation_that_cannot_work_is_refused(case, settings, message):
    with pytest.raises(shardwise.UserError, match=message):
        case.train(1, **settings)


def test_an_edit_outdates_the_last_metrics_and_leaves_the_best_as_it_was(case):
    first = case.update(data={"eval_fraction": 0.3}, evaluation={"every_steps": 100}).train(1)
    shardwise.RowStore(case.run_dir).write("flag", [0, 1], [[9] * 4, [-9] * 4])
    again = case.train(1)
    assert again["logloss"] != first["logloss"] and again["best"] == first["best"]
    assert History(case.store, print).best().point == (20, 0)
