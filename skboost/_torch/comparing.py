"""Two torch models' outputs on the same batches, as ``compare_models`` takes them."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from torch import nn
from torch.utils.data import DataLoader, Dataset

from skboost._llboost.models.torch_layer import evaluating, find_last_layer, scores_in
from skboost._torch.batches import Batch, Unpacker, as_loader, unpacked
from skboost._torch.targets import Kind, read_targets
from skboost._torch.tokens import Tokens
from skboost._utils.backend import HostArray, to_host

UNKNOWN = "unknown"


class StoredValues:
    """A regressor's outputs, behind a ``predict`` that takes their positions."""

    def __init__(self, outputs: HostArray) -> None:
        self.outputs = outputs

    def predict(self, rows: HostArray) -> HostArray:
        """Return these rows' outputs."""
        return self.outputs[rows]


class StoredClasses:
    """The same for a classifier, whose outputs have passed through ``link``."""

    def __init__(self, outputs: HostArray, kind: Kind, link: str | None) -> None:
        self.outputs, self.link = outputs, link
        self.competing = kind == "classes" and outputs.shape[1] > 1
        self.classes_ = np.arange(max(2, outputs.shape[1]))
        if link == UNKNOWN and not self.competing:
            raise ValueError(
                "Neither model ends in a plain nn.Linear, so it is not known whether "
                "their outputs are logits or probabilities. Compare with the model "
                "from before it was scripted or quantised."
            )
        if link not in ("softmax", "sigmoid"):
            self.torch_scores = outputs.__getitem__

    def predict(self, rows: HostArray) -> HostArray:
        """Return these rows' class indices, or a 0 or 1 for each of their labels."""
        if self.competing:
            return self.outputs[rows].argmax(axis=1)
        above = self.outputs[rows] > (0.5 if self.link == "sigmoid" else 0)
        return (above[:, 0] if above.shape[1] == 1 else above).astype(int)

    def predict_proba(self, rows: HostArray) -> HostArray:
        """Return these rows' probabilities."""
        values = self.outputs[rows].astype(np.float64)
        if self.link not in ("softmax", "sigmoid"):
            values = softmax(values, axis=1) if self.competing else expit(values)
        return np.c_[1 - values, values] if values.shape[1] == 1 else values


def run_both(
    before: nn.Module, after: nn.Module, X: Any, y: Any
) -> tuple[Any, Any, HostArray | None, tuple[HostArray, int]]:
    """Return both models' outputs, the targets, and each row's sample and their number.

    One pass serves both, so the data may be augmented at random.
    """
    if not isinstance(X, DataLoader | Dataset | tuple):
        X, y = (X, y), None
    y = None if y is None else np.asarray(to_host(y))
    tokens, link, n_samples = Tokens(before), None, 0
    parts: list[tuple[Any, ...]] = []
    with evaluating(before, after):
        for batch in unpacked(as_loader(X), Unpacker(before), "compared"):
            if not parts:
                link = _link_of(before, after, batch)
            old, new = (to_host(scores_in(batch.run(m))) for m in (before, after))
            labels = batch.labels if y is None else y[n_samples:][: len(old)]
            labels = None if labels is None else np.asarray(to_host(labels))
            size, samples = len(old), np.arange(len(old))
            if np.prod(old.shape[1:-1]) > 1:
                real, labels = tokens.select(batch, old.shape, labels)
                old, new, samples = old[real], new[real], real.nonzero()[0]
            else:
                old, new = old.reshape(size, -1), new.reshape(size, -1)
            parts.append((old, new, n_samples + samples, labels))
            n_samples += size
    if y is not None and len(y) != n_samples:
        raise ValueError(f"y has {len(y):,} targets for {n_samples:,} samples.")
    *columns, each_labels = zip(*parts, strict=True)
    old, new, samples = map(np.concatenate, columns)
    labels = None if each_labels[0] is None else np.concatenate(each_labels)
    config = getattr(before, "config", None)
    kind, labels = read_targets(labels, old.shape[1], link, config, None)
    stored = (
        StoredValues
        if kind == "values"
        else partial(StoredClasses, kind=kind, link=link)
    )
    return stored(old), stored(new), labels, (samples, n_samples)


def _link_of(before: nn.Module, after: nn.Module, batch: Batch) -> str | None:
    """Return what follows the last layer, from whichever model can be read."""
    for model in (before, after):
        with suppress(ValueError):
            return find_last_layer(model, partial(batch.run, model)).link
    return UNKNOWN
