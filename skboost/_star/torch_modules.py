"""Star's own torch modules, and how tensors go into and come out of any module.

``FoldNets`` is the default net, and ``FoldAverage`` joins the folds of a user's net.
The functions convert between the forms of a module's output, and find the dtype that a
module takes by running it. Both kinds of training call them, and so do fitted members.

An output's *form* is "values", "logits", "probabilities", or for two classes one
"logit" or "probability". Members are mixed in a *common* form of the shape
(n_rows, n_outputs), which is values or log-probabilities.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skboost._migrations import MigratesOnLoad
from skboost._star.features import readable
from skboost._star.rows import Array, RowArrays, map_parts, row_shape, take_rows

WIDTH, DEPTH = 64, 2
# Adam moves all parameters at one rate. These factors set how fast two parts learn.
SCALE_SPEED, LINEAR_SPEED = 8.0, 0.3


class FoldNets(MigratesOnLoad, nn.Module):
    """One net for each fold: a linear model, plus an MLP that starts at zero.

    As in RealMLP (Holzmüller, Grinsztajn and Steinwart), the MLP learns a scale for
    each column, and so can mute the useless ones. The first axis of every parameter
    runs over the folds, which share nothing. ``features`` is a fitted ``NetFeatures``,
    and ``rng`` is the NumPy generator that draws the first weights.
    """

    ramp_owners: Tensor

    def __init__(
        self, n_folds: int, features: Any, n_outputs: int, mix: str, rng: Any
    ) -> None:
        super().__init__()
        self.mix, self.n_plain = mix, features.n_plain
        # A product with these indicators picks each ramp's scale. Indexing would too,
        # but its gradient is summed in no fixed order on CUDA.
        owners = features.ramp_columns[:, None] == np.arange(self.n_plain)
        self.register_buffer("ramp_owners", torch.tensor(owners, dtype=torch.float32))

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

    def _scaled_weights(self) -> list[Tensor]:
        """Return the layers' weights, with the columns' scales in the first."""
        first, *weights = self.weights.parameters()
        scales = 1 + SCALE_SPEED * self.scales
        of_ramps = torch.bmm(self.ramp_owners.expand(len(scales), -1, -1), scales)
        return [first * torch.cat([scales, of_ramps], dim=1), *weights]

    @torch.no_grad()
    def to_arrays(self) -> tuple[list[Array], list[Array], Array]:
        """Return the weights, biases and linear model as ``NetMember`` holds them."""

        def copy(tensor: Tensor) -> Array:
            return tensor.numpy(force=True).copy()

        weights, linear = self._scaled_weights(), LINEAR_SPEED * self.linear
        return [*map(copy, weights)], [*map(copy, self.biases)], copy(linear)

    @torch.no_grad()
    def load_arrays(
        self, weights: list[Array], biases: list[Array], linear: Array
    ) -> None:
        """Undo ``to_arrays`` in a net that has not trained."""
        ours = *self.weights, *self.biases, self.linear
        given = *weights, *biases, linear / LINEAR_SPEED
        for parameter, values in zip(ours, given, strict=True):
            parameter.copy_(torch.tensor(values))

    @torch.no_grad()
    def start_at(self, fold: int, coef: Tensor, intercept: Tensor) -> None:
        """Make a fold's net a linear model, with (n_plain, n_outputs) coefficients."""
        self.linear[fold] = coef / LINEAR_SPEED
        self.biases[-1][fold] = intercept

    def each_fold(
        self, X: Tensor, dropout: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Map (n_folds, n_rows, n_features) to (n_folds, n_rows, n_outputs)."""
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
        """Return the mean over the folds, for (n_rows, n_features) features."""
        return average(self.each_fold(X.expand(len(self.linear), -1, -1)), self.mix)


class FoldAverage(nn.Module):
    """The mean of one module from each fold, in the common form."""

    def __init__(self, modules: list[nn.Module], forms: list[str], mix: str) -> None:
        super().__init__()
        self.folds, self.forms, self.mix = nn.ModuleList(modules), forms, mix

    def forward(self, /, *inputs: Any, **named: Any) -> Tensor:
        """Run every fold's module, and mix them as the ensemble mixes its members."""
        outputs = [
            to_common(first_output(module(*inputs, **named)), form)
            for module, form in zip(self.folds, self.forms, strict=True)
        ]
        return average(torch.stack(outputs), self.mix)


def first_output(output: Any) -> Tensor:
    """Return the prediction among a module's outputs: as in skorch, the first."""
    return output[0] if isinstance(output, tuple) else output


def to_common(output: Tensor, form: str) -> Tensor:
    """Return a module's output in the common form."""
    output = output if output.ndim == 2 else output.reshape(len(output), -1)
    if form == "values":
        return output
    if form == "probability":
        output = torch.cat([1 - output, output], dim=1)
    elif form == "logit":
        output = torch.cat([torch.zeros_like(output), output], dim=1)
    if form in ("probability", "probabilities"):
        return output.clamp_min(torch.finfo(output.dtype).tiny).log()
    return output.log_softmax(dim=1)


def from_common(common: Tensor, form: str, like: Tensor) -> Tensor:
    """Undo ``to_common``; a single column takes the shape of ``like``."""
    match form:
        case "logits":
            return common
        case "probabilities":
            return common.exp()
        case "logit":
            common = common[:, 1] - common[:, 0]
        case "probability":
            common = common[:, 1].exp().clamp_max(1)
    return common if common.shape == like.shape else common.reshape(like.shape)


def combine(outputs: Tensor, weights: Tensor, mix: str) -> Tensor:
    """Mix (n_members, ..., n_outputs) outputs by weights that broadcast with them."""
    if mix == "probabilities":
        return torch.logsumexp(outputs + weights.log(), dim=0)
    mean = torch.sum(outputs * weights, dim=0)
    return mean.log_softmax(dim=-1) if mix == "logits" else mean


def average(outputs: Tensor, mix: str) -> Tensor:
    """Mix along the first axis with equal weights."""
    return combine(outputs, outputs.new_tensor(1 / len(outputs)), mix)


def as_input(X: RowArrays, dtype: Any) -> Any:
    """Return tensors that share nothing with ``X``; named inputs have a dtype each."""
    if isinstance(X, dict):
        return {name: as_input(part, dtype[name]) for name, part in X.items()}
    if not dtype.is_floating_point and X.dtype.kind == "f" and np.any(X % 1):
        raise ValueError("The module takes integer ids, but X has fractions.")
    return torch.as_tensor(X.copy(), dtype=dtype)


def probe(net: Any, X: RowArrays) -> tuple[Any, Any]:
    """Return the dtype that a skorch net's module takes, and a few rows' output."""
    X = take_rows(X, slice(8))
    for dtype in _input_dtypes(net.module_.eval(), X):
        try:
            with torch.no_grad():
                return dtype, first_output(net.infer(as_input(X, dtype)))
        except (RuntimeError, TypeError) as error:
            failure = error
    raise ValueError(
        f"The module cannot take rows of shape {row_shape(X)}: {failure}"
    ) from failure


def _input_dtypes(module: nn.Module, X: RowArrays) -> list[Any]:
    """Return the dtypes in which a module may take ``X``, the likeliest first."""
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    real = next(floats, torch.float32)
    if isinstance(X, dict):  # ids and masks keep their kind, unless all are numbers
        kinds = {"i": torch.int64, "u": torch.int64, "b": torch.bool}
        kept = map_parts(lambda part: kinds.get(part.dtype.kind, real), X)
        return [kept, dict.fromkeys(X, real)]
    ids = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return [real, torch.int64] if ids else [real]


def ready_to_predict(net: Any, X: RowArrays, name: str) -> tuple[Any, Any]:
    """Return a shallow copy of a frozen skorch net, and X in the dtype it takes."""
    if net.get_params_for("iterator_valid").get("shuffle"):
        raise ValueError(
            f"{name} shuffles its predictions: unset iterator_valid__shuffle."
        )
    twin = object.__new__(type(net))  # copy.copy would pickle the module
    vars(twin).update(vars(net))
    if net.iterator_valid is torch.utils.data.DataLoader:
        # It would draw from the global generator.
        vars(twin)["iterator_valid__generator"] = torch.Generator()
    # skorch converts neither DataFrames nor float64.
    return twin, as_input(X, probe(net, X)[0])
