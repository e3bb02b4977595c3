"""Small nets and data for the Star tests."""

import numpy as np
import torch
from sklearn.base import clone
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import nn

from skboost import StarEnsembleClassifier, StarEnsembleRegressor

_rng = np.random.default_rng(0)
X = _rng.normal(size=(129, 4))
VALUES = X[:, 0] - 2 * X[:, 1] + np.sin(2 * X[:, 2])
LABELS = np.array(["c", "a", "b"])[X[:, :3].argmax(axis=1)]
YES_NO = np.where(VALUES > 0, "yes", "no")
QUICK = {"n_members": 2, "epochs_per_member": 3, "star_epochs": 2, "random_state": 0}


def mlp(n_outputs=1, end=nn.Identity, dropout=0.0):
    return nn.Sequential(
        nn.LazyLinear(16),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(16, n_outputs),
        end(),
    )


SETTINGS = {
    "optimizer": torch.optim.Adam,
    "lr": 0.03,
    "max_epochs": 4,
    "batch_size": 32,
    "train_split": None,
}


def regression_net(module=mlp, **settings):
    return NeuralNetRegressor(module, **SETTINGS | settings)


def classification_net(module=mlp, kind=NeuralNetClassifier, **settings):
    return kind(module, **{"criterion": nn.CrossEntropyLoss} | SETTINGS | settings)


def whole_batch(model):
    """Return the ensemble with a net whose training neither samples nor rounds much."""
    return clone(model).set_params(
        estimator__module=lambda **settings: mlp(**settings).double(),
        estimator__batch_size=-1,
    )


def regressor(net=None, **parameters):
    parameters = {"n_members": 2, "random_state": 0} | parameters
    return StarEnsembleRegressor(regression_net() if net is None else net, **parameters)


def classifier(net=None, **parameters):
    if net is None:
        net, parameters["n_outputs_param"] = classification_net(), "module__n_outputs"
    return StarEnsembleClassifier(
        net, **{"n_members": 2, "random_state": 0} | parameters
    )


def brief(kind=StarEnsembleRegressor, **parameters):
    settings = {"n_members": 2, "epochs_per_member": 1, "star_epochs": 0, "cv": 2}
    return kind(random_state=0, **settings | parameters)
