"""Which label belongs to which token: its own, or in a causal model the next one's."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skboost._torch.batches import NO_LABEL, Batch, takes_labels
from skboost._utils.backend import HostArray, to_host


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
