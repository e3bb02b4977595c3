"""The loop for a user's net: its batches, its criterion, and weights in the loss."""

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
from skorch import NeuralNetBinaryClassifier, callbacks
from skorch.dataset import ValidSplit
from torch import nn

from skboost import StarEnsembleRegressor
from skboost._star.own_training import Mixture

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


def test_images_and_batch_norm_with_a_last_batch_of_one_row():
    def convolutional():
        return nn.Sequential(
            nn.Conv2d(1, 8, 2), nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 3)
        )

    images = X.reshape(-1, 1, 2, 2)
    model = classifier(classification_net(convolutional)).fit(images, LABELS)
    assert model.score(images, LABELS) > 0.85
    with pytest.raises(ValueError, match=r"had \(1, 2, 2\) in fit"):
        model.predict(images[:, :, :1])


class WithExtras(nn.Linear):
    def forward(self, X):
        return super().forward(X), X


def test_double_modules_with_several_outputs_and_lbfgs():
    def loss():
        return lambda outputs, y: nn.functional.mse_loss(outputs[0], y)

    net = regression_net(
        WithExtras(4, 1).double(), criterion=loss, optimizer=torch.optim.LBFGS
    )
    model = regressor(net.set_params(batch_size=-1, lr=1.0)).fit(X, X[:, 0])
    assert_allclose(model.predict(X), X[:, 0], atol=1e-3)


def test_the_criterion_is_the_nets():
    skewed = np.where(np.arange(len(X)) % 4, 0.0, 8.0)  # median 0, mean 2
    for criterion, centre in ((nn.L1Loss, 0), (nn.MSELoss, 2)):
        model = regressor(regression_net(criterion=criterion, max_epochs=8)).fit(
            0 * X, skewed
        )
        assert model.predict(0 * X)[0] == pytest.approx(centre, abs=0.3)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"batch_size": 50}, [50, 50, 29]),
        ({"batch_size": 64}, [64, 65]),
        (
            {"iterator_train__batch_size": 50, "iterator_train__drop_last": True},
            [50, 50],
        ),
        ({"batch_size": -1, "iterator_train__shuffle": False}, [129]),
    ],
)
def test_callbacks_see_the_nets_batches(options, sizes):
    seen = []

    class Spy(callbacks.Callback):
        def on_batch_begin(self, net, batch, **_):
            seen.append(batch[0])

    regressor(regression_net(callbacks=[Spy()], **options)).fit(X, VALUES)
    assert [len(batch) for batch in seen] == sizes * 12
    assert np.allclose(seen[0], X[: sizes[0]]) == ("iterator_train__shuffle" in options)


def test_ctrl_c_stops_the_fit_beside_early_stopping():
    class Interrupt(callbacks.Callback):
        def on_epoch_end(self, net, **_):
            raise KeyboardInterrupt

    net = regression_net(callbacks=[callbacks.EarlyStopping("train_loss"), Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        regressor(net).fit(X, VALUES)


def test_callbacks_may_predict_and_rebuild_the_module():
    def sized(input_dim=1):
        return nn.Linear(input_dim, 1)

    scoring = callbacks.EpochScoring("r2", on_train=True, use_caching=False)
    net = regression_net(
        sized, callbacks=[callbacks.InputShapeSetter(), scoring], max_epochs=9
    )
    assert regressor(net).fit(X, VALUES).history_[-1]["r2"] > 0.8


def test_weights_learn_as_torchs_adam_would():
    rng = np.random.default_rng(0)
    cached, own, y = (
        torch.tensor(rng.normal(size=s)) for s in ((3, 9, 1), (9, 1), (9, 1))
    )
    mixture = Mixture(cached.numpy(), "values", learn=True)
    logits = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([logits], lr=0.02)
    for _ in range(30):
        nn.MSELoss()(mixture(own, torch.arange(9)), y).backward()
        mixture.step(0.02)
        adam.zero_grad()
        mixed = torch.tensordot(logits.softmax(0), torch.cat([cached, own[None]]), 1)
        nn.MSELoss()(mixed, y).backward()
        adam.step()
    assert_allclose(mixture.weights, logits.softmax(0).detach())
