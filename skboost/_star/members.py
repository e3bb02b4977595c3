"""Trained nets as predictors of the user's rows and targets."""

import contextlib
import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array
from skorch import NeuralNet

from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.outputs import as_input, first, to_common
from skboost._star.seeding import seeded

# The least probability that a member of another kind may give: 0 has no logarithm.
PROBABILITY_FLOOR = 1e-15


class Member(BaseEstimator):
    """A trained module, kept on the CPU so that it loads anywhere.

    It predicts on ``device`` where that is there.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        coding: Coding,
        form: str,
        dtype: torch.dtype,
        batch_size: int,
        device: str,
    ) -> None:
        self.module = module
        self.coding = coding
        self.form = form
        self.dtype = dtype
        self.batch_size = batch_size
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike) -> "Member":
        """Do nothing: the module is trained."""
        return self

    def outputs(self, X: Any) -> Array:
        """Return values or log-probabilities, of shape (n_rows, n_outputs)."""
        X = check_array(X, allow_nd=True, input_name="X")
        self.coding.check_shape(X)
        X, device = self.coding.inputs.apply(X), torch.device(self.device)
        if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
            return self._run(
                copy.deepcopy(self.module).to(device), X, self.dtype, device
            )
        device = torch.device("cpu")
        # In float32, a row's output depends slightly on the rest of its batch. Tables
        # are cheap enough to keep the user's float64, unless the module casts inside.
        if X.dtype == np.float64 and X.ndim == 2:
            dtype = torch.float64 if self.dtype.is_floating_point else self.dtype
            with contextlib.suppress(RuntimeError):
                return self._run(copy.deepcopy(self.module).double(), X, dtype, device)
        return self._run(self.module, X, self.dtype, device)

    def _run(
        self,
        module: torch.nn.Module,
        X: Array,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Array:
        batches = as_input(X, dtype).split(self.batch_size)
        with torch.no_grad(), seeded(0, device):
            output = torch.cat([first(module(rows.to(device))) for rows in batches])
        return self.coding.outputs.undo(to_common(output, self.form).cpu().numpy())

    def __sklearn_is_fitted__(self) -> bool:
        return True


class MemberRegressor(RegressorMixin, Member):
    """One net of a Star regressor."""

    def predict(self, X: ArrayLike) -> Array:
        """Return this net's own predictions."""
        return self.coding.shaped(self.outputs(X))


class MemberClassifier(ClassifierMixin, Member):
    """One net of a Star classifier."""

    @property
    def classes_(self) -> Any:
        """The class labels."""
        return self.coding.classes

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return this net's own probabilities."""
        return np.exp(self.outputs(X))

    def predict(self, X: ArrayLike) -> Array:
        """Return this net's most probable class."""
        return self.classes_[self.outputs(X).argmax(axis=1)]


def outputs_of(member: Any, given: Any, X: Array, coding: Coding, name: str) -> Array:
    """Return any member's finite outputs; ``given`` is ``X`` as the user holds it."""
    if isinstance(member, Member):
        outputs = member.outputs(X)
    else:
        outputs = _frozen_outputs(member, given, X, coding, name)
    if not np.isfinite(outputs).all():
        raise FloatingPointError(
            f"The predictions of {name} are not finite. If it diverged in training, "
            "lower lr. Otherwise look for extreme values in X, and scale it."
        )
    return outputs


def _frozen_outputs(
    member: FrozenEstimator, given: Any, X: Array, coding: Coding, name: str
) -> Array:
    if isinstance(net := member.estimator, NeuralNet):
        if net.get_params_for("iterator_valid").get("shuffle"):
            raise ValueError(
                f"{name} shuffles its predictions: unset iterator_valid__shuffle."
            )
        # skorch converts neither DataFrames nor float64.
        ids = any(isinstance(m, torch.nn.Embedding) for m in net.module_.modules())
        given = (
            X
            if ids and X.dtype.kind == "i"
            else as_input(X, next(net.module_.parameters()).dtype)
        )
    if coding.classes is None:
        with seeded(0):
            values = np.asarray(member.predict(given)).reshape(len(X), -1)
        if values.shape[1] != coding.n_outputs:
            raise ValueError(
                f"{name} has {values.shape[1]} output(s), but y has {coding.n_outputs}."
            )
        return values if values.dtype.kind == "f" else values.astype(np.float64)
    if not hasattr(member, "predict_proba"):
        raise ValueError(f"{name} has no predict_proba: use CalibratedClassifierCV.")
    order = np.argsort(member.classes_)
    if member.classes_[order].tolist() != coding.classes.tolist():
        raise ValueError(
            f"{name} has the classes {member.classes_}, but y has {coding.classes}. "
            "Fit every member on the same classes."
        )
    with seeded(0):
        return np.log(
            np.maximum(member.predict_proba(given)[:, order], PROBABILITY_FLOOR)
        )
