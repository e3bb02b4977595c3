"""A trained default net as a few arrays, which predicts without torch."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from skboost._star.coding import Coding
from skboost._star.hull import Array, mix_equally
from skboost._star.predictor import Predictor, PredictsClasses, PredictsValues


class Net(Predictor):
    """For each fold, along the arrays' first axis, a ReLU net plus a linear model."""

    def __init__(
        self,
        weights: list[Array],
        biases: list[Array],
        linear: Array,
        coding: Coding,
        mix: str,
    ) -> None:
        self.weights = weights
        self.biases = biases
        self.linear = linear
        self.coding = coding
        self.mix = mix

    @property
    def module(self) -> Any:
        """A copy of the net as a torch module."""
        from skboost._star.default_net import FoldNets

        rng = np.random.default_rng(0)
        module = FoldNets(len(self.linear), self.coding, self.mix, rng)
        module.load_arrays(self.weights, self.biases, self.linear)
        return module.eval()

    def run(self, X: Array) -> Array:
        """Return the mean over the folds, for rows of features."""
        outputs = [self.run_fold(fold, X) for fold in range(len(self.linear))]
        return self.coding.outputs.undo(mix_equally(outputs, self.mix))

    def run_fold(self, fold: int, X: Array) -> Array:
        """Return one fold's scaled values or log-probabilities, in X's precision."""
        output = X
        for depth, weight in enumerate(self.weights):
            output = np.maximum(output, 0, out=output) if depth else output
            output = output @ weight[fold].astype(X.dtype, copy=False)
            output += self.biases[depth][fold]
        output += X[:, : self.linear.shape[1]] @ self.linear[fold]
        return output if self.mix == "values" else log_softmax(output, axis=1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.linear)} fold(s)>"


class NetRegressor(PredictsValues, Net):
    """One default net of a Star regressor."""


class NetClassifier(PredictsClasses, Net):
    """One default net of a Star classifier."""
