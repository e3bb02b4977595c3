"""What a batch means to a model: its arguments, its real tokens, and its labels.

Users hold batches as tuples or dicts, in the conventions of plain torch or of Hugging
Face. ``Unpacker`` matches them to the signature of the model's ``forward``,
``TokenSelector`` pairs each token with its label, and ``read_targets`` tells from the
labels what the task is. ``reading`` calls all three.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from skboost._torch.loaders import map_tensors
from skboost._utils.backend import HostArray, to_host

LABEL_KEYS = ("labels", "label")
# The label of a token that has none, in torch and in Hugging Face's libraries.
NO_LABEL = -100
PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel

#: What a row's targets are: real values, one class, or several labels.
Kind: TypeAlias = Literal["values", "classes", "labels"]
# The names that Hugging Face's configs give to the three.
PROBLEM_TYPES: dict[Any, Kind] = {
    "regression": "values",
    "single_label_classification": "classes",
    "multi_label_classification": "labels",
}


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
        weight = next(floats, torch.empty(0))

        def place(value: Tensor) -> Tensor:
            dtype = weight.dtype if value.is_floating_point() else value.dtype
            return value.detach().to(weight.device, dtype, copy=True)

        args, kwargs = map_tensors(place, (self.args, self.kwargs))
        output = model(*args, **kwargs)
        # Autocast keeps rounded copies of the weights, and would miss a change to them.
        torch.clear_autocast_cache()
        return output


class Unpacker:
    """Turns what a loader yields into a ``Batch`` that suits a model's ``forward``.

    The first tuple that it sees shows how many items are inputs. So that one must end
    in a label, unless ``forward`` requires all of its items.
    """

    def __init__(self, model: nn.Module) -> None:
        model = _unwrapped(model)
        parameters = _parameters(model)
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        named = [p for p in parameters if p.kind not in variadic]
        self.names = [p.name for p in named]
        # A ``forward`` with a single parameter may want the whole batch in it.
        self.takes_one = len(parameters) == len(named) == 1
        self.n_required = max(1, sum(p.default is p.empty for p in named))
        self.n_inputs: int | None = None
        config = getattr(model, "config", None)
        has_decoder = getattr(config, "is_encoder_decoder", False)
        self.decodes = has_decoder and getattr(model, "can_generate", bool)()

    def __call__(self, batch: Any) -> Batch:
        """Return the batch as a call of the model."""
        items = list(batch) if isinstance(batch, tuple | list) else [batch]
        unpack = self._from_dict if isinstance(items[0], Mapping) else self._from_tuple
        return _for_decoder(unpack(items)) if self.decodes else unpack(items)

    def _from_tuple(self, items: list[Any]) -> Batch:
        """Unpack inputs, which a label may follow."""
        if self.n_inputs is None:
            self.n_inputs = max(len(items) - 1, min(len(items), self.n_required))
        if len(items) - self.n_inputs not in (0, 1):
            raise ValueError(
                f"A batch has {len(items)} items, where earlier ones had "
                f"{self.n_inputs} input(s) and a label. Give the same inputs in "
                "train_data as in val_data."
            )
        inputs = items[: self.n_inputs]
        labels = items[-1] if len(items) > len(inputs) else None
        mask = dict(zip(self.names, inputs, strict=False)).get("attention_mask")
        if self.takes_one and self.names == ["batch"]:
            inputs = [(*inputs, labels)]
        elif self.takes_one and len(inputs) > 1:
            inputs = [tuple(inputs)]
        return Batch(inputs, {}, labels, mask)

    def _from_dict(self, items: list[Any]) -> Batch:
        """Unpack a dict, whose labels are inside it or follow it."""
        batch, labels = items[0], items[-1] if len(items) > 1 else None
        if labels is None:
            labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        mask = batch.get("attention_mask")
        if self.takes_one and self.names[0] not in batch:
            return Batch([dict(batch)], {}, labels, mask)
        inputs = {key: value for key, value in batch.items() if key not in LABEL_KEYS}
        return Batch([], inputs, labels, mask)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Look through data parallelism and ``torch.compile``."""
    while isinstance(model, PARALLEL) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Return the parameters of ``forward``, without ``self``."""
    # A scripted module's class does not show its arguments; it takes what it is given.
    owner = nn.Module if isinstance(model, torch.jit.ScriptModule) else type(model)
    return list(inspect.signature(owner.forward).parameters.values())[1:]


def _for_decoder(batch: Batch) -> Batch:
    """Return an encoder-decoder's call, with the mask of the decoder's tokens."""
    if batch.kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        return replace(batch, attention_mask=batch.kwargs.get("decoder_attention_mask"))
    if batch.labels is None:
        raise ValueError(
            "An encoder-decoder's outputs depend on what it has decoded. Give every "
            "sample labels or decoder_input_ids, the protected ones too."
        )
    # The model makes its decoder's inputs from the labels (teacher forcing).
    labels = torch.as_tensor(batch.labels).long()
    kwargs = batch.kwargs | {"labels": labels}
    return replace(batch, kwargs=kwargs, attention_mask=labels != NO_LABEL)


class TokenSelector:
    """Picks a batch's real tokens, and the label that each one is to predict.

    That is its own label, or in a causal language model the next token's. The first
    batch that has labels shows which.
    """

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
        """Mark the real tokens, or with ``labels`` the labelled ones.

        ``shape`` is that of the scores, (n_samples, n_tokens, n_outputs). Return a mask
        of shape (n_samples, n_tokens), and the labels of the marked tokens, of shape
        (n_marked, ...). Virtual tokens count as real, but have no label.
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
                self.shifts = self._needs_shift(batch, labels, shape[-1])
            labels = _shifted(labels) if self.shifts else labels
        real &= (labels != NO_LABEL).reshape(*real.shape, -1).all(axis=-1)
        return real, labels[real]

    def _needs_shift(self, batch: Batch, labels: HostArray, n_outputs: int) -> bool:
        """Tell whether the model's loss scores a token against the next one's label.

        Names and configs do not say: some causal models shift, and others do not. The
        gradient of that loss does, for it is negative at the label that it rewards.
        """
        if not 0 <= labels.max() < n_outputs:
            return False
        inputs = batch.kwargs.get("input_ids"), *batch.args, *batch.kwargs.values()
        found = (x for x in inputs if isinstance(x, Tensor) and x.shape == labels.shape)
        tokens, known = next(map(to_host, found), None), labels != NO_LABEL
        repeats_input = tokens is not None and (labels == tokens)[known].all()
        if tokens is not None and not repeats_input:
            inner = known & (_shifted(tokens) != NO_LABEL)
            if inner.any() and (labels == _shifted(tokens))[inner].all():
                return False  # the user has shifted them
        if (gradient := self._loss_gradient(batch, labels, n_outputs)) is not None:
            gradient = gradient[:, -labels.shape[1] :]  # without any virtual tokens
            return _sum_at(gradient, _shifted(labels)) < _sum_at(gradient, labels)
        if repeats_input:
            raise ValueError(
                "The labels are the input tokens, and the model has no loss that shows "
                "whether to shift them, so a patch would learn to repeat its input. "
                "For a causal model, give each token the next one's label "
                f"({NO_LABEL} last)."
            )
        return False

    def _loss_gradient(self, batch: Batch, labels: HostArray, n_outputs: int) -> Any:
        """Return the gradient of the model's own loss in its scores, or None."""
        if not _takes_labels(self.model):
            return None
        leaves = []

        def start_graph(_: Any, args: Any, scores: Tensor) -> Tensor:
            torch.set_grad_enabled(True)  # only from here on, which saves memory
            leaves.append(scores.detach().requires_grad_())
            return leaves[-1].clone()

        kwargs = batch.kwargs | {"labels": torch.tensor(labels).long()}
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear) and layer.out_features == n_outputs:
                    hooks.enter_context(layer.register_forward_hook(start_graph))
            output = replace(batch, kwargs=kwargs).run(self.model)
        loss = output.get("loss") if isinstance(output, dict) else output
        loss = loss[0] if isinstance(loss, tuple) else getattr(loss, "loss", loss)
        if not (leaves and isinstance(loss, Tensor) and loss.ndim == 0):
            return None
        return torch.autograd.grad(loss, leaves[-1])[0]


