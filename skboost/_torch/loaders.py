"""The user's data as a loader that gives every sample, in the same order each time.

A promise covers only the rows that were read. But a user's loader is made for training,
so it may shuffle, resample or drop its last batch. ``as_loader`` returns a copy that
does none of that, and ``IndexedSamples`` adds the random access that training needs.
``request``, ``reading`` and ``extract_features`` pass all data through one of the two.
"""

import copy
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, tee
from operator import length_hint
from tempfile import TemporaryFile
from typing import Any, Self
from weakref import finalize

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as samplers
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from skboost._utils.backend import HostArray
from skboost._utils.containers import count_rows, is_named

BATCH_SIZE = 64
# All the samples that a sampler of a known class can draw. A subclass may draw others.
POPULATIONS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys((list, range, samplers.SequentialSampler), lambda s: s),
    samplers.RandomSampler: lambda s: range(len(s.data_source)),
    samplers.DistributedSampler: lambda s: range(len(s.dataset)),
    samplers.SubsetRandomSampler: lambda s: s.indices,
    samplers.WeightedRandomSampler: lambda s: s.weights.nonzero()[:, 0].tolist(),
}
# The epochs that any other sampler is run for, to see which samples it draws.
N_EPOCHS = 20


def as_loader(data: Any) -> DataLoader[Any]:
    """Return a loader over all of ``data``. Only a stream decides its own order."""
    # A loader draws a seed on the default device, from a generator of that device.
    generator = torch.Generator(torch.get_default_device())
    if isinstance(data, DataLoader):
        data = getattr(data, "base_dataloader", data)  # Accelerate wraps the real one
        data = _with_settings(data, drop_last=False, generator=generator)
        if isinstance(data.dataset, IterableDataset):
            return data
        name = "sampler" if data.batch_sampler is None else "batch_sampler"
        sampler = _population(getattr(data, name), length_hint(data.dataset))
        return _with_settings(data, **{name: sampler})
    if isinstance(data, Dataset):
        return DataLoader(data, BATCH_SIZE, generator=generator)
    if isinstance(data, tuple) and len(data) == 2:
        arrays = _ArrayDataset(*data)
        return DataLoader(arrays, BATCH_SIZE, collate_fn=tuple, generator=generator)
    raise ValueError(
        "Data must be a DataLoader, a Dataset or a tuple (X, y), got "
        f"{type(data).__name__}."
    )


def _with_settings(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """Return a copy with other settings, which keeps whatever a subclass adds."""
    changed = copy.copy(loader)
    # Persistent workers would go on with the original's sampler.
    vars(changed).update(settings, persistent_workers=False, in_order=True)
    return changed


def _population(sampler: Any, n_samples: int) -> Iterable[Any]:
    """Return a sampler of all the samples that this one can draw, in a fixed order.

    That is the whole data set of ``n_samples``, unless the sampler picks a subset on
    purpose. A sampler of an unknown class is run to find out, and is refused if it
    gives neither all samples nor always the same ones.
    """
    if type(sampler) is BatchSampler:
        samples = _population(sampler.sampler, n_samples)
        return BatchSampler(samples, sampler.batch_size, drop_last=False)
    if type(sampler) in POPULATIONS:
        return POPULATIONS[type(sampler)](sampler)
    items = list(sampler)
    batched = any(map(np.ndim, items[:1]))
    first = seen = np.array(list(chain(*items)) if batched else items)
    same_order = True
    for _ in range(N_EPOCHS):
        again = np.array(list(chain(*sampler) if batched else sampler))
        seen = np.union1d(seen, again)
        same_order &= np.array_equal(first, again)
    same_set = len(seen) == len(first) == len(np.unique(first))
    if len(seen) < n_samples and (not same_set or getattr(sampler, "drop_last", False)):
        raise ValueError(
            f"The loader's {type(sampler).__name__} drops or resamples rows, and it is "
            "not known which ones it stands for. Give the Dataset, or a Subset of it."
        )
    if same_set and same_order:
        return items
    # A batch sampler may group the rows that can be collated, so give them one by one.
    return list((seen[:, None] if batched else seen).tolist())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to the tensors in a batch or a sample."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


class _ArrayDataset(Dataset[Any]):
    """An ``(X, y)`` pair, which gives whole batches. X may be a dict, and y None."""

    def __init__(self, X: Any, y: Any) -> None:
        self.X = _as_tensors(X)
        self.y = y if y is None or isinstance(y, Tensor) else np.asarray(y)
        inputs = self.X.values() if is_named(X) else [self.X]
        sizes = {len(part) for part in (*inputs, self.y) if part is not None}
        if len(sizes) > 1:
            raise ValueError(f"X and y have inconsistent numbers of samples: {sizes}.")

    def __len__(self) -> int:
        return count_rows(self.X)

    def __getitems__(self, rows: list[int]) -> tuple[Any, ...]:
        inputs = map_tensors(lambda tensor: tensor[rows], self.X)
        return (inputs,) if self.y is None else (inputs, self.y[rows])


def _as_tensors(X: Any) -> Any:
    if is_named(X):
        return {name: _as_tensors(part) for name, part in X.items()}
    if isinstance(X, Tensor):
        return X
    return torch.from_numpy(np.require(X, requirements=["C", "W"]))


class IndexedSamples:
    """The samples that a loader yields, numbered from 0. It iterates in that order.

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
            stored, size = _StoredStream(loader.dataset), loader.batch_size
            loader = as_loader(DataLoader(stored, size, collate_fn=loader.collate_fn))
        batches = list(loader.batch_sampler or ())
        self._loader, self._size = loader, max(map(len, batches), default=1)
        # For each sample, its index in the loader's data set.
        self._keys = np.array(list(chain(*batches)))

    def take(self, samples: HostArray) -> Self:
        """Return some of the samples, which are numbered from 0 again."""
        part = copy.copy(self)
        part._keys = self._keys[samples]
        return part

    def __len__(self) -> int:
        """Count the batches, as a loader does."""
        return -(-len(self._keys) // self._size)

    def __iter__(self) -> Iterator[Any]:
        return self._load(self._split(np.arange(len(self._keys))))

    def draw(self, steps: Iterable[HostArray]) -> Iterator[list[tuple[HostArray, Any]]]:
        """Yield for each step's samples their batches, each after its sample numbers.

        One pass of the loader serves all steps, so its workers start only once.
        """
        steps, ahead = tee(steps)  # the workers read ahead
        batches = self._load(part for step in ahead for part in self._split(step))
        for step in steps:
            yield [(part, next(batches)) for part in self._split(step)]

    def _split(self, samples: HostArray) -> list[HostArray]:
        return [samples[i : i + self._size] for i in range(0, len(samples), self._size)]

    def _load(self, parts: Iterable[HostArray]) -> Iterator[Any]:
        batches = (self._keys[part].tolist() for part in parts)
        return iter(_with_settings(self._loader, batch_sampler=batches))


class _StoredStream(Dataset[Any]):
    """A stream's samples, in a temporary file that only this process writes."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self._file, self._starts = TemporaryFile(), []  # noqa: SIM115
        finalize(self, self._file.close)
        for sample in stream:
            self._starts.append(self._file.tell())
            # Pickling a view would store the whole of its tensor.
            pickle.dump(map_tensors(torch.clone, sample), self._file)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
