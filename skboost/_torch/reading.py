"""Running a model on data, and collecting a row for each sample or each token.

``LayerReader`` collects the inputs and outputs of the last layer, which forward hooks
record, for ``boost_model`` and ``extract_features``. ``run_both`` collects two models'
final outputs for ``compare_models``, whose models need have no such layer.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from skboost._llboost.models.torch_layer import (
    LastLayer,
    evaluating,
    find_last_layer,
    scores_in,
)
from skboost._torch.batches import Batch, Kind, TokenSelector, Unpacker, read_targets
from skboost._torch.loaders import as_loader
from skboost._utils.backend import HostArray, cpu_backend, to_host

# Stored features that take more than this share of the memory go to a file.
MEMORY_SHARE = 1 / 16
# In these roles every real token counts, so any labels are ignored.
UNLABELLED = "protected", "holdout"


@dataclass(frozen=True)
class LayerRows:
    """The last layer's rows of some data, or of one batch.

    Attributes
    ----------
    data : iterable of batches, or Batch
        What was read, so that it can be read again.
    features : ndarray of shape (n_rows, n_features)
        The layer's inputs. Of protected rows, maybe just their ``FeatureSubspace``.
    samples : ndarray of shape (n_rows,)
        Each row's sample, in rising order. A text may have many rows, or none.
    n_samples : int
        The number of samples, which for a batch includes those before it.
    scores, labels : ndarray of shape (n_rows, n_outputs) and (n_rows, ...), or None
        The layer's outputs, and any labels.
    """

    data: Any
    features: Any
    samples: HostArray
    n_samples: int
    scores: Any = None
    labels: HostArray | None = None

    def last_rows(self) -> HostArray:
        """Index each sample's last row, which in any model has seen all of it."""
        return np.flatnonzero(np.diff(self.samples, append=-1))

    def rows_of(self, samples: HostArray) -> HostArray:
        """Index the rows of these samples, in their order."""
        starts, stops = np.searchsorted(self.samples, [samples, samples + 1])
        return np.concatenate(list(map(np.arange, starts, stops)))

    def take(self, samples: HostArray) -> Self:
        """Return the features of some sorted samples, numbered from 0 again."""
        rows, data = self.rows_of(samples), self.data.take(samples)
        numbers = np.searchsorted(samples, self.samples[rows])
        return type(self)(data, self.features[rows], numbers, len(samples))


class LayerReader:
    """Runs a model on batches. The first batch shows which layer is last.

    A ``role`` says which data is read, such as "new" or "protected".
    """

    last: LastLayer
    #: The largest absolute score so far, which sets the scale of rounding.
    largest = 0.0

    def __init__(self, model: nn.Module, layer: str | None = None) -> None:
        self.model, self.name = model, layer
        self.unpacker, self.tokens = Unpacker(model), TokenSelector(model)

    def unpack(self, item: Any, role: str) -> Batch:
        """Return what a loader has yielded as a call of the model."""
        batch = self.unpacker(item)
        return replace(batch, labels=None) if role in UNLABELLED else batch

    def batches(self, data: Iterable[Any], role: str) -> Iterator[Batch]:
        """Unpack each of a loader's batches, behind a progress bar."""
        batch = None
        for item in tqdm(data, desc=f"LLBoost, {role} rows", unit="batch", leave=False):
            yield (batch := self.unpack(item, role))
        if batch is None:
            raise ValueError(f"The {role} data is empty, or can be read only once.")

    def run(self, batch: Batch, first: int = 0) -> LayerRows:
        """Return a batch's rows as tensors, on the device and with any graph.

        Its samples are numbered from ``first``. In a batch with labels, tokens that
        have none are left out.
        """
        call = partial(batch.run, self.model)
        if not hasattr(self, "last"):
            self.last = find_last_layer(self.model, call, self.name)
        features, scores = self.last.tensors(call)
        labels = None if batch.labels is None else np.asarray(to_host(batch.labels))
        samples, n_samples = np.arange(len(scores)), first + len(scores)
        if self.last.layout == "tokens":
            real, labels = self.tokens.select(batch, scores.shape, labels)
            features, scores, samples = features[real], scores[real], real.nonzero()[0]
        return LayerRows(batch, features, first + samples, n_samples, scores, labels)

    def read(self, batch: Batch, role: str, first: int = 0) -> LayerRows:
        """Return the same as NumPy arrays, which have to be finite."""
        rows = self.run(batch, first)
        features, scores = to_host(rows.features), to_host(rows.scores)
        if not np.isfinite(features).all():
            raise ValueError(f"The {role} data gives NaN or infinite features.")
        self.largest = max(self.largest, float(np.abs(scores).max(initial=0)))
        return replace(rows, features=features, scores=scores)

    def stream(self, data: Iterable[Any], role: str) -> Iterator[LayerRows]:
        """Read one batch at a time."""
        n_samples = 0
        for batch in self.batches(data, role):
            yield (rows := self.read(batch, role, n_samples))
            n_samples = rows.n_samples

    def gather(self, data: Iterable[Any], role: str = "new") -> LayerRows:
        """Read all batches into memory, with their scores and labels."""
        parts = list(self.stream(data, role))
        labels = [part.labels for part in parts if part.labels is not None]
        return LayerRows(
            data,
            np.vstack([part.features for part in parts]),
            np.concatenate([part.samples for part in parts]),
            parts[-1].n_samples,
            np.vstack([part.scores for part in parts]),
            np.concatenate(labels) if labels else None,
        )

    def store(self, data: Iterable[Any], role: str = "protected") -> LayerRows:
        """Read the features alone, into a temporary file if they are many."""
        limit, samples = int(MEMORY_SHARE * cpu_backend(0).memory), []
        with SpooledTemporaryFile(limit) as file:
            for rows in self.stream(data, role):
                file.write(rows.features.tobytes())
                samples.append(rows.samples)
            dtype, width = rows.features.dtype, rows.features.shape[1]
            # The map outlives the file's name and handle, and frees the disk with it.
            if file.tell() > limit:
                flat: HostArray = np.memmap(file, dtype, "r")
            else:
                file.seek(0)
                flat = np.frombuffer(file.read(), dtype)
        features = flat.reshape(-1, width)
        return LayerRows(data, features, np.concatenate(samples), rows.n_samples)

    def targets(self, labels: Any, classify: bool | None) -> tuple[Kind, Any]:
        """Return what ``read_targets`` makes of labels for this model's last layer."""
        n_outputs = self.last.layer.out_features
        return read_targets(labels, n_outputs, self.last.link, self.model, classify)


