from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import optimize

from planner.advice import explain_no_fit
from planner.cost import Costs, total
from planner.fitting import Observation, fit
from planner.fleet import from_launcher
from planner.moves import count_rounds, in_rounds, moves
from planner.plan import Placement, Plan, can_split
from planner.profiles import CPU, GPUS
from planner.report import bytes_to_grow
from planner.search import CurrentPlan, find_plan, fits
from planner.specs import Cluster, DenseSpec, TableSpec, Workload
from planner.units import GIB, parse_bytes


def random_tables(random, count, pins=(None,)):
    return tuple(
        TableSpec(
            name=f"t{number}",
            rows=int(10 ** random.uniform(0, 7.5)),
            dim=int(random.choice([1, 16, 30, 128])),
            rule=random.choice(["sgd", "adagrad", "rowwise_adagrad"]),
            pin=random.choice(pins),
            ids_per_sample=float(random.choice([0, 1, 1, 5, 40])),
            load=(0.7, 0.2, 0.1) if random.random() < 0.2 else (),
        )
        for number in range(count)
    )


@st.composite
def problems(draw, most_tables, most_workers):
    """Memory is about what is needed, so that many cases are tight and some impossible."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    tables = random_tables(random, random.integers(1, most_tables + 1), [None] * 4 + ["table_wise", "row_wise"])
    workload, workers = Workload(tables, 1024, DenseSpec(10**5, 2e5, 500)), int(random.integers(1, most_workers + 1))
    hardware = CPU if random.random() < 0.5 else GPUS["a100-80g"]
    costs = Costs(workload, Cluster.uniform(hardware, workers, 0))
    needed = costs.whole_bytes.sum() / workers * random.choice([1.02, 1.1, 1.5, 5]) - costs.room_bytes.max()
    memory = tuple(int(needed * random.choice([1, 1, 1.3])) for _ in range(workers))
    return workload, Cluster(hardware, memory, tuple(rank // 2 for rank in range(workers)))


def assert_sound(workload, cluster, estimate):
    assert (estimate.memory_bytes <= cluster.memory_bytes).all()
    held_bytes = np.zeros(cluster.workers)
    for table in workload.tables:
        shards = estimate.plan.shards(table.name)
        assert all(shards.values()), "no shard is empty"
        assert [0, *(rows.stop for rows in shards.values())] == [*(rows.start for rows in shards.values()), table.rows]
        if table.pin and can_split(table.rows, cluster.workers):
            assert estimate.plan.tables[table.name].sharding == table.pin
        for rank, rows in shards.items():
            held_bytes[rank] += len(rows) * table.row_bytes
    parts = estimate.memory_parts_bytes
    assert np.array_equal(parts["weights"] + parts["optimizer state"], held_bytes)


@given(problems(40, 9))
def test_plans_are_sound_and_repeatable_also_after_a_resize(problem):
    workload, cluster = problem
    estimate = find_plan(workload, cluster)
    assert fits(workload, cluster) == (estimate is not None)
    assume(estimate)
    assert_sound(workload, cluster, estimate)
    assert find_plan(workload, cluster).plan == estimate.plan
    smaller = Cluster.uniform(cluster.hardware, max(cluster.workers - 1, 1), 2 * max(cluster.memory_bytes))
    new_ranks = [None, *range(cluster.workers - 1)]
    assert_sound(workload, smaller, find_plan(workload, smaller, CurrentPlan(estimate.plan, new_ranks, 1000)))


def exact_step_s(workload, cluster):
    """Variables: a choice for each table (each rank, or split), whether each sharding is used, and the step."""
    costs = Costs(workload, cluster)
    tables, workers = costs.split_s.shape
    choices = tables * (workers + 1)
    scale_s, scale_bytes = costs.whole_s.sum() / workers + costs.common_s.max(), max(cluster.memory_bytes)
    rows = []

    def require(choice_weights, extras, low, high):
        rows.append(optimize.LinearConstraint([*np.ravel(choice_weights), *extras], low, high))

    for table, row in enumerate(np.eye(tables)):
        require(np.outer(row, np.ones(workers + 1)), [0, 0, 0], 1, 1)
        require(np.outer(row, [1] * workers + [0]), [-1, 0, 0], -np.inf, 0)
        require(np.outer(row, [0] * workers + [1]), [0, -1, 0], -np.inf, 0)
        assert costs.may_split[table] or costs.may_stay_whole[table]
    for rank, mine in enumerate(np.eye(workers)):
        seconds = np.column_stack([costs.whole_s * mine, costs.split_s[:, rank]]) / scale_s
        require(seconds, [costs.sharding_s / scale_s] * 2 + [-1], -np.inf, -costs.common_s[rank] / scale_s)
        sizes = np.column_stack([np.outer(costs.whole_bytes, mine), costs.split_bytes[:, rank]]) / scale_bytes
        require(sizes, [0, 0, 0], -np.inf, costs.room_bytes[rank] / scale_bytes - 1e-5)
    allowed = np.column_stack([*[costs.may_stay_whole] * workers, costs.may_split]).ravel()
    bounds = optimize.Bounds(0, [*allowed, 1, 1, np.inf])
    best = optimize.milp(
        [0] * (choices + 2) + [1], integrality=[1] * (choices + 2) + [0], bounds=bounds, constraints=rows
    )
    return best.fun * scale_s if best.success else None


@settings(max_examples=200)
@given(problems(9, 4))
def test_small_plans_are_within_3_percent_of_an_exact_solvers(problem):
    best_s, estimate = exact_step_s(*problem), find_plan(*problem)
    assume(best_s is not None)
    assert estimate is not None
    assert 0.99 * best_s <= estimate.step_s <= 1.03 * best_s


@given(st.integers(0, 10**6))
def test_moves_turn_any_plan_into_any_other_in_bounded_memory(seed):
    random = np.random.default_rng(seed)
    rows, row_bytes = {f"t{n}": int(random.integers(1, 400)) for n in range(6)}, {f"t{n}": 4 * n + 4 for n in range(6)}

    def any_plan():
        workers = random.permutation(7)[: random.integers(1, 6)].tolist()
        owners = {
            t: None if can_split(n, len(workers)) and random.random() < 0.5 else random.integers(len(workers))
            for t, n in rows.items()
        }
        plan = Plan(len(workers), {table: Placement(rows[table], owner) for table, owner in owners.items()})
        holders = {
            (t, row): workers[rank]
            for t in rows
            for rank, own in plan.shards(t).items()
            for row in range(own.start, own.stop)
        }
        return plan, workers, holders

    def held_bytes(holders):
        return np.bincount(list(holders.values()), [row_bytes[table] for table, _ in holders], 7)

    (old, old_workers, holders), (new, new_workers, wanted) = any_plan(), any_plan()
    found = moves(old, old_workers, new, new_workers, row_bytes)
    assert sum(len(move.rows) for move in found) == sum(holders[row] != wanted[row] for row in holders)
    most_bytes = np.maximum(held_bytes(holders), held_bytes(wanted)) + 10 * max(row_bytes.values())
    for turn in in_rounds(found, count_rounds(found, 500)):
        arriving = np.bincount([move.target for move in turn], [move.bytes for move in turn], 7)
        assert (held_bytes(holders) + arriving <= most_bytes + 500).all()
        for move in turn:
            for row in range(move.rows.start, move.rows.stop):
                assert holders[move.rows.table, row] == move.source
                holders[move.rows.table, row] = move.target
    assert holders == wanted


def many_tables(count=200, seed=0):
    random = np.random.default_rng(seed)
    tables = [
        TableSpec(f"t{n}", int(random.integers(10**5, 10**7)), 64, ids_per_sample=random.integers(1, 20))
        for n in range(count)
    ]
    return Workload(tuple(tables), 8192)


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 15])
def test_growing_by_one_moves_little_and_still_evens_out(workers):
    workload = many_tables()
    before, cluster = (Cluster.uniform(CPU, count, 1024 * GIB) for count in (workers, workers + 1))
    old = find_plan(workload, before)
    assert bytes_to_grow(workload, old, cluster) <= 1.5 / (workers + 1) * workload.table_bytes
    grown = find_plan(workload, cluster, CurrentPlan(old.plan, range(workers), 10**6))
    assert grown.step_s <= 1.05 * find_plan(workload, cluster).step_s


def test_near_the_end_of_a_run_nothing_is_worth_moving():
    workload = many_tables()
    old = find_plan(workload, Cluster.uniform(CPU, 2, 1024 * GIB)).plan
    assert (
        find_plan(workload, Cluster.uniform(CPU, 3, 1024 * GIB), CurrentPlan(old, [0, 1], 1)).plan.tables == old.tables
    )


def test_the_ways_out_are_computed():
    workload = Workload((TableSpec("user_id", 10**8, 64, "adagrad"), TableSpec("small", 1000, 64, "adagrad")), 1024)
    message = explain_no_fit(workload, Cluster.uniform(CPU, 2, 16 * GIB))
    assert message.startswith("no plan fits 2 workers of 16 GiB.\n  user_id needs 47.7 GiB (weights 23.8 GiB, adagrad")
    assert "on 4 workers, or with optimizer.sparse.type: rowwise_adagrad (24.2 GiB" in message
    enough = parse_bytes(message.rpartition("workers.memory: ")[2][:-1])
    assert [fits(workload, Cluster.uniform(CPU, 2, size)) for size in (enough - GIB // 10, enough)] == [False, True]
    pinned = replace(workload, tables=(replace(workload.tables[0], pin="table_wise"),))
    assert "It fits with tables.user_id.sharding: auto" in explain_no_fit(pinned, Cluster.uniform(CPU, 8, 16 * GIB))


def test_a_launcher_file_gives_nodes_memory_and_limits():
    def node(instance, **more):
        return {"node_config": {"InstanceType": instance}, **more}

    types = {"head": node("m6i.large"), "big": node("p4de.24xlarge", max_workers=1), "small": node("g5.12xlarge")}
    config = {"max_workers": 3, "head_node_type": "head", "available_node_types": types}
    fleet = from_launcher(config, 1, "auto", None, None)
    cluster = fleet.cluster(13)
    assert (fleet.capacity, fleet.hardware.name, cluster.nodes) == (16, "a10g", (0,) * 8 + (1,) * 4 + (2,))
    assert (cluster.memory_bytes[7], cluster.memory_bytes[8]) == (72 * 10**9, 216 * 10**8)
    with pytest.raises(ValueError, match="no built-in profile"):
        from_launcher(config | {"available_node_types": {"head": {"resources": {"GPU": 1}}}}, 1, "auto", None, None)


def test_links_between_nodes_are_slower():
    one, two = (find_plan(many_tables(20), Cluster.uniform(GPUS["h100"], 8, 80 * GIB, per_node)) for per_node in (8, 4))
    assert two.time_parts_s["exchange"].min() > 3 * one.time_parts_s["exchange"].max()


def test_fitting_finds_rates_that_explain_unseen_steps():
    random, observations = np.random.default_rng(0), []
    for number in range(60):
        dense = DenseSpec(*random.integers(1, [10**6, 10**6, 10**4]))
        workload = Workload(random_tables(random, random.integers(1, 9)), int(random.choice([128, 4096])), dense)
        estimate = find_plan(workload, Cluster.uniform(CPU, 1 + number % 2, 2**50))
        observations.append(Observation(workload, estimate.plan, {tuple(estimate.time_parts_s): estimate.step_s}))
    fitted = replace(CPU, rates=fit(observations[:50]))
    for seen in observations[50:]:
        costs = Costs(seen.workload, Cluster.uniform(fitted, seen.plan.workers, 1))
        step_s = total(costs.estimate(costs.owners_of(seen.plan)).time_parts_s).max()
        assert step_s == pytest.approx(*seen.seconds.values(), rel=0.1)
