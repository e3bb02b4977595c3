"""Part of ``boost_model``: batches."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from skboost._torch.loaders import map_tensors
from skboost._utils.backend import HostArray, to_host

LABEL_KEYS = ("labels", "label")
# The label of a token that has none, in torch and in Hugging Face's libraries.
NO_LABEL = -100
PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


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


class Tokens:
    """Picks a batch's real tokens; the first labelled one shows whether to shift."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        configs = [getattr(m, "active_peft_config", None) for m in model.modules()]
        # The number of tokens that PEFT's prompt tuning puts before a text.
        self.n_virtual = max(getattr(c, "num_virtual_tokens", 0) for c in configs)
        # A PEFT tagger never shifts, and its loss wants labels for those tokens too.
        tags = any(getattr(c, "task_type", None) == "TOKEN_CLS" for c in configs)
        self.shifts = False if tags else None

    def select(
        self, batch: Batch, shape: tuple[int, ...], labels: HostArray | None
    ) -> tuple[HostArray, HostArray | None]:
        """Mark the real tokens among scores of this shape, or the labelled ones.

        Return too the label that each marked token's scores are to predict. Prompt
        tuning puts virtual tokens first, which count as real but have no label.
        """
        given = [np.shape(x) for x in (batch.attention_mask, labels) if x is not None]
        width = shape[1] - self.n_virtual
        if self.n_virtual and given and given[0][1:2] == (width,):
            labels = None if labels is None else labels[:, -width:]
            real, labels = self.select(batch, (shape[0], width, *shape[2:]), labels)
            virtual = np.full((len(real), self.n_virtual), labels is None)
            return np.c_[virtual, real], labels
        real = np.ones(shape[:-1], dtype=bool)
        if any(each[: real.ndim] != real.shape for each in given):
            raise ValueError(
                f"The last layer runs per token, and its tokens have the shape "
                f"{real.shape}, but the mask or the labels have {given}. Give one "
                f"label a token ({NO_LABEL} for none), or pool before it."
            )
        if batch.attention_mask is not None:
            real &= to_host(batch.attention_mask) != 0
        if labels is None:
            return real, None
        if labels.ndim == real.ndim == 2 and shape[-1] > 1:
            labels = np.where(real, labels, np.int64(NO_LABEL))
            if self.shifts is None and (labels != NO_LABEL).any():
                self.shifts = _needs_shift(self.model, shape[-1], batch, labels)
            labels = _shifted(labels) if self.shifts else labels
        real &= (labels != NO_LABEL).reshape(*real.shape, -1).all(axis=-1)
        return real, labels[real]


def _shifted(labels: HostArray) -> HostArray:
    """Give each token the label of the next one."""
    return np.c_[labels[:, 1:], np.full(len(labels), NO_LABEL)]


def _needs_shift(
    model: nn.Module, n_outputs: int, batch: Batch, labels: HostArray
) -> bool:
    """Tell whether the model's own loss scores a token against the next one's label.

    Names and configs do not say: some causal models shift, and others do not.
    """
    if not 0 <= labels.max() < n_outputs:
        return False
    tokens, known = _tokens(batch, labels.shape), labels != NO_LABEL
    echoes = tokens is not None and (labels == tokens)[known].all()
    if tokens is not None and not echoes:
        inner = known & (_shifted(tokens) != NO_LABEL)
        if inner.any() and (labels == _shifted(tokens))[inner].all():
            return False  # the user has shifted them
    slopes = _loss_slopes(model, n_outputs, batch, labels)
    if slopes is not None:
        slopes = slopes[:, -labels.shape[1] :]  # without any virtual tokens
        return _pull(slopes, _shifted(labels)) > _pull(slopes, labels)
    if echoes:
        raise ValueError(
            "The labels are the input tokens, and the model has no loss that shows "
            "whether to shift them, so a patch would learn to repeat its input. For a "
            f"causal model, give each token the next one's label ({NO_LABEL} last)."
        )
    return False


def _tokens(batch: Batch, shape: tuple[int, ...]) -> HostArray | None:
    inputs = batch.kwargs.get("input_ids"), *batch.args, *batch.kwargs.values()
    found = (x for x in inputs if isinstance(x, Tensor) and x.shape == shape)
    return next(map(to_host, found), None)


def _loss_slopes(
    model: nn.Module, n_outputs: int, batch: Batch, labels: HostArray
) -> Tensor | None:
    """Return the gradient of the model's own loss by its scores, if it has one."""
    if not takes_labels(model):
        return None
    leaves = []

    def start_graph(_: Any, args: Any, scores: Tensor) -> Tensor:
        torch.set_grad_enabled(True)
        leaves.append(scores.detach().requires_grad_())
        return leaves[-1].clone()

    call = replace(batch, kwargs=batch.kwargs | {"labels": torch.tensor(labels).long()})
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == n_outputs:
                hooks.enter_context(layer.register_forward_hook(start_graph))
        output = call.run(model)
    loss = output.get("loss") if isinstance(output, dict) else output
    loss = loss[0] if isinstance(loss, tuple) else getattr(loss, "loss", loss)
    if not (leaves and isinstance(loss, Tensor) and loss.ndim == 0):
        return None
    return torch.autograd.grad(loss, leaves[-1])[0]


def _pull(slopes: Tensor, labels: HostArray) -> float:
    """Return how hard the loss raises the scores of these labels."""
    known = (labels != NO_LABEL).nonzero()
    return -slopes[(*known, labels[known].astype(int))].float().sum().item()


Kind: TypeAlias = Literal["values", "classes", "labels"]

# The names that Hugging Face's configs give to the three.
PROBLEM_TYPES: dict[Any, Kind] = {
    "regression": "values",
    "single_label_classification": "classes",
    "multi_label_classification": "labels",
}


def read_targets(
    y: Any, n_outputs: int, link: str | None, config: Any, classify: bool | None
) -> tuple[Kind, Any]:
    """Return their kind and the targets; ``classify`` is the user's word, if any."""
    kind = PROBLEM_TYPES.get(getattr(config, "problem_type", None))
    if y is None:
        if link == "sigmoid":
            return kind or ("labels" if n_outputs > 1 else "classes"), None
        return kind or ("classes" if n_outputs > 1 else "values"), None
    binary = y.dtype.kind not in "fiu" or bool(np.isin(y, (0, 1)).all())
    if classify is None and kind is None:
        classify = binary if n_outputs == 1 or y.size > len(y) else True
    if classify is False or (classify is None and kind == "values"):
        return "values", y
    if y.size == len(y):
        return "classes", y.reshape(len(y))
    one_hot = np.allclose(y.sum(axis=1), 1) and link != "sigmoid"
    if kind == "classes" or (one_hot and kind != "labels"):
        return "classes", y.argmax(axis=1)
    return "labels", y.astype(int)
