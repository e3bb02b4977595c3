"""The net for users who bring none: a small MLP for each fold, in batched products."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from skboost._star.coding import Coding
from skboost._star.features import Features
from skboost._star.outputs import average

WIDTH, DEPTH = 64, 2
# Adam moves all parameters at one rate. These factors set how fast two parts learn.
SCALE_SPEED, LINEAR_SPEED = 8.0, 0.3


class FoldNets(nn.Module):
    """One net for each fold: a linear model, plus an MLP that starts at zero.

    As in RealMLP (Holzmüller, Grinsztajn and Steinwart), the MLP learns a scale for
    each column, and so can mute the useless ones. The first axis of every parameter
    runs over the folds, which share nothing.
    """

    owners: Tensor

    def __init__(
        self,
        n_folds: int,
        coding: Coding,
        mix: str,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        features, n_outputs = coding.inputs, coding.n_outputs
        assert isinstance(features, Features)
        self.mix, self.n_plain = mix, features.n_plain
        self.register_buffer("owners", torch.tensor(features.owners))

        def uniform(bound: float, *shape: int) -> Tensor:
            values = rng.uniform(-bound, bound, (n_folds, *shape))
            return torch.tensor(values, dtype=torch.float32)

        sizes = [self.n_plain, *[WIDTH] * DEPTH]
        weights = [uniform(1 / math.sqrt(a), a, b) for a, b in pairwise(sizes)]
        ramps = uniform(0, len(features.ramp_columns), WIDTH)
        weights[0] = torch.cat([weights[0], ramps], dim=1)
        self.weights = nn.ParameterList([*weights, uniform(0, WIDTH, n_outputs)])
        biases = [uniform(0.1, 1, WIDTH) for _ in weights]
        self.biases = nn.ParameterList([*biases, uniform(0, 1, n_outputs)])
        self.scales = nn.Parameter(uniform(0, self.n_plain, 1))
        self.linear = nn.Parameter(uniform(0, self.n_plain, n_outputs))

    @torch.no_grad()
    def start_at(self, fold: int, coef: Tensor, intercept: Tensor) -> None:
        """Make a fold's net a linear model of the plain features."""
        self.linear[fold] = coef / LINEAR_SPEED
        self.biases[-1][fold] = intercept

    def each_fold(
        self, X: Tensor, dropout: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Map (n_folds, n_rows, n_features) to values or log-probabilities."""
        (first, *weights), (*biases, bias) = self.weights, self.biases
        scales = (1 + SCALE_SPEED * self.scales).index_select(1, self.owners)
        hidden = X
        for weight, offset in zip([first * scales, *weights], biases, strict=False):
            hidden = torch.baddbmm(offset, hidden, weight).relu_()
            hidden = dropout(hidden) if dropout else hidden
        output = torch.baddbmm(bias, hidden, weights[-1])
        plain = X[:, :, : self.n_plain]
        output = torch.baddbmm(output, plain, self.linear, alpha=LINEAR_SPEED)
        return output if self.mix == "values" else output.log_softmax(dim=2)

    def forward(self, X: Tensor) -> Tensor:
        """Return the mean over the folds, for rows of features."""
        return average(self.each_fold(X.expand(len(self.linear), -1, -1)), self.mix)
