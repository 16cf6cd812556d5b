"""What makes a step fast changes nothing, and a run says where its time goes."""

import copy
import itertools
import json
import platform

import pytest
import torch
from torch import nn

from orchestrator.models import products
from orchestrator.models.interaction import DotInteraction
from tests.support.reference import expected_weights
from tests.support.runs import assert_same


@pytest.fixture
def onednn(monkeypatch):
    """Use oneDNN also on a processor where it is not the faster library."""
    if platform.machine() != "x86_64":
        pytest.skip("oneDNN is used only on x86-64")
    monkeypatch.setattr(products, "USES_ONEDNN", True)


@pytest.mark.parametrize(
    ("vendor", "instructions", "expected"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_chosen_by_the_processor(onednn, monkeypatch, vendor, instructions, expected):
    monkeypatch.setattr(products.Path, "read_text", lambda _: f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert products._onednn_is_faster() == expected


@pytest.mark.parametrize("shape", [(700, 40), (70, 10, 40)])
def test_large_linear_layers_through_onednn_match_torchs(onednn, shape):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(40, 300), nn.ReLU(inplace=True), nn.Linear(300, 50, bias=False), nn.Tanh())
    products.speed_up(quick := copy.deepcopy(plain))
    given = torch.randn(shape, requires_grad=True)
    assert "Product" in quick[0](given.view(-1, 40)).grad_fn.name()

    def results(model):
        (slope,) = torch.autograd.grad((output := model(given)).sum(), given, create_graph=True)
        return output, torch.autograd.grad(output.mean() + slope.square().mean(), [given, *model.parameters()])

    torch.testing.assert_close(results(quick), results(plain))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quick(given), plain(given))


def test_onednn_is_given_no_slice_of_a_wider_tensor(onednn, monkeypatch):
    factors, real = [], products.onednn_linear
    monkeypatch.setattr(products, "onednn_linear", lambda *given: factors.extend(given[:2]) or real(*given))
    products.speed_up(layer := nn.Linear(128, 64))
    wide = torch.randn(600, 300, requires_grad=True)
    torch.cat([layer(wide[:, :128]), wide], dim=1).square().sum().backward()
    assert len(factors) == 6 and all(one.is_contiguous() or one.t().is_contiguous() for one in factors)


@pytest.fixture
def one_thread():
    """With many threads, the dot interaction does not use its kernels."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def interactions(count, dim):
    """Random vectors, and their interaction by the layer and by its definition."""
    vectors = torch.randn(9, count, dim, generator=torch.Generator().manual_seed(0), requires_grad=True)
    pairs = [(vectors[:, a] * vectors[:, b]).sum(dim=1) for a, b in itertools.combinations(range(count), 2)]
    return vectors, (DotInteraction(count)(vectors.unbind(1)), torch.column_stack([vectors[:, 0], *pairs]))


@pytest.mark.parametrize(("count", "dim"), [(1, 16), (2, 16), (4, 32), (9, 16), (27, 48), (5, 6)])
def test_the_dot_interaction_matches_its_definition(one_thread, count, dim):
    with torch.autograd.graph.saved_tensors_hooks(lambda one: one.mT.contiguous().mT, lambda one: one):
        vectors, sides = interactions(count, dim)
    torch.testing.assert_close(
        *((side, torch.autograd.grad(side.sin().sum(), vectors)) for side in sides), atol=1e-4, rtol=0
    )


def test_the_dot_interaction_has_a_second_derivative(one_thread):
    vectors, sides = interactions(3, 16)
    firsts = [torch.autograd.grad(side.sin().sum(), vectors, create_graph=True)[0] for side in sides]
    torch.testing.assert_close(
        *(torch.autograd.grad(first.square().sum(), vectors) for first in firsts), atol=1e-3, rtol=1e-4
    )


def test_the_dot_interaction_refuses_vectors_on_different_devices(one_thread):
    with pytest.raises(RuntimeError, match="device"):
        DotInteraction(2)([torch.ones(3, 16), torch.ones(3, 16, device="meta")])


def test_learning_of_each_step_one_step_late_as_on_a_gpu_only_delays_a_halt(case):
    case.scripted(*({"step": 1, "rank": rank, "do": "lag"} for rank in (0, 1)), {"step": 4, "do": "resize 1"})
    case.train("1:2")
    assert case.changes() == [("resized", 6, 1)]
    assert [event["step"] for event in case.events("step")] == list(range(1, 21))
    assert_same(case.weights(), expected_weights(case))


def test_events_and_a_trace_say_where_the_time_goes(case):
    case.scripted({"step": 11, "do": "compute 1"}).train(2, train__trace_steps=[3, 5], checkpoint__every_steps=4)
    parts_s = case.events("step")[11]["time_parts_s"]
    assert parts_s.keys() == {"input", "exchange", "lookup", "dense", "update", "checkpoint", "other"}
    assert parts_s["dense"] >= 1
    assert case.events("measured")[0]["measured_time_parts_s"][1]["exchange"] >= 0.9 / 20
    for rank in (0, 1):
        names = [e["name"] for e in json.loads(case.store.get(f"traces/steps-3-5-rank-{rank}.json"))["traceEvents"]]
        assert names.count("shardwise: input") == 3 and "shardwise: lookup" in names and "aten::addmm" in names
