import bisect
import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import optimize

from planner import places
from planner.advice import explain_no_fit
from planner.cost import Costs
from planner.fitting import Observation, fit
from planner.fleet import from_launcher
from planner.move_cost import CurrentPlan
from planner.moves import PlanChange, count_rounds, in_rounds
from planner.plan import Placement, Plan, can_split
from planner.profiles import CPU, GPUS
from planner.report import bytes_to_grow
from planner.search import find_plan, fits, prepared
from planner.specs import Cluster, DenseSpec, TableSpec, Workload
from planner.units import GIB, parse_bytes

PINS = ["table_wise", "row_wise", "table_row_wise", "column_wise", "replicated"]


def random_tables(random, count, pins=(None,)):
    tables = []
    for number in range(count):
        pin = random.choice(pins)
        blocks = 2 if pin == "column_wise" or (len(pins) > 1 and random.random() < 0.1) else 1
        table = TableSpec(
            name=f"t{number}",
            rows=int(10 ** random.uniform(0, 4 if pin == "replicated" else 7.5)),
            dim=int(random.choice([blocks, 16, 30, 128])),
            rule=random.choice(["sgd", "adagrad", "rowwise_adagrad"]),
            pin=pin,
            ids_per_sample=float(random.choice([0, 1, 1, 5, 40])),
            load=(0.7, 0.2, 0.1) if random.random() < 0.2 else (),
            column_blocks=blocks,
        )
        tables.append(table)
    return tuple(tables)


