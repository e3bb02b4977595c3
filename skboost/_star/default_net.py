"""The net for users who bring none: a small MLP for each fold, in batched products."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skboost._star.coding import Coding
from skboost._star.features import Features
from skboost._star.hull import Array
from skboost._star.level_means import readable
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

    ramp_owners: Tensor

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
        self._set_owners(features.ramp_columns)

        def uniform(bound: float, *shape: int) -> Tensor:
            values = rng.uniform(-bound, bound, (n_folds, *shape))
            return torch.tensor(values, dtype=torch.float32)

        sizes = [self.n_plain, *[WIDTH] * DEPTH]
        weights = [uniform(1 / math.sqrt(a), a, b) for a, b in pairwise(sizes)]
        seen = readable(features.folds, n_folds)[:, : self.n_plain, None]
        weights[0] *= torch.tensor(seen)
        ramps = uniform(0, len(features.ramp_columns), WIDTH)
        weights[0] = torch.cat([weights[0], ramps], dim=1)
        self.weights = nn.ParameterList([*weights, uniform(0, WIDTH, n_outputs)])
        biases = [uniform(0.1, 1, WIDTH) for _ in weights]
        self.biases = nn.ParameterList([*biases, uniform(0, 1, n_outputs)])
        self.scales = nn.Parameter(uniform(0, self.n_plain, 1))
        self.linear = nn.Parameter(uniform(0, self.n_plain, n_outputs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, "ramp_owners"):  # a release kept them as positions
            self._set_owners(self.get_buffer("owners")[self.n_plain :].numpy())

    def _set_owners(self, columns: Array) -> None:
        # A product with these flags picks each ramp's scale. Indexing would too, but
        # its gradient is summed in no fixed order on CUDA.
        flags = columns[:, None] == np.arange(self.n_plain)
        self.register_buffer("ramp_owners", torch.tensor(flags, dtype=torch.float32))

    def _scaled_weights(self) -> list[Tensor]:
        first, *weights = self.weights.parameters()
        scales = 1 + SCALE_SPEED * self.scales
        of_ramps = torch.bmm(self.ramp_owners.expand(len(scales), -1, -1), scales)
        return [first * torch.cat([scales, of_ramps], dim=1), *weights]

    @torch.no_grad()
    def to_arrays(self) -> tuple[list[Array], list[Array], Array]:
        """Return the weights, biases and linear model, with their factors applied."""

        def copy(tensor: Tensor) -> Array:
            return tensor.numpy(force=True).copy()

        weights, linear = self._scaled_weights(), LINEAR_SPEED * self.linear
        return [*map(copy, weights)], [*map(copy, self.biases)], copy(linear)

    @torch.no_grad()
    def load_arrays(
        self, weights: list[Array], biases: list[Array], linear: Array
    ) -> None:
        """Undo ``to_arrays`` in a net that has not trained."""
        for parameter, values in zip(
            [*self.weights, *self.biases, self.linear],
            [*weights, *biases, linear / LINEAR_SPEED],
            strict=True,
        ):
            parameter.copy_(torch.tensor(values))

    @torch.no_grad()
    def start_at(self, fold: int, coef: Tensor, intercept: Tensor) -> None:
        """Make a fold's net a linear model of the plain features."""
        self.linear[fold] = coef / LINEAR_SPEED
        self.biases[-1][fold] = intercept

    def each_fold(
        self, X: Tensor, dropout: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Map (n_folds, n_rows, n_features) to values or log-probabilities."""
        weights, (*biases, bias) = self._scaled_weights(), self.biases.parameters()
        hidden = X
        for weight, offset in zip(weights, biases, strict=False):
            hidden = torch.baddbmm(offset, hidden, weight).relu_()
            hidden = dropout(hidden) if dropout else hidden
        output = torch.baddbmm(bias, hidden, weights[-1])
        plain = X[:, :, : self.n_plain]
        output = torch.baddbmm(output, plain, self.linear, alpha=LINEAR_SPEED)
        return output if self.mix == "values" else output.log_softmax(dim=2)

    def forward(self, X: Tensor) -> Tensor:
        """Return the mean over the folds, for rows of features."""
        return average(self.each_fold(X.expand(len(self.linear), -1, -1)), self.mix)
