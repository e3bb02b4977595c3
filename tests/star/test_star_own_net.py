"""The user's net is honoured, never changed, and its traps are handled."""

import numpy as np
import pandas as pd
import pytest
import torch
from nets import (
    LABELS,
    VALUES,
    YES_NO,
    X,
    classification_net,
    classifier,
    mlp,
    regression_net,
    regressor,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, callbacks
from skorch.dataset import Dataset, ValidSplit
from skorch.helper import SliceDict, predefined_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def history(model):
    return pd.DataFrame(model.history_)


def softmax():
    return nn.Softmax(dim=1)


def log_softmax():
    return nn.LogSoftmax(dim=1)


@pytest.mark.parametrize("mix", ["logits", "probabilities"])
@pytest.mark.parametrize("kind", [NeuralNetClassifier, NeuralNet])
@pytest.mark.parametrize("criterion", [nn.NLLLoss, nn.CrossEntropyLoss])
@pytest.mark.parametrize("end", [softmax, log_softmax])
def test_every_ending_trains_as_logits_do(end, criterion, kind, mix):
    net = classification_net(
        module__n_outputs=3, module__end=end, criterion=criterion, kind=kind
    )
    model, expected = (classifier(n, mix=mix).fit(X, LABELS) for n in (net, None))
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=5e-3)


@pytest.mark.parametrize(
    ("kind", "criterion", "end"),
    [
        (NeuralNetBinaryClassifier, nn.BCELoss, nn.Sigmoid),
        (NeuralNetBinaryClassifier, nn.BCEWithLogitsLoss, nn.Sigmoid),
        (NeuralNet, nn.BCEWithLogitsLoss, lambda: nn.Flatten(0)),
        (NeuralNetClassifier, nn.BCEWithLogitsLoss, nn.Identity),
        (NeuralNetClassifier, nn.NLLLoss, nn.Identity),
    ],
)
def test_one_binary_output(kind, criterion, end):
    plain = classification_net(
        kind=NeuralNetBinaryClassifier, criterion=nn.BCEWithLogitsLoss
    )
    net = classification_net(kind=kind, criterion=criterion, module__end=end)
    model, expected = (classifier(n).fit(X, YES_NO) for n in (net, plain))
    assert model.score(X, YES_NO) > 0.9
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=5e-3)


@pytest.mark.parametrize("end", [nn.Identity, lambda: nn.Flatten(0)])
def test_containers_and_target_shapes_give_the_same_model(end):
    expected = regressor().fit(X, VALUES).predict(X)
    frame = pd.DataFrame(X).add_prefix("x")
    for rows, y in [
        (X, VALUES[:, None]),
        (frame, pd.Series(VALUES)),
        (X.tolist(), VALUES.tolist()),
        (np.float32(X), np.float32(VALUES)),
        (torch.tensor(X), torch.tensor(VALUES)),
        (X[::-1].copy()[::-1], VALUES),
    ]:
        predicted = (
            regressor(regression_net(module__end=end)).fit(rows, y).predict(rows)
        )
        assert predicted.shape == np.shape(y)
        assert_allclose(predicted.ravel(), expected, atol=1e-4)


def test_several_outputs():
    y = np.column_stack([VALUES, X[:, 3]])
    model = regressor(n_outputs_param="module__n_outputs").fit(X, y)
    assert model.score(X, y) > 0.85
    assert model.predict(X, return_std=True)[1].shape == y.shape


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float64])
def test_integer_ids(dtype):
    ids = np.random.default_rng(0).integers(0, 9, (200, 2)).astype(dtype)
    y = (ids[:, 0] % 2) * 1.0
    module = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(8, 1))
    model = regressor(regression_net(module, max_epochs=10)).fit(ids, y)
    assert model.score(ids, y) > 0.9
    with pytest.raises(ValueError, match="integer ids"):
        model.predict(ids + 0.5)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(3, 1), nn.Linear(4, 1)

    def forward(self, numbers, ids, mask):
        return self.linear(numbers).masked_fill(~mask[:, None], 0) + self.table(ids)


@pytest.mark.parametrize("settings", [{}, {"cv": 2}, {"members": "frozen"}])
def test_named_inputs(settings):
    ids, mask = np.arange(len(X)) % 3, X[:, 3] > -1
    inputs = {"numbers": pd.DataFrame(X), "ids": ids.tolist(), "mask": mask}
    y, net = X[:, 0] * mask + ids, regression_net(Named, lr=0.2, max_epochs=16)
    arrays = SliceDict(ids=ids, mask=mask, numbers=np.float32(X))
    if "members" in settings:
        member = clone(net).set_params(verbose=0).fit(arrays, np.float32(y[:, None]))
        settings = {"members": [FrozenEstimator(member)]}
    model = regressor(net, **settings).fit(inputs, y, 1 + ids)
    assert model.score(inputs, y) > 0.97
    assert model.history_[-1]["weights"].std() > 0  # the star net saw the mixture
    assert_array_equal(model.predict(arrays), model.predict(inputs))
    with pytest.raises(ValueError, match=r"but had .*'mask'"):
        model.predict({"numbers": X, "ids": ids})
    with pytest.raises(ValueError, match="unexpected keyword argument 'other'"):
        regressor(net).fit(inputs | {"other": ids}, y)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        model.fit(inputs | {"ids": ids[1:]}, y)


