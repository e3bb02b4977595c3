"""Torch modules as predictors of the user's rows and targets."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.utils import gen_batches

from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.outputs import as_input, average, first, to_common
from skboost._star.predictor import Predictor, PredictsClasses, PredictsValues
from skboost._star.rows import Rows, count, each, take


class Member(Predictor):
    """A trained module, kept on the CPU so that it loads anywhere.

    It predicts on ``device`` where that is there.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        coding: Coding,
        form: str,
        dtype: Any,
        batch_size: int,
        device: str,
    ) -> None:
        self.module = module
        self.coding = coding
        self.form = form
        self.dtype = dtype
        self.batch_size = batch_size
        self.device = device

    @property
    def block_size(self) -> None:
        """None: the module runs in batches of its own."""

    def run(self, X: Any) -> Array:
        """Return ``outputs`` for rows that the coding has made ready."""
        device = torch.device(self.device)
        if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
            return self._run(
                copy.deepcopy(self.module).to(device), X, self.dtype, device
            )
        device = torch.device("cpu")
        # In float32, a row's output depends slightly on the rest of its batch. Tables
        # are cheap enough to keep the user's float64, unless the module casts inside.
        if not isinstance(X, dict) and X.dtype == np.float64 and X.ndim == 2:
            dtype = torch.float64 if self.dtype.is_floating_point else self.dtype
            with contextlib.suppress(RuntimeError):
                return self._run(copy.deepcopy(self.module).double(), X, dtype, device)
        return self._run(self.module, X, self.dtype, device)

    def _run(
        self,
        module: torch.nn.Module,
        X: Rows,
        dtype: Any,
        device: torch.device,
    ) -> Array:
        def forward(batch: slice) -> torch.Tensor:
            rows = each(lambda part: part.to(device), as_input(take(X, batch), dtype))
            return first(module(**rows) if isinstance(rows, dict) else module(rows))

        with torch.no_grad():
            output = torch.cat([*map(forward, gen_batches(count(X), self.batch_size))])
        return self.coding.outputs.undo(to_common(output, self.form).cpu().numpy())


class MemberRegressor(PredictsValues, Member):
    """One of the user's nets in a Star regressor."""


class MemberClassifier(PredictsClasses, Member):
    """One of the user's nets in a Star classifier."""


class FoldAverage(torch.nn.Module):
    """The mean of one module from each fold, as values or log-probabilities."""

    def __init__(self, members: Sequence[Member], mix: str) -> None:
        super().__init__()
        self.folds = torch.nn.ModuleList(member.module for member in members)
        self.forms, self.mix = [member.form for member in members], mix

    def forward(self, /, *inputs: Any, **named: Any) -> torch.Tensor:
        """Run every fold's module, and mix them as the ensemble mixes its members."""
        outputs = [
            to_common(first(module(*inputs, **named)), form)
            for module, form in zip(self.folds, self.forms, strict=True)
        ]
        return average(torch.stack(outputs), self.mix)


def make_member(module: torch.nn.Module, coding: Coding, *settings: Any) -> Member:
    """Return a regressor or a classifier, with the other arguments of ``Member``."""
    kind = MemberRegressor if coding.classes is None else MemberClassifier
    return kind(module, coding, *settings)


def average_folds(members: Sequence[Member], mix: str) -> Member:
    """Return one member in place of its nets in all the folds."""
    one, form = members[0], "values" if mix == "values" else "logits"
    if len(members) == 1:
        return one
    module = FoldAverage(members, mix).eval()
    return make_member(module, one.coding, form, one.dtype, one.batch_size, one.device)
