"""Part of ``boost_model``: reading."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skboost._llboost.models.torch_layer import (
    LastLayer,
    check_is_plain,
    evaluating,
    find_last_layer,
    scores_in,
)
from skboost._torch.batches import Batch, Kind, Tokens, Unpacker, read_targets, unpacked
from skboost._torch.loaders import as_loader
from skboost._utils.backend import HostArray, cpu_backend, to_host

# Protected features that take more than this share of the memory go to a file.
MEMORY_SHARE = 1 / 16


@dataclass(frozen=True)
class LayerRows:
    """The layer's inputs and scores, any labels, and the sample of each row."""

    features: HostArray
    scores: HostArray
    labels: HostArray | None
    samples: HostArray
    n_samples: int


def last_rows(samples: HostArray) -> HostArray:
    """Return each sample's last row, which in any model has seen all of it."""
    return np.flatnonzero(np.diff(samples, append=-1))


class Reader:
    """Runs a model on batches; the first batch shows which layer is last."""

    last: LastLayer
    #: The size of the largest score so far.
    largest = 0.0

    def __init__(self, model: nn.Module, layer: str | None) -> None:
        check_is_plain(model)
        self.model, self.name, self.unpack = model, layer, Unpacker(model)
        self.tokens = Tokens(model)

    def batches(self, data: Iterable[Any], purpose: str) -> Iterator[Batch]:
        """Yield each batch as a call of the model."""
        return unpacked(data, self.unpack, purpose)

    def run(
        self, batch: Batch, *, labelled: bool = False
    ) -> tuple[Tensor, Tensor, HostArray | None, HostArray, int]:
        """Return the fields of a batch's ``LayerRows``, the first two as tensors."""
        run = partial(batch.run, self.model)
        if not hasattr(self, "last"):
            self.last = find_last_layer(self.model, run, self.name)
        features, scores = self.last.tensors(run)
        wanted = labelled and batch.labels is not None
        labels = np.asarray(to_host(batch.labels)) if wanted else None
        n_samples = len(features)
        if self.last.layout != "tokens":
            return features, scores, labels, np.arange(n_samples), n_samples
        real, labels = self.tokens.select(batch, scores.shape, labels)
        return features[real], scores[real], labels, real.nonzero()[0], n_samples

    def read(self, batch: Batch, purpose: str, *, labelled: bool = False) -> LayerRows:
        """Return a batch's rows; ``labelled`` drops tokens that have no label."""
        rows = LayerRows(*map(to_host, self.run(batch, labelled=labelled)))
        if not np.isfinite(rows.features).all():
            raise ValueError(f"The {purpose} data gives NaN or infinite features.")
        self.largest = max(self.largest, float(np.abs(rows.scores).max(initial=0)))
        return rows

    def gather(self, data: Iterable[Any], purpose: str) -> LayerRows:
        """Read all batches, and join their rows."""
        batches = self.batches(data, purpose)
        parts = [self.read(batch, purpose, labelled=True) for batch in batches]
        starts = np.cumsum([0, *(part.n_samples for part in parts)])
        labels = [part.labels for part in parts if part.labels is not None]
        return LayerRows(
            np.vstack([part.features for part in parts]),
            np.vstack([part.scores for part in parts]),
            np.concatenate(labels) if labels else None,
            np.concatenate(
                [s + p.samples for s, p in zip(starts, parts, strict=False)]
            ),
            int(starts[-1]),
        )

    def store(self, data: Iterable[Any], purpose: str) -> tuple[HostArray, HostArray]:
        """Return all features, in a temporary file if many, and the sample of each."""
        limit, samples, n_samples = int(MEMORY_SHARE * cpu_backend(0).memory), [], 0
        with SpooledTemporaryFile(limit) as file:
            for batch in self.batches(data, purpose):
                rows = self.read(batch, purpose)
                file.write(rows.features.tobytes())
                samples.append(n_samples + rows.samples)
                n_samples += rows.n_samples
            dtype, width = rows.features.dtype, rows.features.shape[1]
            large = file.tell() > limit
            file.seek(0)
            # The map outlives the file's name and handle, and frees the disk with it.
            flat = (
                np.memmap(file, dtype, "r")
                if large
                else np.frombuffer(file.read(), dtype)
            )
        return flat.reshape(-1, width), np.concatenate(samples)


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
