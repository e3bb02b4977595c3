"""Data whose samples can be read in any order, as training needs them."""

import copy
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain, tee
from tempfile import TemporaryFile
from typing import Any, Self
from weakref import finalize

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from skboost._torch.batches import as_loader, changed_loader, map_tensors
from skboost._utils.backend import HostArray


class Samples:
    """The samples that a loader yields, numbered. It iterates over them in order.

    Only the batches in use are in memory, and none is larger than the loader's.
    """

    def __init__(self, data: Any) -> None:
        loader = as_loader(data)
        if loader.batch_sampler is None:
            raise ValueError(
                "Training draws its own batches, so it needs single samples. Give the "
                "loader a batch_size, and a dataset that yields a sample at a time."
            )
        if isinstance(loader.dataset, IterableDataset):
            rows, size = _Spooled(loader.dataset), loader.batch_size
            loader = as_loader(DataLoader(rows, size, collate_fn=loader.collate_fn))
        batches = list(loader.batch_sampler or ())
        self._loader, self._size = loader, max(map(len, batches), default=1)
        self._keys = np.array(list(chain(*batches)))
        self.n_samples = len(self._keys)

    def take(self, samples: HostArray) -> Self:
        """Return some of the samples, which are numbered from 0 again."""
        part = copy.copy(self)
        part._keys, part.n_samples = self._keys[samples], len(samples)
        return part

    def __len__(self) -> int:
        return -(-self.n_samples // self._size)

    def __iter__(self) -> Iterator[Any]:
        return self.read(np.arange(self.n_samples))

    def read(self, samples: HostArray) -> Iterator[Any]:
        """Yield these samples in batches."""
        return self._load(self._cut(samples))

    def draw(self, picks: Iterable[HostArray]) -> Iterator[list[tuple[HostArray, Any]]]:
        """Yield for each pick its batches, each with the numbers of its samples."""
        picks, ahead = tee(picks)  # the loader's workers read ahead
        batches = self._load(part for pick in ahead for part in self._cut(pick))
        for pick in picks:
            yield [(part, next(batches)) for part in self._cut(pick)]

    def _cut(self, samples: HostArray) -> list[HostArray]:
        return [samples[i : i + self._size] for i in range(0, len(samples), self._size)]

    def _load(self, parts: Iterable[HostArray]) -> Iterator[Any]:
        batches = (self._keys[part].tolist() for part in parts)
        return iter(changed_loader(self._loader, batch_sampler=batches))


class _Spooled(Dataset[Any]):
    """A stream's samples, in a temporary file that only this process writes."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self._file, self._starts = TemporaryFile(), []  # noqa: SIM115
        finalize(self, self._file.close)
        for sample in stream:
            self._starts.append(self._file.tell())
            # A view would take the whole of its tensor with it.
            pickle.dump(map_tensors(torch.clone, sample), self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
