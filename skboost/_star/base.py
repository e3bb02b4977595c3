"""What the Star regressor and classifier share: checks, ``fit``, and mixing."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from skboost._loading import DefaultsOnLoadMixin
from skboost._star.coding import Coding, Scaling
from skboost._star.hull import Array


class BaseStarEnsemble(DefaultsOnLoadMixin, MetaEstimatorMixin, BaseEstimator, ABC):
    """Base class of the Star ensembles."""

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_members: int = 5,
        members: str | list[FrozenEstimator] = "snapshot",
        weights: str = "learned",
        epochs_per_member: int | None = None,
        star_epochs: int | None = None,
        n_outputs_param: str | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.n_members = n_members
        self.members = members
        self.weights = weights
        self.epochs_per_member = epochs_per_member
        self.star_epochs = star_epochs
        self.n_outputs_param = n_outputs_param
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Make the members, then train the star net together with the weights.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...)
            A table, images, or integer ids. It is cast to what the module takes.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets. Only a regressor takes several columns.

        Returns
        -------
        self : object
            The fitted ensemble.
        """
        if find_spec("skorch") is None or find_spec("torch") is None:
            raise ImportError(
                f"{type(self).__name__} needs torch and skorch. Install the 'torch' "
                'extra: pip install ".[torch]" in a clone of skboost.'
            )
        from skboost._star.procedure import Plan, fit_star

        self._check_parameters()
        mix = self._resolve_mix()
        rows, targets = validate_data(
            self, X, y, allow_nd=True, multi_output=is_regressor(self)
        )
        rows = rows.astype(np.float64) if rows.dtype.kind == "O" else rows
        coding, targets = self._encode(rows, targets)
        if self.estimator is None:
            outputs = Scaling.standardising(targets) if mix == "values" else Scaling()
            coding = replace(
                coding, inputs=Scaling.standardising(rows), outputs=outputs
            )
        plan = Plan(
            self.estimator,
            self.members,
            self.n_members if isinstance(self.members, str) else len(self.members),
            self.weights,
            mix,
            self.epochs_per_member,
            self.star_epochs,
            self.n_outputs_param,
            self.n_jobs,
            self.verbose,
            # Drawing from NumPy's global generator would not leave it as it was.
            seed=secrets.randbits(31)
            if self.random_state is None
            else check_random_state(self.random_state).randint(2**31 - 1),
        )
        ensemble = fit_star(plan, coding, X, rows, targets)
        self._coding, self._mix = coding, mix
        self.estimators_ = ensemble.estimators
        self.weights_ = ensemble.weights
        self.history_ = ensemble.history
        self.hull_gap_ = ensemble.hull_gap
        return self

    @abstractmethod
    def _encode(self, X: Array, y: Array) -> tuple[Coding, Array]:
        """Return the coding, and the targets as 2-D values or as class indices."""

    @abstractmethod
    def _resolve_mix(self) -> str:
        """Name what is averaged: "values", "logits" or "probabilities"."""

    def _member_outputs(self, X: ArrayLike) -> Array:
        """Return every member's values or log-probabilities."""
        check_is_fitted(self)
        from skboost._star.members import outputs_of

        rows = validate_data(self, X, allow_nd=True, reset=False)
        return np.array(
            [
                outputs_of(member, X, rows, self._coding, f"member {index}")
                for index, member in enumerate(self.estimators_)
            ]
        )

    def _check_parameters(self) -> None:
        check_scalar(self.n_members, "n_members", Integral, min_val=1)
        check_scalar(self.verbose, "verbose", Integral, min_val=0)
        for name, least in (
            ("epochs_per_member", 1),
            ("star_epochs", 0),
            ("n_jobs", None),
        ):
            if getattr(self, name) is not None:
                check_scalar(getattr(self, name), name, Integral, min_val=least)
        check_option(self.weights, "weights", ("learned", "exact", "uniform"))
        if self.n_outputs_param is not None:
            check_scalar(self.n_outputs_param, "n_outputs_param", str)
            if self.estimator is None or "__" not in self.n_outputs_param:
                raise ValueError(
                    "n_outputs_param names a parameter of your own net, such as "
                    "'module__n_outputs'. The default net sizes itself."
                )
        models = [self.estimator]
        if isinstance(self.members, str):
            check_option(self.members, "members", ("snapshot", "independent"))
        elif (
            isinstance(self.members, list | tuple)
            and self.members
            and all(isinstance(member, FrozenEstimator) for member in self.members)
        ):
            models += self.members
        else:
            raise ValueError(
                "members must be 'snapshot', 'independent' or a list of fitted models, "
                "each wrapped in sklearn.frozen.FrozenEstimator."
            )
        wrong = is_classifier if is_regressor(self) else is_regressor
        if any(isinstance(m, BaseEstimator) and wrong(m) for m in models):
            raise ValueError(
                f"{type(self).__name__} was given a net or a member of the other "
                "kind. Classifiers and regressors each have their own Star ensemble."
            )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimators_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def check_option(value: Any, name: str, options: tuple[str, ...]) -> None:
    """Raise unless ``value`` is one of the ``options``."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")
