"""The ways that torch users hold data, as batches of a model's arguments and labels."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 64


def as_batches(data: Any) -> Iterable[Any]:
    """Return a loader as it is, and a Dataset or an ``(X, y)`` pair in batches."""
    if isinstance(data, DataLoader):
        if data.drop_last:
            warnings.warn(
                "The loader has drop_last=True, so its last rows are left out.",
                UserWarning,
                stacklevel=2,
            )
        return data
    if isinstance(data, Dataset):
        return DataLoader(data, BATCH_SIZE, generator=torch.Generator())
    if isinstance(data, tuple) and len(data) == 2:
        return list(_slices(*data))
    raise ValueError(
        "Data must be a DataLoader, a Dataset or a tuple (X, y), got "
        f"{type(data).__name__}."
    )


def unpack(batch: Any, model: nn.Module) -> tuple[list[Any], dict[str, Any], Any]:
    """Return a batch's arguments, ready for the model, and its labels or None."""
    labels = None
    if isinstance(batch, Mapping):
        inputs = [{key: value for key, value in batch.items() if key != "labels"}]
        labels = batch.get("labels")
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        *inputs, labels = batch
    else:
        inputs = list(batch) if isinstance(batch, tuple | list) else [batch]
    like = next(
        (p for p in model.parameters() if p.is_floating_point()), torch.empty(0)
    )

    def place(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = like.dtype if value.is_floating_point() else value.dtype
        return value.to(like.device, dtype, copy=True)  # a model may work in place

    if isinstance(inputs[0], Mapping):
        return [], {key: place(value) for key, value in inputs[0].items()}, labels
    return [place(value) for value in inputs], {}, labels


def _slices(X: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    named = dict(X) if isinstance(X, Mapping) else {"": X}
    tensors = {key: _as_tensor(value) for key, value in named.items()}
    y = y if y is None or isinstance(y, Tensor) else np.asarray(y)
    lengths = {len(part) for part in (*tensors.values(), y) if part is not None}
    if len(lengths) > 1:
        raise ValueError(f"X and y have inconsistent numbers of samples: {lengths}.")
    for start in range(0, lengths.pop(), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        inputs = {key: tensor[rows] for key, tensor in tensors.items()}
        yield inputs.get("", inputs), None if y is None else y[rows]


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))
