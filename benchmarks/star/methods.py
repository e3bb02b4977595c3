"""The poster's nets, and every ensemble at the same total number of epochs."""

from itertools import pairwise

import torch
from sklearn.base import clone, is_classifier
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import nn

from skboost import StarEnsembleClassifier, StarEnsembleRegressor


def mlp(n_inputs):
    """The poster's net for Boston."""
    widths, layers = [n_inputs, 128, 64, 32, 16], []
    for a, b in pairwise(widths):
        layers += [nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(16, 1))


def lenet():
    """The poster's net for Fashion-MNIST."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    ).to(memory_format=torch.channels_last)


COMMON = {
    "optimizer": torch.optim.Adam,
    "iterator_train__shuffle": True,
    "train_split": None,
    "verbose": 0,
}


def table_net(n_inputs, epochs):
    return NeuralNetRegressor(
        mlp,
        module__n_inputs=n_inputs,
        lr=0.01,
        optimizer__fused=True,  # the same Adam, in a third less time
        batch_size=32,
        iterator_train__drop_last=True,
        max_epochs=epochs,
        **COMMON,
    )


def image_net(epochs):
    return NeuralNetClassifier(
        lenet,
        criterion=nn.CrossEntropyLoss,
        lr=0.001,
        batch_size=64,
        max_epochs=epochs,
        **COMMON,
    )


class BigNN(nn.Module):
    """Fresh blocks that are trained jointly, and summed with free weights."""

    def __init__(self, block, n_blocks, **parameters):
        super().__init__()
        self.blocks = nn.ModuleList(block(**parameters) for _ in range(n_blocks))
        self.weights = nn.Parameter(torch.full((n_blocks,), 1 / n_blocks))

    def forward(self, X):
        return torch.stack([block(X) for block in self.blocks], -1) @ self.weights


def star(net, seed, **parameters):
    kind = StarEnsembleClassifier if is_classifier(net) else StarEnsembleRegressor
    return kind(net, random_state=seed, **parameters)


def poster_methods(net, d, seed):
    """Return the poster's four methods and one long run, each of (d + 1) x epochs."""
    plain = {"star_epochs": 0, "weights": "uniform"}
    big = clone(net).set_params(
        module=BigNN, module__block=net.module, module__n_blocks=d + 1
    )
    return {
        "Snap Star": star(net, seed, n_members=d),
        "Snap Ensemble": star(net, seed, n_members=d + 1, **plain),
        "Ensemble": star(net, seed, n_members=d + 1, members="independent", **plain),
        "Big NN": star(big, seed, n_members=1, members="independent", **plain),
        "one net, one cosine": star(
            net, seed, n_members=1, epochs_per_member=(d + 1) * net.max_epochs, **plain
        ),
    }
