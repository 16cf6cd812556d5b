"""Each built-in model equals its paper's formulas, written out here for one sample at a time.

The formulas use only a model's weights and none of its code. They include the differences that docs/models.md lists.
"""

from itertools import combinations

import pytest
import torch

from orchestrator.job.schema import Job
from orchestrator.models.build import build_model, model_class

SAMPLES = 6
MAX_LENGTH = 5


def affine(weights, name, vector):
    return weights[f"{name}.weight"] @ vector + weights[f"{name}.bias"]


def perceptron(weights, name, vector):
    """Apply the hidden layers with ReLU, and then a linear one. Their weights are numbered 0, 2, 4 and so on."""
    number = 0
    while f"{name}.{number + 2}.weight" in weights:
        vector = affine(weights, f"{name}.{number}", vector).clamp(min=0)
        number += 2
    return affine(weights, f"{name}.{number}", vector)


def widened(weights, vectors):
    """Project the narrower vectors to the widest dim."""
    dim = max(len(vector) for vector in vectors)
    return [
        vector if len(vector) == dim else weights[f"stack.projections.{number}.weight"] @ vector
        for number, vector in enumerate(vectors)
    ]


def dlrm(weights, dense, embeddings):
    """The top MLP takes the processed dense features and the dot product of each pair of vectors."""
    processed = perceptron(weights, "bottom", dense) if len(dense) else weights["constant"]
    vectors = widened(weights, [processed, *embeddings.values()])
    dots = [torch.dot(first, second) for first, second in combinations(vectors, 2)]
    return perceptron(weights, "top", torch.cat([processed, torch.stack(dots)]))


def dcn_v2(weights, dense, embeddings):
    """Each low-rank cross layer computes x = x0 * (U V^T x + b) + x, and an MLP is stacked on the last."""
    processed = [perceptron(weights, "bottom", dense)] if len(dense) else []
    x0 = torch.cat([*processed, *embeddings.values()])
    x = x0
    for layer in range(2):
        matrix = weights[f"cross.{layer}.1.weight"] @ weights[f"cross.{layer}.0.weight"]
        x = x0 * (matrix @ x + weights[f"cross.{layer}.1.bias"]) + x
    return perceptron(weights, "top", x)


def deepfm(weights, dense, embeddings, divisor=1):
    """The logit is the first-order term, plus the dot product of each pair of embeddings, plus an MLP's output."""
    features = torch.cat([dense, *embeddings.values()])
    second_order = 0
    for first, second in combinations(widened(weights, list(embeddings.values())), 2):
        second_order += torch.dot(first, second)
    return affine(weights, "linear", features) + second_order / divisor + perceptron(weights, "top", features)


def din(weights, dense, embeddings, version_1=False):
    """The interest is the sum of the history's embeddings, each times an activation weight that is not normalized."""
    candidate = embeddings["item"]
    interest = torch.zeros_like(candidate)
    for behavior in embeddings["history"]:
        activation = perceptron(weights, "scores.0", torch.cat([candidate, behavior, candidate * behavior]))
        if version_1:
            activation = (1 + activation) / len(embeddings["history"])
        interest += activation * behavior
    features = torch.cat([dense, embeddings["user"], candidate, embeddings["shop"], interest, interest * candidate])
    return affine(weights, "linear", features) + perceptron(weights, "top", features)


def small_job(use, behavior_version, dim, dense_columns, labels):
    tables = {"user": {"rows": 9}, "item": {"rows": 9}, "shop": {"rows": 9, "dim": 3}}
    model = {"use": use}
    if use == "din":
        tables["history"] = {"rows": 9, "pooling": "none", "max_length": MAX_LENGTH}
        model["args"] = {"target": "item"}
    data = {"label": labels, "dense": dense_columns}
    return Job(data=data, embedding_dim=dim, tables=tables, model=model, behavior_version=behavior_version)


def assert_model_equals(formula, job):
    model = build_model(job, model_class(job, None))
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(SAMPLES, job.data.dense_features, generator=generator)
    embeddings = {name: torch.randn(SAMPLES, dim, generator=generator) for name, dim in job.embedding_dims.items()}
    samples = [{name: batch[sample] for name, batch in embeddings.items()} for sample in range(SAMPLES)]
    if job.sequences:
        # The histories have every length from 0 to the maximum. Only the model sees their padding.
        lengths = torch.arange(SAMPLES)
        embeddings["history"] = torch.zeros(SAMPLES, MAX_LENGTH, job.embedding_dim)
        for sample, length in enumerate(lengths):
            samples[sample]["history"] = torch.randn(length, job.embedding_dim, generator=generator)
            embeddings["history"][sample, :length] = samples[sample]["history"]
        actual = model(dense, embeddings, {"history": lengths})
    else:
        actual = model(dense, embeddings)
    expected = [formula(model.state_dict(), dense[sample], samples[sample]) for sample in range(SAMPLES)]
    torch.testing.assert_close(actual, torch.stack(expected).squeeze(1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dim", "dense_columns", "labels"), [(16, ["x", "y"], ["clicked"]), (6, [], ["clicked", "bought"])]
)
@pytest.mark.parametrize("formula", [dlrm, dcn_v2, deepfm, din])
def test_a_built_in_model_computes_its_papers_formula(formula, dim, dense_columns, labels):
    assert_model_equals(formula, small_job(formula.__name__, 2, dim, dense_columns, labels))


@pytest.mark.parametrize(
    ("use", "formula"),
    [
        ("dlrm", dlrm),
        ("dcn_v2", dcn_v2),
        ("deepfm", lambda *inputs: deepfm(*inputs, divisor=16)),
        ("din", lambda *inputs: din(*inputs, version_1=True)),
    ],
)
def test_behavior_version_1_keeps_its_formulas(use, formula):
    assert_model_equals(formula, small_job(use, 1, 16, ["x", "y"], ["clicked"]))
