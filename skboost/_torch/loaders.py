"""Part of ``boost_model``: loaders."""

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
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from skboost._utils.backend import HostArray

BATCH_SIZE = 64
# All the rows that a sampler of each known class can draw. A subclass may draw others.
ROWS_OF: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys((list, range, torch.utils.data.SequentialSampler), lambda s: s),
    torch.utils.data.RandomSampler: lambda s: range(len(s.data_source)),
    torch.utils.data.DistributedSampler: lambda s: range(len(s.dataset)),
    torch.utils.data.SubsetRandomSampler: lambda s: s.indices,
    torch.utils.data.WeightedRandomSampler: lambda s: s.weights.nonzero()[
        :, 0
    ].tolist(),
}
# The epochs that any other sampler is run for, to see which rows it draws.
N_EPOCHS = 20


def as_loader(data: Any) -> DataLoader[Any]:
    """Return a loader that gives every sample of ``data``, in the same order each time.

    A user's loader is made for training, so it may shuffle, resample, or drop its last
    batch. Its copy does none of that. Only a stream decides its own order.
    """
    # A loader draws a seed on the default device, from a generator of that device.
    generator = torch.Generator(torch.get_default_device())
    if isinstance(data, DataLoader):
        data = getattr(data, "base_dataloader", data)  # Accelerate wraps the real one
        data = changed_loader(data, drop_last=False, generator=generator)
        if isinstance(data.dataset, IterableDataset):
            return data
        name = "sampler" if data.batch_sampler is None else "batch_sampler"
        sampler = _every_row(getattr(data, name), length_hint(data.dataset))
        return changed_loader(data, **{name: sampler})
    if isinstance(data, Dataset):
        return DataLoader(data, BATCH_SIZE, generator=generator)
    if isinstance(data, tuple) and len(data) == 2:
        return DataLoader(
            _Arrays(*data), BATCH_SIZE, collate_fn=tuple, generator=generator
        )
    raise ValueError(
        "Data must be a DataLoader, a Dataset or a tuple (X, y), got "
        f"{type(data).__name__}."
    )


def changed_loader(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """Return a copy with other settings, which keeps whatever a subclass adds."""
    twin = copy.copy(loader)
    # Persistent workers would go on with the original's sampler.
    vars(twin).update(settings, persistent_workers=False, in_order=True)
    return twin


def _every_row(sampler: Any, n_rows: int) -> Iterable[Any]:
    """Return a sampler of all the rows that this one can draw, in a fixed order.

    That is the whole data set of ``n_rows``, unless the sampler picks a subset on
    purpose. A sampler of an unknown class is run to find out, and is refused if it
    gives neither all rows nor always the same ones.
    """
    if type(sampler) is BatchSampler:
        rows = _every_row(sampler.sampler, n_rows)
        return BatchSampler(rows, sampler.batch_size, drop_last=False)
    if type(sampler) in ROWS_OF:
        return ROWS_OF[type(sampler)](sampler)
    items = list(sampler)
    batched = any(map(np.ndim, items[:1]))
    first = seen = np.array(list(chain(*items)) if batched else items)
    ordered = True
    for _ in range(N_EPOCHS):
        again = np.array(list(chain(*sampler) if batched else sampler))
        seen, ordered = (
            np.union1d(seen, again),
            ordered and np.array_equal(first, again),
        )
    steady = len(seen) == len(first) == len(np.unique(first))
    if len(seen) < n_rows and (not steady or getattr(sampler, "drop_last", False)):
        raise ValueError(
            f"The loader's {type(sampler).__name__} drops or resamples rows, and it is "
            "not known which ones it stands for. Give the Dataset, or a Subset of it."
        )
    if steady and ordered:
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


class _Arrays(Dataset[Any]):
    """An ``(X, y)`` pair, which gives whole batches."""

    def __init__(self, X: Any, y: Any) -> None:
        named = dict(X) if isinstance(X, Mapping) else {"": X}
        self.inputs = {key: _as_tensor(value) for key, value in named.items()}
        self.y = y if y is None or isinstance(y, Tensor) else np.asarray(y)
        parts = (*self.inputs.values(), self.y)
        lengths = {len(part) for part in parts if part is not None}
        if len(lengths) > 1:
            raise ValueError(
                f"X and y have inconsistent numbers of samples: {lengths}."
            )
        self.length = lengths.pop()

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, rows: list[int]) -> tuple[Any, ...]:
        inputs = {key: tensor[rows] for key, tensor in self.inputs.items()}
        first = inputs.get("", inputs)
        return (first,) if self.y is None else (first, self.y[rows])


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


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
