"""What a module takes and gives, and what its criterion expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier
from torch import Tensor, nn
from torch.nn import functional

from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.rows import Rows, each, row_shape, take


def first(output: Any) -> Tensor:
    """Return the prediction among a module's outputs: as in skorch, the first."""
    return output[0] if isinstance(output, tuple) else output


def to_common(output: Tensor, form: str) -> Tensor:
    """Return values or log-probabilities, of shape (n_rows, n_outputs)."""
    output = output if output.ndim == 2 else output.reshape(len(output), -1)
    if form == "values":
        return output
    if form == "probability":
        output = torch.cat([1 - output, output], dim=1)
    elif form == "logit":
        output = torch.cat([torch.zeros_like(output), output], dim=1)
    if form in ("probability", "probabilities"):
        return output.clamp_min(torch.finfo(output.dtype).tiny).log()
    return functional.log_softmax(output, dim=1)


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
    """Mix values or log-probabilities along the first axis, by broadcasting."""
    if mix == "probabilities":
        return torch.logsumexp(outputs + weights.log(), dim=0)
    mean = torch.sum(outputs * weights, dim=0)
    return mean.log_softmax(dim=-1) if mix == "logits" else mean


def average(outputs: Tensor, mix: str) -> Tensor:
    """Mix along the first axis with equal weights."""
    return combine(outputs, outputs.new_tensor(1 / len(outputs)), mix)


def as_input(X: Rows, dtype: Any) -> Any:
    """Return tensors that share nothing with ``X``; named inputs have a dtype each."""
    if isinstance(X, dict):
        return {name: as_input(part, dtype[name]) for name, part in X.items()}
    if not dtype.is_floating_point and X.dtype.kind == "f" and np.any(X % 1):
        raise ValueError("The module takes integer ids, but X has fractions.")
    return torch.as_tensor(X.copy(), dtype=dtype)


@dataclass(frozen=True)
class Wiring:
    """How to connect a net to the data.

    ``gives`` and ``expects`` are the forms of the module's output and of the loss's
    input: "values", "logits", "probabilities", or a binary "logit" or "probability".
    """

    input_dtype: Any
    output_dtype: torch.dtype
    gives: str
    expects: str
    output_shape: tuple[int, ...]

    def targets(self, y: Array) -> Tensor:
        """Return ``y`` in the dtype and shape that the criterion needs."""
        if self.expects in ("logits", "probabilities"):
            return torch.tensor(y, dtype=torch.int64)
        # Any other shape would broadcast in the loss, and train on nonsense.
        return as_input(y, self.output_dtype).reshape(-1, *self.output_shape)


def find_wiring(net: NeuralNet, X: Rows, coding: Coding) -> Wiring:
    """Learn the wiring of an initialised net by running it on a few rows."""
    dtype, output = probe(net, take(X, slice(8)))
    if not isinstance(output, Tensor):
        raise ValueError(
            f"The module returns a {type(output).__name__}. Return a tensor, or a "
            "tuple that starts with one."
        )
    width, binary = (
        output[0].numel(),
        coding.classes is not None and coding.n_outputs == 2,
    )
    if width != coding.n_outputs and not (binary and width == 1):
        what = "target(s)" if coding.classes is None else "class(es)"
        raise ValueError(
            f"The module has {width} output(s), but y has {coding.n_outputs} {what}. "
            "Resize its last layer, or name the parameter that does in n_outputs_param."
        )
    gives = expects = "values"
    if coding.classes is not None:
        gives, expects = _classifier_forms(net, output.reshape(len(output), -1))
    return Wiring(dtype, output.dtype, gives, expects, tuple(output.shape[1:]))


def probe(net: NeuralNet, X: Rows) -> tuple[Any, Any]:
    """Return the input dtype that the module takes, and its output."""
    for dtype in input_dtypes(net.module_.eval(), X):
        try:
            with torch.no_grad():
                return dtype, first(net.infer(as_input(X, dtype)))
        except (RuntimeError, TypeError) as error:
            failure = error
    raise ValueError(
        f"The module cannot take rows of shape {row_shape(X)}: {failure}"
    ) from failure


def input_dtypes(module: nn.Module, X: Rows) -> list[Any]:
    """Return the dtypes in which a module may take ``X``, the likeliest first."""
    floats = (p.dtype for p in module.parameters() if p.is_floating_point())
    real = next(floats, torch.float32)
    if isinstance(X, dict):  # ids and masks keep their kind, unless all are numbers
        kinds = {"i": torch.int64, "u": torch.int64, "b": torch.bool}
        kept = each(lambda part: kinds.get(part.dtype.kind, real), X)
        return [kept, dict.fromkeys(X, real)]
    ids = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return [real, torch.int64] if ids else [real]


def _classifier_forms(net: NeuralNet, output: Tensor) -> tuple[str, str]:
    criterion = net.criterion_
    if output.shape[1] == 1:
        # Values between 0 and 1 could be either; the criterion or last layer tells.
        last = list(net.module_.modules())[-1]
        squashed = isinstance(criterion, nn.BCELoss) or isinstance(last, nn.Sigmoid)
        gives = (
            "probability"
            if squashed and 0 <= output.min() <= output.max() <= 1
            else "logit"
        )
    else:
        sums_to_one = bool((output.sum(dim=1) - 1).abs().max() < 1e-3)
        gives = "probabilities" if sums_to_one and output.min() >= 0 else "logits"
    if isinstance(criterion, nn.NLLLoss):
        # NeuralNetClassifier takes the log itself; a bare NeuralNet does not.
        return gives, "probabilities" if isinstance(
            net, NeuralNetClassifier
        ) else "logits"
    if isinstance(criterion, nn.CrossEntropyLoss):
        return gives, "logits"
    if not isinstance(criterion, nn.BCELoss | nn.BCEWithLogitsLoss):
        return gives, gives
    if output.shape[1] > 1:
        raise ValueError(
            f"{type(criterion).__name__} needs a module with one output. With one for "
            "each class, use CrossEntropyLoss."
        )
    return gives, "probability" if isinstance(criterion, nn.BCELoss) else "logit"