def _takes_labels(model: nn.Module) -> bool:
    """Tell whether ``forward`` has ``labels``, or passes all on to one that has."""
    model = _unwrapped(model)
    parameters = _parameters(model)
    return any(p.name == "labels" for p in parameters) or (
        any(p.kind is p.VAR_KEYWORD for p in parameters)
        and any(map(_takes_labels, model.children()))
    )


def _shifted(labels: HostArray) -> HostArray:
    """Give each token the label of the next one, in (n_samples, n_tokens)."""
    return np.c_[labels[:, 1:], np.full(len(labels), NO_LABEL)]


def _sum_at(values: Tensor, labels: HostArray) -> float:
    """Sum values of shape (n_samples, n_tokens, n_outputs) at each token's label."""
    known = (labels != NO_LABEL).nonzero()
    return values[(*known, labels[known].astype(int))].float().sum().item()


def read_targets(
    y: Any, n_outputs: int, link: str | None, model: nn.Module, classify: bool | None
) -> tuple[Kind, Any]:
    """Return the kind of the labels ``y``, and the labels as an estimator takes them.

    ``y`` has the shape (n_rows,) or (n_rows, n_outputs), or is None. One-hot rows
    become class indices. ``link`` is what follows the last layer. ``classify`` is the
    user's choice, if any. It goes before the ``problem_type`` of the model's config,
    and that before what the labels look like.
    """
    config = getattr(model, "config", None)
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
