"""Resizes and failures among real processes, each scripted by step. `test_ray_cluster.py` repeats them on Ray."""

from contextlib import contextmanager

import pytest

from orchestrator.errors import ModelError, ShardwiseError
from tests.support.forked import forked_backend
from tests.support.reference import expected_weights
from tests.support.runs import ROOT, Case, assert_same, in_soak

QUICK = {"hang_timeout_s": 2}


def survive(case, workers, *cues, **limits):
    case.scripted(*cues).update(checkpoint={"every_steps": 5}, workers=limits, data={"eval_fraction": 0.1})
    result = case.train(workers)
    case.assert_all_fired()
    assert_same(case.weights(), expected_weights(case))
    assert result["eval_samples"] == 64
    return case.changes()


def test_resizes_lose_no_step(case):
    cues = [{"step": step, "do": f"resize {size}"} for step, size in [(2, 2), (5, 1), (8, 4), (14, 3)]]
    assert survive(case, "1:4", *cues) == [
        ("resized", 3, 2),
        ("resized", 6, 1),
        ("resized", 9, 4),
        ("resized", 15, 3),
    ]
    assert [event["step"] for event in case.events("step")] == list(range(1, 21))
    assert all(event["bytes_moved"] > 0 for event in case.events("resized"))


@pytest.mark.parametrize(
    ("fault", "rank"),
    [("kill", 0), ("kill", 2), ("freeze", 0), ("deadlock", 2), in_soak("freeze", 2), in_soak("deadlock", 0)],
)
def test_any_rank_may_die_or_hang(case, fault, rank):
    changes = survive(case, "2:3", {"step": 7, "rank": rank, "do": fault}, **QUICK)
    assert changes[0] == ("recovered", 5, 2)
    assert case.events("recovered")[0]["steps_redone"] == 2


def test_a_death_before_the_first_checkpoint_goes_back_to_the_initial_weights(case):
    assert survive(case, 2, {"step": 3, "do": "kill"}) == [("recovered", 0, 2)]


def test_two_die_at_once_and_the_run_grows_back(case):
    deaths = [{"step": 7, "rank": rank, "do": "kill"} for rank in (0, 1)]
    changes = survive(case, "1:3", *deaths, {"step": 12, "do": "resize 2"}, {"step": 15, "do": "resize 3"})
    assert changes[0][:2] == ("recovered", 5)
    assert changes[-1] == ("resized", 16, 3)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize(
    ("cues", "back_to"),
    [
        ([{"in": "save", "step": 10}], 5),
        ([{"in": "evaluate", "step": 20, "rank": 1}], 20),
        ([{"step": 7, "do": "kill"}, {"in": "restore", "step": 5, "rank": 1}], 5),
        (
            [
                {"step": 2, "do": "resize 2"},
                {"step": 7, "do": "resize 3"},
                {"in": "reshard", "step": 8, "rank": 2},
            ],
            5,
        ),
    ],
    ids=["save", "evaluation", "recovery", "resize"],
)
def test_a_failure_may_come_at_any_time(case, cues, back_to, fault):
    changes = survive(case, "2:3", *({"do": fault} | cue for cue in cues), **QUICK)
    assert [step for name, step, _ in changes if name == "recovered"] == [back_to]


def test_a_deadlock_is_found_while_the_others_wait_to_meet(case):
    cues = {"step": 7, "do": "kill"}, {"in": "restore", "step": 5, "rank": 1, "do": "deadlock"}
    assert survive(case, "2:3", *cues, **QUICK)[0] == ("recovered", 5, 2)


def test_a_recovery_waits_for_a_survivor_that_is_still_unwinding(case):
    case.update(checkpoint={"peer_every_steps": 3, "memory": "1MiB"})
    cues = {"step": 7, "rank": 1, "do": "unwind 6"}, {"step": 7, "rank": 0, "do": "kill-after 0"}
    survive(case, "1:2", *cues)
    assert [(event["step"], event["source"]) for event in case.events("recovered")] == [(6, "peers")]


def test_a_slow_step_or_save_is_no_hang(case):
    slow = [{"step": 3, "rank": 1, "do": "compute 3"}, {"in": "save", "step": 5, "do": "compute 3"}]
    assert survive(case, 2, *slow, **QUICK) == []


def test_a_step_that_never_ends_meets_the_step_time_out(case):
    assert survive(case, 1, {"step": 7, "do": "compute 1000"}, step_timeout_s=3) == [("recovered", 5, 1)]
    assert "workers.step_timeout_s" in case.said


def test_failures_without_progress_have_a_budget(case):
    case.scripted(*[{"step": 7, "do": "kill"}] * 9).update(checkpoint={"every_steps": 5}, workers={"max_failures": 2})
    with pytest.raises(ShardwiseError, match=r"after 3 failures without progress \(workers.max_failures\)"):
        case.train(2)
    assert [case.fired(number) for number in range(4)] == [True, True, True, False]
    assert_same(case.weights(), expected_weights(case, 5))


def test_an_error_in_the_model_ends_the_run_at_once_with_its_own_traceback(case):
    case.scripted({"step": 1, "rank": 1, "do": "print"}, {"step": 3, "rank": 1, "do": "raise"})
    with pytest.raises(ModelError) as caught:
        case.train(3)
    message = str(caught.value)
    assert message.count("Traceback") == 1
    assert 'raise ZeroDivisionError("a bug in the model")' in message
    assert "orchestrator" not in message
    assert case.changes() == []
    assert "hello from the model" in case.said


def test_stop_saves_the_step_and_the_same_command_carries_on(case):
    case.scripted({"step": 6, "do": "stop"})
    assert case.train(2) is None
    assert [event["step"] for event in case.events("checkpoint", "stopped")] == [7, 7]
    assert not (case.run_dir / "result.json").exists()
    assert case.train(3)["steps"] == 20
    assert_same(case.weights(), expected_weights(case))


def test_a_stop_comes_before_the_resize_for_a_replacement_that_is_ready(case):
    case.update(checkpoint={"every_steps": 50})
    case.scripted({"step": 1, "do": "kill"}, {"step": 2, "do": "hold"}, {"step": 2, "do": "stop"})
    assert case.train("1:2") is None
    case.assert_all_fired()
    assert case.changes() == [("recovered", 0, 1)]
    assert [event["step"] for event in case.events("stopped")] == [3]


@pytest.mark.soak
def test_a_relu_model_on_real_data_differs_less_through_faults_than_between_seeds(tmp_path, public_data):
    def auc(name, seed, workers, backend=forked_backend):
        case = Case(tmp_path / name)
        case.file = ROOT / "jobs" / "movietweetings.yaml"
        data = public_data / "movietweetings" / "likes.parquet"
        result = case.train(workers, backend, data__train=data, train__seed=seed, checkpoint__every_steps=100)
        return result["auc"], case.changes()

    @contextmanager
    def killing_at_step_200(job):
        with forked_backend(job) as backend:
            call = backend.call

            def kill_then_call(worker, number, method, arguments):
                if (worker, method) == (0, "train") and arguments[0] == 300:
                    backend.workers[0][0].kill()
                call(worker, number, method, arguments)

            backend.call = kill_then_call
            yield backend

    (calm, _), (reseeded, _) = auc("calm", 0, 1), auc("reseeded", 1, 1)
    disturbed, changes = auc("disturbed", 0, "1:2", killing_at_step_200)
    assert changes[0] in [("recovered", 100, 1), ("recovered", 200, 1)]  # the save of step 200 may not have landed
    assert abs(disturbed - calm) < abs(reseeded - calm)
