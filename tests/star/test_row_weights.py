"""Weights of rows and of classes count in training, and in the hull."""

import numpy as np
import pytest
import torch
from nets import (
    LABELS,
    QUICK,
    VALUES,
    YES_NO,
    X,
    classification_net,
    classifier,
    regression_net,
    regressor,
    whole_batch,
)
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetBinaryClassifier
from skorch.dataset import ValidSplit
from torch import nn

from skboost import StarEnsembleRegressor

TIMES = np.random.default_rng(0).integers(0, 4, len(X))


class OwnLoss(nn.MSELoss):
    def forward(self, predicted, y):
        return (predicted - y).square().mean()


@pytest.mark.parametrize("weights", ["learned", "exact"])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (regressor(), VALUES),
        (regressor(regression_net(criterion=OwnLoss)), VALUES),
        (classifier(), LABELS),
        (
            classifier().set_params(
                estimator__criterion__weight=torch.tensor([1.0, 5, 2]).double()
            ),
            LABELS,
        ),
    ],
    ids=["MSE", "own criterion", "cross-entropy", "class weights"],
)
def test_in_whole_batches_a_weight_is_a_repeated_row(model, y, weights):
    model = whole_batch(model).set_params(weights=weights)
    weighted = clone(model).fit(X, y, sample_weight=TIMES[:, None] / 7)
    repeated = clone(model).fit(X.repeat(TIMES, axis=0), y.repeat(TIMES))
    assert_allclose(weighted.weights_, repeated.weights_, atol=1e-6)
    for a, b in zip(weighted.estimators_, repeated.estimators_, strict=True):
        assert_allclose(a.outputs(X), b.outputs(X), atol=1e-8)
    assert weighted.hull_gap_ == pytest.approx(repeated.hull_gap_, abs=1e-8)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize(
    "model",
    [
        StarEnsembleRegressor(**QUICK),
        regressor(),
        regressor(regression_net(train_split=ValidSplit(0.2))),
    ],
    ids=["default", "own", "train_split"],
)
@pytest.mark.parametrize("small", [0, 1e-6])
def test_rows_of_no_weight_spoil_nothing(model, cv, small):
    spoilt = np.arange(len(X)) % 4 == 0
    model = clone(model).set_params(cv=cv, epochs_per_member=6)
    model.fit(X, VALUES + 10 * spoilt, np.where(spoilt, small, 1))
    assert model.score(X, VALUES) > 0.8
    assert model.history_[-1].get("valid_loss", 0) < 1


def test_the_hull_minimises_the_weighted_risk():
    members = [
        FrozenEstimator(DummyRegressor(strategy="constant", constant=c).fit(X, VALUES))
        for c in (-9, 9)
    ]
    model = regressor(members=members, star_epochs=0, weights="exact")
    predicted = model.fit(X, VALUES, TIMES).predict(X)
    assert_allclose(predicted, np.average(VALUES, weights=TIMES))


@pytest.mark.parametrize("settings", [{"weights": "exact"}, {"cv": 3}])
@pytest.mark.parametrize(
    "net",
    [
        classification_net(criterion__weight=torch.tensor([1.0, 4.0])),
        classification_net(criterion=nn.NLLLoss(torch.tensor([1.0, 4.0]))),
        classification_net(
            kind=NeuralNetBinaryClassifier,
            criterion=nn.BCEWithLogitsLoss,
            criterion__pos_weight=torch.tensor([4.0]),
        ),
    ],
    ids=["cross-entropy", "NLL", "pos_weight"],
)
def test_the_criterions_class_weights_count_in_the_hull(net, settings):
    members = [
        FrozenEstimator(DummyClassifier().fit(X[:2], ["no", "yes"], weights))
        for weights in ([99, 1], [1, 99])
    ]
    model = classifier(net, members=members, star_epochs=0, **settings).fit(X, YES_NO)
    yes = YES_NO == "yes"
    expected = np.average(yes, weights=np.where(yes, 4, 1))
    assert_allclose(model.predict_proba(X)[:, 1], expected)


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-TIMES, "Negative"), (0 * TIMES, "is zero"), (TIMES[1:], "one value for each")],
)
def test_bad_weights_are_named(weight, message):
    with pytest.raises(ValueError, match=message):
        regressor().fit(X, VALUES, weight)