@st.composite
def problems(draw, most_tables, most_workers):
    """Memory is about what is needed, so that many cases are tight and some impossible."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    tables = random_tables(random, random.integers(1, most_tables + 1), [None] * 10 + PINS)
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
        least_holders = {"row_wise": cluster.workers, "table_row_wise": min(map(len, cluster.ranks_by_node))}
        if table.pin and can_split(table.rows, least_holders.get(table.pin, 1)):
            assert estimate.plan.sharding_of(table) == table.pin
        if table.pin == "column_wise":
            owners = {estimate.plan.tables[block.name].ranks for block in table.blocks}
            assert len(owners) == min(table.column_blocks, cluster.workers)
        for block in table.blocks:
            placement, shards = estimate.plan.tables[block.name], estimate.plan.shards(block.name)
            assert all(shard.rows for shard in shards), "no shard is empty"
            assert [0, *(one.rows.stop for one in shards)] == [*(one.rows.start for one in shards), table.rows]
            assert placement.sharding != "table_row_wise" or placement.ranks in cluster.ranks_by_node
            for shard in shards:
                held_bytes[list(shard.ranks)] += len(shard.rows) * block.row_bytes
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
    """Variables: a choice for each place of each table, whether each sharding is used, and the step."""
    costs = Costs(prepared(workload, cluster), cluster)
    choices = [
        (table, place)
        for table, spread in enumerate(costs.spread_places)
        for place in (*np.flatnonzero(costs.may_own[table]), *spread)
    ]
    seconds, sizes = np.array([costs.added(*choice) for choice in choices]).transpose(1, 2, 0)
    shardings = sorted({places.sharding_of(place) for _, place in choices})
    scale_s, scale_bytes = costs.whole_s.sum() / costs.workers + costs.common_s.max(), max(cluster.memory_bytes)
    unused = [0] * (len(shardings) + 1)
    rows = []

    def require(choice_weights, extras, low, high):
        rows.append(optimize.LinearConstraint([*map(float, choice_weights), *extras], low, high))

    for table in range(len(costs.spread_places)):
        require([own == table for own, _ in choices], unused, 1, 1)
        for sharding, extras in zip(shardings, -np.eye(len(unused)), strict=False):
            require(
                [(own, places.sharding_of(place)) == (table, sharding) for own, place in choices], extras, -np.inf, 0
            )
    for rank in range(costs.workers):
        extras = [costs.sharding_s / scale_s] * len(shardings) + [-1]
        require(seconds[rank] / scale_s, extras, -np.inf, -costs.common_s[rank] / scale_s)
        require(sizes[rank] / scale_bytes, unused, -np.inf, costs.room_bytes[rank] / scale_bytes - 1e-5)
    count = len(choices) + len(shardings)
    bounds = optimize.Bounds(0, [1] * count + [np.inf])
    best = optimize.milp([0] * count + [1], integrality=[1] * count + [0], bounds=bounds, constraints=rows)
    return max(best.fun * scale_s, costs.host_s) if best.success else None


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

    def any_placement(table_rows, workers):
        first, last = sorted(random.integers(workers, size=2).tolist())
        sharding, ranks = [
            ("table_wise", range(first, first + 1)),
            ("row_wise", range(workers)),
            ("table_row_wise", range(first, last + 1)),
            ("replicated", range(workers)),
        ][random.integers(4)]
        return Placement(table_rows, sharding if can_split(table_rows, len(ranks)) else "replicated", ranks)

    def any_plan():
        workers = random.permutation(7)[: random.integers(1, 6)].tolist()
        plan = Plan(len(workers), {table: any_placement(count, len(workers)) for table, count in rows.items()})
        return plan, workers, rows_held(plan, workers)

    def held_bytes(held):
        return np.bincount([worker for worker, _, _ in held], [row_bytes[table] for _, table, _ in held], 7)

    (old, old_workers, held), (new, new_workers, wanted) = any_plan(), any_plan()
    change = PlanChange(old, old_workers, new, new_workers, row_bytes)
    found = all_moves(change)
    assert sum(len(move.rows) for move in found) == len(wanted - held)
    # Replicas are freed only at the end, so a worker may hold them beside all that it will have.
    replicas = {one for one in held if "replicated" in (old.tables[one[1]].sharding, new.tables[one[1]].sharding)}
    most_bytes = np.maximum(held_bytes(held), held_bytes(wanted)) + held_bytes(replicas) + 10 * max(row_bytes.values())
    for turn in in_rounds(found, count_rounds(change.received_bytes(), 500)):
        arriving = np.bincount([move.target for move in turn], [move.bytes for move in turn], 7)
        assert (held_bytes(held) + arriving <= most_bytes + 500).all()
        for move in turn:
            for row in range(move.rows.start, move.rows.stop):
                assert (move.source, move.rows.table, row) in held
                held.add((move.target, move.rows.table, row))
                if not move.is_copy:
                    held.remove((move.source, move.rows.table, row))
    assert held - replicas <= wanted <= held

    # After a failure, a worker may hold the rows of two old ranks.
    holders = [*old_workers[:-1], old_workers[0]]
    held = rows_held(old, holders)
    arriving = all_moves(PlanChange(old, holders, new, new_workers, row_bytes))
    assert sorted((m.target, m.rows.table, row) for m in arriving for row in m.rows.numbers) == sorted(wanted - held)
    assert {(move.source, move.rows.table, row) for move in arriving for row in move.rows.numbers} <= held


def rows_held(plan, workers):
    return {
        (worker, table, row)
        for rank, worker in enumerate(workers)
        for table, own in plan.held_by(rank).items()
        for row in range(own.start, own.stop)
    }


def all_moves(change):
    """Each move once, after checking that senders, receivers and the driver agree on them."""
    listed = {worker: change.moves_of(worker) for worker in {*change.old_workers, *change.new_workers}}
    for source, target in itertools.permutations(listed, 2):
        sent, received = (
            [move for move in listed[side] if (move.source, move.target) == (source, target)]
            for side in (source, target)
        )
        assert sent == received
    arriving = [[move for move in listed[worker] if move.target == worker] for worker in change.new_workers]
    assert [sum(move.bytes for move in own) for own in arriving] == change.received_bytes().tolist()
    return [move for own in arriving for move in own]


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


def test_a_resize_finds_a_plan_whenever_one_fits():
    for seed in range(12):
        workload = many_tables(34, seed)
        workload = replace(workload, tables=tuple(replace(table, pin="table_wise") for table in workload.tables))
        old = find_plan(workload, Cluster.uniform(CPU, 11, 1024 * GIB)).plan
        clusters = [Cluster.uniform(CPU, 10, int(size)) for size in np.linspace(3 * GIB, 8 * GIB, 1000)]
        tightest = clusters[bisect.bisect_left(clusters, True, key=partial(fits, workload))]
        assert_sound(workload, tightest, find_plan(workload, tightest, CurrentPlan(old, [None, *range(10)], 1)))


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
        step_s = costs.estimate(costs.places_of(seen.plan)).step_s
        assert step_s == pytest.approx(*seen.seconds.values(), rel=0.1)
