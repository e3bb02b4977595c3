"""Members, the star net and the weights do what the procedure says."""

import numpy as np
import pandas as pd
import pytest
import torch
from nets import (
    LABELS,
    VALUES,
    X,
    classifier,
    mlp,
    regression_net,
    regressor,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import load_diabetes
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn

from skboost import StarEnsembleRegressor


def frozen(y, *models):
    return [FrozenEstimator(model.fit(X, y)) for model in models]


@pytest.mark.parametrize("weights", ["learned", "exact", "uniform"])
@pytest.mark.parametrize("members", ["snapshot", "independent", "frozen"])
def test_regressor(members, weights):
    if members == "frozen":
        members = frozen(VALUES, LinearRegression(), DecisionTreeRegressor(max_depth=2))
    model = regressor(members=members, weights=weights).fit(X, VALUES)

    each = np.array([member.predict(X) for member in model.estimators_])
    mean, std = model.predict(X, return_std=True)
    assert len(each) == len(model.weights_) == 3
    assert model.weights_.min() >= 0
    assert model.weights_.sum() == pytest.approx(1)
    assert np.allclose(model.weights_, 1 / 3) == (weights == "uniform")
    assert_allclose(mean, model.weights_ @ each, atol=1e-5)
    assert_allclose(std**2, model.weights_ @ (each - mean) ** 2, atol=1e-5)
    assert model.score(X, VALUES) > 0.8
    grid = np.random.default_rng(0).dirichlet([0.3] * 3, 20_000)
    least = np.mean((grid @ each - VALUES) ** 2, axis=1).min()
    assert model.hull_gap_ == pytest.approx(
        mean_squared_error(VALUES, mean) - least, abs=2e-3
    )
    assert (model.hull_gap_ == 0) == (weights == "exact")


@pytest.mark.parametrize("weights", ["learned", "exact", "uniform"])
@pytest.mark.parametrize("mix", ["auto", "logits", "probabilities"])
@pytest.mark.parametrize("members", ["snapshot", "independent", "frozen"])
def test_classifier(members, mix, weights):
    of_probabilities = mix == "probabilities" or (mix, members) == ("auto", "snapshot")
    if members == "frozen":
        members = frozen(
            LABELS, LogisticRegression(), DecisionTreeClassifier(max_depth=2)
        )
    model = classifier(members=members, mix=mix, weights=weights).fit(X, LABELS)

    each = np.array([member.predict_proba(X) for member in model.estimators_])
    expected = np.tensordot(model.weights_, each, 1)
    if not of_probabilities:
        expected = softmax(
            np.tensordot(model.weights_, np.log(each + 1e-15), 1), axis=1
        )
    assert_allclose(model.predict_proba(X), expected, atol=1e-5)
    assert model.score(X, LABELS) > 0.85
    assert set(model.estimators_[-1].predict(X)) <= set(LABELS)
    best = model.hull_gap_, log_loss(LABELS, model.predict_proba(X))
    exact = model.set_params(
        weights="exact", members=[*map(FrozenEstimator, model.estimators_)]
    )
    exact.set_params(
        star_epochs=0, mix="probabilities" if of_probabilities else "logits"
    )
    least = log_loss(LABELS, exact.fit(X, LABELS).predict_proba(X))
    assert best[0] == pytest.approx(best[1] - least, abs=1e-4)


def test_snapshots_follow_cosine_cycles_from_the_nets_rate():
    model = regressor(regression_net(optimizer__lr=0.02), star_epochs=2).fit(X, VALUES)
    history = pd.DataFrame(model.history_)
    cycle = 0.01 * (1 + np.cos(np.pi * np.arange(4) / 4))
    assert_allclose(history["lr"], [*cycle, *cycle, 0.02, 0.01])
    assert history["member"].tolist() == [0] * 4 + [1] * 4 + [2] * 2
    assert history["star"].tolist() == [False] * 8 + [True] * 2
    assert_array_equal(history["weights"].iloc[-1], model.weights_)
    # The star net goes on from the last snapshot.
    assert history["train_loss"][8] < history["train_loss"][0] / 4


def test_without_star_epochs_it_is_the_plain_ensemble():
    plain, star = (regressor(star_epochs=e).fit(X, VALUES) for e in (0, 3))
    assert plain.weights_.tolist() == [0.5, 0.5]
    for member, same in zip(plain.estimators_, star.estimators_[:2], strict=True):
        assert_array_equal(member.predict(X), same.predict(X))


def test_under_uniform_weights_the_star_net_fits_the_residual_even_with_sgd():
    members = frozen(0 * VALUES + 1, *[LinearRegression()] * 9)
    net = regression_net(
        nn.Linear(4, 1), optimizer=torch.optim.SGD, lr=0.3, max_epochs=60
    )
    model = regressor(net, members=members, weights="uniform").fit(X, X[:, 0])
    assert_allclose(model.estimators_[-1].predict(X), 10 * X[:, 0] - 9, atol=0.2)


def test_members_predict_once_and_without_dropout():
    calls = []

    class Counted(LinearRegression):
        def predict(self, X):
            calls.append(len(X))
            return super().predict(X)

    regressor(members=frozen(VALUES, Counted())).fit(X, VALUES)
    assert calls == [len(X)]
    model = regressor(regression_net(mlp, module__dropout=0.5)).fit(X, VALUES)
    assert_allclose(model.predict(X)[:5], model.predict(X[:5]), atol=1e-5)


def test_the_star_loss_is_the_ensembles_on_the_right_rows():
    perfect = frozen(VALUES, DecisionTreeRegressor())
    net = regression_net(lr=1e-12, batch_size=43, max_epochs=1)
    model = regressor(net, members=perfect).fit(X, VALUES)
    expected = mean_squared_error(VALUES, model.predict(X))
    assert model.history_[0]["train_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_default_net_takes_unscaled_tables():
    rows, y = load_diabetes(return_X_y=True, scaled=False)
    model = StarEnsembleRegressor(n_members=2, random_state=0)
    expected = model.fit(rows[:300], y[:300]).predict(rows[300:])
    assert model.score(rows[300:], y[300:]) > 0.42
    rows = rows * np.logspace(-6, 6, 10) + 1e3
    model.fit(rows[:300], y[:300] * 1e-3 + 1e7)
    assert_allclose((model.predict(rows[300:]) - 1e7) * 1e3, expected, atol=0.1)


def test_identical_independent_members_are_reported():
    net = regression_net(nn.Linear(4, 1), iterator_train__shuffle=False)
    with pytest.warns(UserWarning, match="identical"):
        regressor(net, members="independent").fit(X, VALUES)


class Exp(nn.Module):
    def forward(self, X):
        return X.exp()


def test_a_diverged_member_is_named():
    net = regression_net(optimizer=torch.optim.SGD, lr=1e4)
    with pytest.raises(FloatingPointError, match="Member 0 diverged"):
        regressor(net).fit(X, VALUES)
    with pytest.raises(FloatingPointError, match="The star net diverged"):
        regressor(net, members=[FrozenEstimator(Ridge().fit(X, VALUES))]).fit(X, VALUES)
    wild = FrozenEstimator(Ridge().fit(X, 1e6 * VALUES))
    sound = FrozenEstimator(Ridge().fit(X, VALUES))
    for members in [wild], [wild, sound]:
        with pytest.raises(FloatingPointError, match="member 0 diverged"):
            regressor(members=members, star_epochs=0).fit(X, VALUES)
    model = regressor(members=[wild, sound], star_epochs=0, weights="exact")
    with pytest.warns(UserWarning, match="member 0 diverged.*next to no weight"):
        assert model.fit(X, VALUES).score(X, VALUES) >= sound.score(X, VALUES)
    with pytest.raises(FloatingPointError, match="member 0 are not finite"):
        regressor(regression_net(module__end=Exp), star_epochs=0).fit(
            X, X[:, 0] ** 2
        ).predict(1e6 * X)