class RecordedRegressor:
    """Outputs of shape (n_rows, n_outputs), as a model that takes row positions."""

    def __init__(self, outputs: HostArray) -> None:
        self.predict = outputs.__getitem__


class RecordedClassifier:
    """The same for a classifier, whose outputs have passed through ``link``."""

    def __init__(self, outputs: HostArray, kind: Kind, link: str | None) -> None:
        self.outputs, self.are_probabilities = outputs, link in ("softmax", "sigmoid")
        self.threshold = 0.5 if link == "sigmoid" else 0
        self.is_multiclass = kind == "classes" and outputs.shape[1] > 1
        self.classes_ = np.arange(max(2, outputs.shape[1]))
        if link == "unknown" and not self.is_multiclass:
            raise ValueError(
                "Neither model ends in a plain nn.Linear, so it is not known whether "
                "their outputs are logits or probabilities. Compare with the model "
                "from before it was scripted or quantised."
            )
        if not self.are_probabilities:  # compare_models measures the drift on these
            self.torch_scores = outputs.__getitem__

    def predict(self, rows: HostArray) -> HostArray:
        """Return these rows' class indices, or a 0 or 1 for each of their labels."""
        if self.is_multiclass:
            return self.outputs[rows].argmax(axis=1)
        above = self.outputs[rows] > self.threshold
        return (above[:, 0] if above.shape[1] == 1 else above).astype(int)

    def predict_proba(self, rows: HostArray) -> HostArray:
        """Return these rows' probabilities, with a column for each of ``classes_``."""
        values = self.outputs[rows].astype(np.float64)
        if not self.are_probabilities:
            values = softmax(values, axis=1) if self.is_multiclass else expit(values)
        return np.c_[1 - values, values] if values.shape[1] == 1 else values


def run_both(
    before: nn.Module, after: nn.Module, X: Any, y: Any
) -> tuple[Any, Any, HostArray | None, tuple[HostArray, int]]:
    """Return both models as recorded ones, the targets, and the rows' samples.

    The last is each row's sample, of shape (n_rows,), and the number of samples. One
    pass serves both models, so the data may be augmented at random.
    """
    if not isinstance(X, DataLoader | Dataset | tuple):
        X, y = (X, y), None
    y = None if y is None else np.asarray(to_host(y))
    reader, link, n_samples = LayerReader(before), None, 0
    parts: list[tuple[Any, ...]] = []
    with evaluating(before, after):
        for batch in reader.batches(as_loader(X), "compared"):
            if not parts:
                link = _link_of(before, after, batch)
            old, new = (to_host(scores_in(batch.run(m))) for m in (before, after))
            labels = batch.labels if y is None else y[n_samples:][: len(old)]
            labels = None if labels is None else np.asarray(to_host(labels))
            size, samples = len(old), np.arange(len(old))
            if np.prod(old.shape[1:-1]) > 1:  # there are outputs for each token
                real, labels = reader.tokens.select(batch, old.shape, labels)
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
    kind, labels = read_targets(labels, old.shape[1], link, before, None)
    classifier = partial(RecordedClassifier, kind=kind, link=link)
    recorded = RecordedRegressor if kind == "values" else classifier
    return recorded(old), recorded(new), labels, (samples, n_samples)


def _link_of(before: nn.Module, after: nn.Module, batch: Batch) -> str | None:
    """Return what follows the last layer, from whichever model can be read."""
    for model in (before, after):
        with suppress(ValueError):
            return find_last_layer(model, partial(batch.run, model)).link
    return "unknown"
