"""The controller's behaviour over minutes, with a simulated cluster and a fake clock. A step takes a second."""

import pytest

from orchestrator.errors import ShardwiseError
from tests.support.runs import in_soak
from tests.support.simulated import Simulation, at_scale


def simulate(case, nodes, workers, steps=100, **settings):
    return Simulation(case, nodes, workers, train__max_steps=steps, checkpoint__every_steps=20, **settings)


def sizes(case):
    return [(event["event"], event["workers"]) for event in case.events("started", "resized", "recovered")]


def test_it_waits_for_the_minimum_and_says_so(case):
    world = simulate(case, 1, "2:4")
    world.at(100, world.add_node, "late").run()
    assert "1 here, and workers.min is 2" in world.said
    assert sizes(case) == [("started", 2)]


def test_waiting_has_a_limit(case):
    world = simulate(case, 1, "2:4", workers__wait_s=60)
    with pytest.raises(ShardwiseError, match=r"After 60 s \(workers.wait_s\)"):
        world.run()
    assert world.clock == pytest.approx(60, abs=1)


def test_nodes_that_arrive_together_make_one_resize(case):
    world = simulate(case, 1, "1:8")
    for number in range(3):
        world.at(30 + 2 * number, world.add_node, f"late{number}")
    world.run()
    assert sizes(case) == [("started", 1), ("resized", 4)]


def test_a_draining_node_is_left_at_once_with_no_step_lost(case):
    world = simulate(case, 3, "1:3")
    world.at(30, world.drain, "n0").run()
    assert sizes(case) == [("started", 3), ("resized", 2)]
    assert next(time for time, method in world.log if method == "reshard") < 32


def test_draining_below_the_minimum_saves_and_waits(case):
    world = simulate(case, 2, "2:2")
    world.at(35, world.drain, "n1").at(200, world.add_node, "late").run()
    (recovered,) = case.events("recovered")
    assert (recovered["steps_redone"], recovered["step"] % 20 > 0) == (0, True)
    assert "waiting" in [state for _, state, _ in world.states]


def test_below_what_fits_it_waits_and_a_wish_for_too_few_gives_way(case):
    world = simulate(case, 3, "1:3", tables__user__rows=10**6, workers__memory="24MiB")
    world.at(20, world.ask_for, 1).at(40, world.lose, "n0").at(40, world.drain, "n2").at(
        100, world.add_node, "late"
    ).run()
    assert sizes(case) == [("started", 3), ("resized", 2), ("recovered", 2)]
    assert "does not fit on so few" in world.said


def test_a_silent_worker_is_noticed_within_30_s_and_replaced(case):
    world = simulate(case, 3, "2:3")
    world.at(30, world.freeze, "n1").run()
    assert sizes(case) == [("started", 3), ("recovered", 2), ("resized", 3)]
    assert 20 < case.events("recovered")[0]["pause_s"] < 30


def test_flapping_capacity_is_left_alone_until_it_settles(case):
    world = simulate(case, 2, "2:3", steps=700)
    for number in range(20):
        world.at(20 + 25 * number, world.add_node, f"spot{number}").at(40 + 25 * number, world.drain, f"spot{number}")
    world.at(530, world.add_node, "steady").run()
    assert len(case.events("resized")) <= 9, "each of the 41 changes would otherwise be a resize"
    assert sizes(case)[-1] == ("resized", 3)


def test_failures_between_progress_never_use_up_the_budget(case):
    world = simulate(case, 12, "1:2", steps=400, workers__max_failures=1)
    for number in range(8):
        world.at(40 + 45 * number, world.lose, f"n{number}")
    assert world.run()["steps"] == 400
    assert len(case.events("recovered")) == 8


def test_warming_up_does_not_count_as_waiting(case):
    assert simulate(case, 1, 1, workers__wait_s=1).run()["steps"] == 100


def test_a_node_that_crashes_its_workers_is_tried_ever_less_often(case):
    world = simulate(case, 1, "1:2", steps=600)
    world.at(20, world.add_node, "bad")
    for second in range(21, 600):
        world.at(second, world.crash, "bad")
    world.run()
    assert 3 < world.said.count("Training goes on, but") < 12


def test_it_warns_when_more_workers_will_be_slower(case):
    world = simulate(case, 1, "1:2")
    world.at(20, world.add_node, "late").run()
    assert "expects 2 workers to be slower than 1" in world.said
    assert [event["workers"] for event in case.events("measured")] == [1, 2]


def test_a_stop_while_waiting_ends_the_run(case):
    world = simulate(case, 0, "1:2")
    assert world.at(10, setattr, world, "stop_requested", True).run() is None
    assert world.clock < 11


@pytest.mark.parametrize("size", [128, in_soak(512)])
def test_the_driver_of_many_workers_sends_nothing_for_a_step_and_keeps_its_files_few(case, size):
    run = at_scale(case, size, 40)
    assert [workers for _, _, workers in case.changes()] == [size * 7 // 8, size]
    calls = [method for _, method in run.log]
    assert calls.count("train") <= size * (len(case.events("checkpoint")) + 2)
    assert run.pings / run.clock < 300
    assert run.files_a_checkpoint <= size + 3 and run.manifest_bytes < 50_000
