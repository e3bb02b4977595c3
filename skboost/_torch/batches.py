"""The ways that torch users hold data, as calls of a model and their labels."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

BATCH_SIZE = 64
LABEL_KEYS = ("labels", "label")
# The label of a token that has none, in torch and in Hugging Face's libraries.
NO_LABEL = -100
PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel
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


@dataclass(frozen=True)
class Batch:
    """A model's arguments, with any labels and any mask of the real tokens."""

    args: list[Any]
    kwargs: dict[str, Any]
    labels: Any
    attention_mask: Any

    def run(self, model: nn.Module) -> Any:
        """Call the model on copies of the arguments, for it may work in place."""
        # Replicas would each run the layer on a part of the batch.
        model = model.module if isinstance(model, PARALLEL) else model
        floats = (p for p in model.parameters() if p.is_floating_point())
        like = next(floats, torch.empty(0))

        def place(value: Tensor) -> Tensor:
            dtype = like.dtype if value.is_floating_point() else value.dtype
            return value.detach().to(like.device, dtype, copy=True)

        output = model(
            *map_tensors(place, self.args), **map_tensors(place, self.kwargs)
        )
        # Autocast keeps rounded copies of the weights, and would miss a change to them.
        torch.clear_autocast_cache()
        return output


class Unpacker:
    """Splits batches to suit a model's ``forward``.

    The first tuple that it sees shows how many items are inputs. So that one must end
    in a label, unless ``forward`` requires all of its items.
    """

    def __init__(self, model: nn.Module) -> None:
        model = _unwrapped(model)
        parameters = _parameters(model)
        named = [
            p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self.names = [p.name for p in named]
        self.takes_anything = len(named) < len(parameters)
        self.n_required = max(1, sum(p.default is p.empty for p in named))
        self.n_inputs: int | None = None
        config = getattr(model, "config", None)
        self.decodes = getattr(config, "is_encoder_decoder", False) and (
            getattr(model, "can_generate", bool)()
        )

    def __call__(self, batch: Any) -> Batch:
        """Return the batch as a call of the model."""
        call = self._split(batch)
        return _for_decoder(call) if self.decodes else call

    def _split(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            return self._from_mapping(batch, None)
        items = list(batch) if isinstance(batch, tuple | list) else [batch]
        if isinstance(items[0], Mapping):
            return self._from_mapping(items[0], items[-1] if len(items) > 1 else None)
        if self.n_inputs is None:
            self.n_inputs = max(len(items) - 1, min(len(items), self.n_required))
        inputs, rest = items[: self.n_inputs], items[self.n_inputs :]
        if len(inputs) < self.n_inputs or len(rest) > 1:
            raise ValueError(
                f"A batch has {len(items)} items, where earlier ones had "
                f"{self.n_inputs} input(s) and a label. Give the same inputs in "
                "train_data as in val_data."
            )
        labels = rest[0] if rest else None
        mask = dict(zip(self.names, inputs, strict=False)).get("attention_mask")
        if self.names == ["batch"] and not self.takes_anything:
            return Batch([(*inputs, labels)], {}, labels, mask)
        whole = len(self.names) == 1 < len(inputs) and not self.takes_anything
        return Batch([tuple(inputs)] if whole else inputs, {}, labels, mask)

    def _from_mapping(self, batch: Mapping[str, Any], labels: Any) -> Batch:
        if labels is None:
            labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        mask = batch.get("attention_mask")
        if (
            len(self.names) == 1
            and self.names[0] not in batch
            and not self.takes_anything
        ):
            return Batch([dict(batch)], {}, labels, mask)
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        return Batch([], inputs, labels, mask)


def unpacked(data: Iterable[Any], unpack: Unpacker, purpose: str) -> Iterator[Batch]:
    """Yield each batch as a call of a model, behind a progress bar."""
    batch = None
    for item in tqdm(data, desc=f"LLBoost, {purpose} rows", unit="batch", leave=False):
        yield (batch := unpack(item))
    if batch is None:
        raise ValueError(f"The {purpose} data is empty, or can be read only once.")


def takes_labels(model: nn.Module) -> bool:
    """Tell whether ``forward`` has ``labels``, or passes all on to one that has."""
    model = _unwrapped(model)
    parameters = _parameters(model)
    return any(p.name == "labels" for p in parameters) or (
        any(p.kind is p.VAR_KEYWORD for p in parameters)
        and any(map(takes_labels, model.children()))
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, PARALLEL) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    # A scripted module's class does not show its arguments; it takes what it is given.
    owner = nn.Module if isinstance(model, torch.jit.ScriptModule) else type(model)
    return list(inspect.signature(owner.forward).parameters.values())[1:]


def _for_decoder(batch: Batch) -> Batch:
    """Return an encoder-decoder's call, with the mask of the decoder's tokens."""
    if batch.kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        mask = batch.kwargs.get("decoder_attention_mask")
        return replace(batch, attention_mask=mask)
    if batch.labels is None:
        raise ValueError(
            "An encoder-decoder's outputs depend on what it has decoded. Give every "
            "sample labels or decoder_input_ids, the protected ones too."
        )
    labels = torch.as_tensor(
        batch.labels
    ).long()  # it makes its decoder's inputs of them
    kwargs = batch.kwargs | {"labels": labels}
    return replace(batch, kwargs=kwargs, attention_mask=labels != NO_LABEL)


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