@pytest.mark.parametrize("wrap", [lambda rows: rows, DataLoader])
def test_a_dataset_or_loader_is_told_what_to_pass(wrap):
    rows = wrap(TensorDataset(torch.tensor(X), torch.tensor(VALUES)))
    with pytest.raises(TypeError, match="Pass X and y as arrays"):
        regressor().fit(rows, None)
    with pytest.raises(TypeError, match="Pass X and y as arrays"):
        regressor().fit(X, VALUES).predict(rows)


def test_the_default_split_is_dropped_aloud():
    with pytest.warns(UserWarning, match="default train_split"):
        model = regressor(regression_net(train_split=ValidSplit(5))).fit(X, VALUES)
    assert_array_equal(model.predict(X), regressor().fit(X, VALUES).predict(X))


def test_a_chosen_split_is_one_for_all_members():
    net = classification_net(module__n_outputs=3, train_split=ValidSplit(3))
    poisoned = np.r_[np.roll(LABELS[:43], 1), LABELS[43:]]
    model, other = (
        classifier(net, weights="exact").fit(X, y) for y in (LABELS, poisoned)
    )
    assert_array_equal(model.predict_proba(X), other.predict_proba(X))
    assert (
        history(model)["valid_acc"].iloc[-1] > 0.8 > history(other)["valid_acc"].max()
    )


def test_early_stopping_ends_one_member():
    stop = callbacks.EarlyStopping(patience=2, threshold=1 - 1e-9, load_best=True)
    net = regression_net(callbacks=[stop], train_split=ValidSplit(5), max_epochs=9)
    model = regressor(net).fit(X, VALUES)
    assert history(model).groupby("member").size().tolist() == [3, 3, 3]
    error = np.mean((model.estimators_[0].predict(X[:26]) - VALUES[:26]) ** 2)
    assert error == pytest.approx(model.history_[0]["valid_loss"], rel=1e-4)


def test_a_scheduler_serves_independent_members_only():
    scheduler = callbacks.LRScheduler("StepLR", step_size=2, gamma=0.5)
    net = regression_net(
        callbacks=[("steps", scheduler)], callbacks__steps__event_name=None
    )
    model = regressor(net, members="independent").fit(X, VALUES)
    assert_allclose(history(model)["lr"], [0.03, 0.03, 0.015, 0.015] * 3)
    with pytest.warns(UserWarning, match="LRScheduler is left out"):
        model = regressor(net).fit(X, VALUES)
    assert_array_equal(model.predict(X), regressor().fit(X, VALUES).predict(X))


def test_checkpoints_are_dropped_aloud(tmp_path):
    net = regression_net(callbacks=[callbacks.Checkpoint(None, dirname=tmp_path)])
    with pytest.warns(UserWarning, match="Checkpoint is left out"):
        regressor(net).fit(X, VALUES)
    assert not list(tmp_path.iterdir())


def test_a_shuffling_prediction_loader_misaligns_nothing():
    with pytest.warns(UserWarning, match="iterator_valid__shuffle is left out"):
        model = regressor(regression_net(iterator_valid__shuffle=True)).fit(X, VALUES)
    assert model.score(X, VALUES) > 0.8


def test_a_fitted_skorch_net_can_be_a_member():
    net = regression_net().fit(np.float32(X), np.float32(VALUES[:, None]))
    assert (
        regressor(members=[FrozenEstimator(net)]).fit(X, VALUES).score(X, VALUES) > 0.7
    )
    with pytest.warns(UserWarning, match="already fitted"):
        regressor(net).fit(X, VALUES)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (regressor(Ridge()), "must be a skorch net"),
        (regressor(mlp()), "must be a skorch net"),
        (regressor(classification_net()), "other kind"),
        (regressor(regression_net(module__n_outputs=2)), r"2 output\(s\), but y has 1"),
        (
            regressor(regression_net(nn.Linear(9, 1))),
            r"cannot take rows of shape \(4,\)",
        ),
        (regressor(regression_net(dataset=lambda X, y: None)), "custom dataset"),
        (regressor(regression_net(iterator_train__sampler=[0])), "loader options"),
        (
            regressor(regression_net(predict_nonlinearity=torch.exp)),
            "predict_nonlinearity",
        ),
        (
            regressor(regression_net(train_split=predefined_split(Dataset(X, X)))),
            "among the rows",
        ),
        (
            regressor(regression_net(callbacks=[callbacks.LoadInitState(None)])),
            "LoadInitState",
        ),
        (
            regressor(regression_net(callbacks=[callbacks.Checkpoint(load_best=True)])),
            "use EarlyStopping",
        ),
        (regressor(n_members=0), "n_members"),
        (regressor(members="bagging"), "members"),
        (regressor(members=[Ridge()]), "FrozenEstimator"),
        (regressor(members=[]), "members"),
        (
            regressor(members=[FrozenEstimator(Ridge().fit(X, X))]),
            "member 0 has 4 output",
        ),
        (regressor(weights="best"), "weights"),
        (regressor(epochs_per_member=0), "epochs_per_member"),
        (regressor(star_epochs=-1), "star_epochs"),
        (regressor(n_outputs_param="n_outputs"), "n_outputs_param"),
        (classifier(mix="votes"), "mix"),
        (
            classifier(members=[FrozenEstimator(LogisticRegression().fit(X, LABELS))]),
            "same classes",
        ),
        (
            classifier(classification_net(module__n_outputs=2, criterion=nn.BCELoss)),
            "one output",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, (VALUES > 0) * 1)
