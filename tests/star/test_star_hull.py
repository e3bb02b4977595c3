"""The simplex solver, judged by the optimality conditions of each loss."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from skboost._star.hull import best_weights


def gradient_and_risk(predictions, targets, mix, weights):
    """By autograd, from the definitions."""
    members, w = torch.tensor(predictions), torch.tensor(weights, requires_grad=True)
    if mix == "values":
        risk = torch.mean((torch.tensordot(w, members, 1) - torch.tensor(targets)) ** 2)
    elif mix == "logits":
        risk = torch.nn.CrossEntropyLoss()(
            torch.tensordot(w, members, 1), torch.tensor(targets)
        )
    else:
        risk = (
            -torch.tensordot(w, members.exp(), 1)[range(len(targets)), targets]
            .log()
            .mean()
        )
    risk.backward()
    return w.grad.numpy(), risk.item()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    mix=st.sampled_from(["values", "logits", "probabilities"]),
    n_members=st.integers(1, 12),
    n_rows=st.integers(1, 60),
    spread=st.sampled_from([0, 1e-6, 0.1, 1, 10]),
    twins=st.booleans(),
)
def test_weights_are_optimal(seed, mix, n_members, n_rows, spread, twins):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(n_rows, 3))
    predictions = truth + spread * rng.normal(size=(n_members, n_rows, 3))
    if twins:
        predictions[-1] = predictions[0]
    targets = truth + rng.normal(size=truth.shape)
    if mix != "values":
        predictions, targets = log_softmax(predictions, axis=2), targets.argmax(axis=1)

    weights = best_weights(predictions, targets, mix)

    gradient, risk = gradient_and_risk(predictions, targets, mix, weights)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    # No member's slope is below the mean slope, so all in use have the same one.
    assert gradient @ weights - gradient.min() <= 1e-8 * (1 + risk)


@pytest.mark.parametrize("mix", ["values", "logits", "probabilities"])
def test_a_rows_weight_repeats_it(mix):
    rng = np.random.default_rng(0)
    predictions, targets = rng.normal(size=(4, 50, 3)), rng.normal(size=(50, 3))
    if mix != "values":
        predictions, targets = log_softmax(predictions, axis=2), targets.argmax(axis=1)
    times = rng.integers(1, 9, 50)
    expected = best_weights(predictions.repeat(times, 1), targets.repeat(times, 0), mix)
    assert best_weights(predictions, targets, mix, times) == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_target_inside_the_hull_is_recovered_beside_a_diverged_member(unit):
    members = unit * np.random.default_rng(0).normal(size=(4, 50, 1))
    members[3] *= 1e9
    truth = np.array([0.2, 0.5, 0.3, 0])
    weights = best_weights(members, np.tensordot(truth, members, 1), "values")
    assert weights == pytest.approx(truth, abs=1e-10)
    assert best_weights(members, members[1], "values").tolist() == [0, 1, 0, 0]
