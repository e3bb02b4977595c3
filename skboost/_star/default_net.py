"""The net for users who bring none: a small MLP sized from the data."""

import math

import torch
from skorch import NeuralNet
from torch import nn

from skboost._star.coding import Coding

WIDTH = 128


def perceptron(n_inputs: int, n_outputs: int) -> nn.Module:
    """Return two hidden layers over the flattened rows."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(n_inputs, WIDTH),
        nn.SiLU(),
        nn.Dropout(0.1),
        nn.Linear(WIDTH, WIDTH),
        nn.SiLU(),
        nn.Dropout(0.1),
        nn.Linear(WIDTH, n_outputs),
    )


def default_net(coding: Coding, n_rows: int) -> NeuralNet:
    """Return the net for standardised rows and targets."""
    return NeuralNet(
        perceptron,
        module__n_inputs=math.prod(coding.row_shape),
        module__n_outputs=coding.n_outputs,
        criterion=nn.MSELoss if coding.classes is None else nn.CrossEntropyLoss,
        optimizer=torch.optim.AdamW,
        optimizer__weight_decay=0.1,
        lr=0.003,
        max_epochs=15,
        batch_size=min(max(32, n_rows // 32), 512),
        train_split=None,
    )
