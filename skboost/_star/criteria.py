"""Weights of rows and of classes, in a net's criterion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skboost._star.hull import Array


def class_weights(criterion: Any, y: Array) -> Array:
    """Return how much the criterion makes of each row, on account of its class."""
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        weight = (
            1.0 if criterion.weight is None else criterion.weight.numpy(force=True)[y]
        )
        return np.where(y == criterion.ignore_index, 0.0, weight)
    if getattr(criterion, "pos_weight", None) is not None:
        return np.where(y == 1, float(criterion.pos_weight), 1.0)
    return np.ones(len(y))


def gives_row_losses(criterion: Any) -> bool:
    """Tell whether ``reduction="none"`` is sure to give the terms of the loss."""
    return type(criterion).__module__.startswith("torch.nn") and (
        criterion.reduction in ("mean", "sum")
    )


def normalised(weight: Array, criterion: Any, y: Array, train: Array) -> Tensor:
    """Scale ``weight`` so that the loss of the training rows keeps its usual size."""
    total = weight
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and (
        gives_row_losses(criterion) and criterion.reduction == "mean"
    ):
        total = weight * class_weights(criterion, y)  # as their own mean divides
    return torch.tensor(weight / total[train].mean())


@contextmanager
def weighted(criterion: Any, batch_weight: Callable[[], Tensor]) -> Iterator[None]:
    """Make one of torch's criteria multiply each row's loss by its weight."""
    reduction = criterion.reduction

    def reduce(_: Any, __: Any, losses: Tensor) -> Tensor:
        weight = batch_weight().to(losses)
        losses = losses.reshape(len(weight), -1) * weight[:, None]
        return losses.mean() if reduction == "mean" else losses.sum()

    criterion.reduction = "none"
    try:
        with criterion.register_forward_hook(reduce):
            yield
    finally:
        criterion.reduction = reduction
