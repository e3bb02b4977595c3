"""A model's last layer as rows: one for each sample, or for each token."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from torch import Tensor, nn

from skboost._llboost.models.torch_layer import (
    LastLayer,
    check_is_plain,
    find_last_layer,
)
from skboost._torch.batches import Batch, Unpacker, unpacked
from skboost._torch.tokens import Tokens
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
