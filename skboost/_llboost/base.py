"""What the regressor and the classifier share: which rows are which, and ``fit``."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, check_array, check_random_state, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skboost._llboost import wrappers
from skboost._llboost.boosting import Outcome, Settings, boost
from skboost._llboost.device import HostArray, gpu_holding, to_host
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.features import features_of
from skboost._llboost.grouping import choose_validation_rows
from skboost._llboost.heads import AffineHead
from skboost._llboost.inputs import (
    Sample,
    check_parameters,
    check_weights,
    count_rows,
    is_mapped,
)
from skboost._llboost.networks import as_net_input, is_skorch
from skboost._llboost.rows import FEATURE_FORMAT
from skboost._llboost.tasks import Task
from skboost._llboost.ways import check_way, resolve_preserve
from skboost._loading import DefaultsOnLoadMixin


class HostScoreMixin:
    """Lets scikit-learn's ``score`` take tensors and CuPy arrays."""

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``fit`` took them.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.

        Returns
        -------
        score : float
            The same measure whatever ``scoring`` is.
        """
        return super().score(X, to_host(y), to_host(sample_weight))  # type: ignore[misc]


class BaseLLBoost(DefaultsOnLoadMixin, MetaEstimatorMixin, BaseEstimator):
    """Base class of the LLBoost estimators, which differ in their ``_task``."""

    _task: ClassVar[Task]
    # So that a Pipeline can transform and pass on the validation rows unasked.
    __metadata_request__fit: ClassVar = dict.fromkeys(
        ("X_val", "y_val", "sample_weight_val"), True
    )

    def __init__(
        self,
        estimator: Any = None,
        *,
        solver: str = "convex",
        gamma: float | str = "auto",
        rank: float | None = None,
        protect: Any = None,
        n_candidates: int = 10_000,
        scoring: Any = None,
        validation_fraction: float = 0.2,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.solver = solver
        self.gamma = gamma
        self.rank = rank
        self.protect = protect
        self.n_candidates = n_candidates
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the head unless it is frozen, then boost it on the validation rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``estimator`` takes them, so raw text for a text Pipeline. With
            ``X_val`` they are the protected rows, and with ``protect`` the validation
            rows. Otherwise they are split into both.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights. A row of weight 0 is absent, and so is not protected.
        X_val : {array-like, sparse matrix} of shape (n_val, n_features), default=None
            Validation rows, which the head has not seen.
        y_val : array-like of shape (n_val,) or (n_val, n_outputs), default=None
            Their targets.
        sample_weight_val : array-like of shape (n_val,), default=None
            Their weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        model = self._check_setup(X_val, y_val, sample_weight_val)
        rng = check_random_state(self.random_state)
        settings = Settings(
            self.solver,
            self.gamma,
            self.rank,
            resolve_preserve(getattr(self, "preserve", "outputs"), self.protect),
            self.n_candidates,
            self.scoring,
            self.device,
            gpu_holding(X, X_val, self.protect),
            self.verbose,
            seed=rng.randint(2**31 - 1),
        )
        raw = _takes_raw_rows(model)
        given = self._check_sample(X, y, sample_weight, "", raw)
        sample, mask = given.weighted_rows(), None
        protected: Any
        if isinstance(self.protect, FeatureSubspace):
            names = getattr(self, "feature_names_in_", None)
            self.protect._check_columns(self.n_features_in_, names, "X")
            protected, validation = self.protect, sample
        elif self.protect is not None:
            protected = Sample(self._check_rows(self.protect, "protect", raw))
            validation = sample
        elif X_val is not None:
            validation = self._check_sample(
                X_val, y_val, sample_weight_val, "_val", raw
            )
            protected, validation = sample, validation.weighted_rows()
        else:
            strata = self._task.strata(sample.y)
            mask = choose_validation_rows(
                sample.X, strata, self.validation_fraction, rng
            )
            protected, validation = (
                sample.take(np.flatnonzero(m)) for m in (~mask, mask)
            )
        if self.protect is None:
            if not wrappers.is_frozen(model):
                self._task.check_compatible(protected.y, validation.y)
            model = wrappers.fit_clone(model, protected)

        opened, (old, new) = features_of(model, protected, validation)
        outcome = boost(opened.head, old, new, self._task, settings)
        if mask is not None and not outcome.searched:
            model, mask = wrappers.fit_clone(model, sample), np.zeros_like(mask)
            opened, (whole,) = features_of(model, sample)
            outcome = _with_plain_head(outcome, opened.head, whole.matrix)
        self.estimator_ = wrappers.with_head(model, opened.closed(outcome.head))
        self._store(outcome)
        self.validation_mask_ = mask
        if mask is not None and given.weights is not None:
            self.validation_mask_ = np.zeros(len(given.weights), dtype=bool)
            self.validation_mask_[given.weights > 0] = mask
        return self

    def predict(self, X: ArrayLike) -> HostArray:
        """Predict with the boosted head.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``fit`` took them.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions, on the host.
        """
        return self._delegate("predict", X)

    def _delegate(self, method: str, X: ArrayLike) -> HostArray:
        check_is_fitted(self)
        X = self._check_rows(X, None, _takes_raw_rows(self.estimator_))
        return getattr(self.estimator_, method)(as_net_input(self.estimator_, X))

    def _model(self) -> Any:
        return self._task.default_head() if self.estimator is None else self.estimator

    def _check_setup(self, X_val: Any, y_val: Any, sample_weight_val: Any) -> Any:
        """Return the model to boost, if the parameters name one way to give rows."""
        check_parameters(self.get_params(deep=False))
        check_scoring(self, self.scoring)
        model = self._model()
        if not self._task.accepts(model):
            name = type(wrappers.layers(model)[-1]).__name__
            raise ValueError(
                f"{type(self).__name__} needs a {self._task.kind} as its head, and "
                f"{name} is not one."
            )
        check_way(model, self.protect, X_val, y_val, sample_weight_val)
        return model

    def _check_sample(
        self, X: Any, y: Any, weights: Any, suffix: str, raw: bool
    ) -> Sample:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y "
                "is None."
            )
        X = self._check_rows(X, f"X{suffix}", raw)
        y = self._task.check_targets(to_host(y), f"y{suffix}")
        if len(y) != (n_rows := count_rows(X)):
            raise ValueError(
                f"X{suffix} and y{suffix} have inconsistent numbers of samples: "
                f"{n_rows} and {len(y)}."
            )
        return Sample(X, y, check_weights(weights, n_rows, f"sample_weight{suffix}"))

    def _check_rows(self, X: Any, name: str | None, raw: bool) -> Any:
        """Return rows on the host; ``name`` "X" sets the columns that others must have.

        ``raw`` rows go to a Pipeline or a net, which alone knows what it can take.
        """
        if raw and isinstance(X, Mapping):  # a net's named inputs have no columns
            return X
        X = to_host(X)
        table = hasattr(X, "columns")
        # What fit does not read of a file in blocks, it checks when it gathers it.
        if not (raw or table or (name and is_mapped(X))):
            X = check_array(X, input_name=name or "X", estimator=self, **FEATURE_FORMAT)
        try:
            validate_data(self, X, reset=name == "X", skip_check_array=True)
        except ValueError as error:
            if name is None:
                raise
            raise ValueError(f"{name} must have the columns of X. {error}") from error
        if table and not raw:
            check_array(X, input_name=name or "X", estimator=self, **FEATURE_FORMAT)
        elif count_rows(X) == 0:
            raise ValueError(f"{name or 'X'} is empty: at least 1 sample is required.")
        return X

    def _store(self, outcome: Outcome) -> None:
        self.coef_ = outcome.coef
        self.intercept_ = outcome.intercept
        self.perturbation_ = outcome.perturbation
        self.gamma_ = outcome.gamma
        self.rank_ = outcome.rank
        self.spectrum_ = outcome.spectrum
        self.device_ = outcome.device
        self.baseline_score_ = outcome.baseline_score
        self.best_score_ = outcome.best_score
        self.search_results_ = outcome.table
        self.train_drift_ = outcome.drift

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimator_")

    def __sklearn_tags__(self) -> Tags:
        tags, head = super().__sklearn_tags__(), get_tags(self._model())
        tags.input_tags = copy.copy(head.input_tags)
        tags.target_tags.multi_output = (
            self._task.multi_output and head.target_tags.multi_output
        )
        return tags


def _takes_raw_rows(model: Any) -> bool:
    return bool(wrappers.transformers(model)) or is_skorch(wrappers.layers(model)[-1])


def _with_plain_head(outcome: Outcome, estimator: Any, matrix: Any) -> Outcome:
    """Put an unboosted head, which takes rows like ``matrix``, in the outcome."""
    head = AffineHead(estimator, matrix, matrix)
    zero = np.zeros_like(head.weights)
    coef, intercept = head.perturbed_weights(zero)
    return replace(
        outcome, head=estimator, coef=coef, intercept=intercept, perturbation=zero
    )
