"""What the regressor and the classifier share: ``fit`` and ``partial_fit``.

These check the arguments, give the rows their roles, and call ``methods``. A fit works
on a copy of the estimator, so one that raises leaves the estimator as it was.
"""

import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.metrics import check_scoring
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skboost._llboost.core.head import Sample, Settings
from skboost._llboost.core.refusals import refuse
from skboost._llboost.inputs import Inputs, check_named_alike
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.methods import Method, fit_attributes
from skboost._llboost.models import wrappers
from skboost._llboost.models.boosters import check_wrapped
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.roles import (
    Task,
    check_protect_unchanged,
    remember,
    split_rows,
    with_round,
)
from skboost._llboost.teacher import check_teacher
from skboost._llboost.validation import (
    check_combination,
    check_fit_arguments,
    check_groups,
    check_labelled,
    check_must_fix,
    check_parameters,
    check_rows_given,
    is_for_display,
    without_rows,
)
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray, gpu_holding, to_host
from skboost._utils.blocks import is_unread
from skboost._utils.containers import as_net_input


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


def _can_go_in_rounds(self: "BaseLLBoost") -> bool:
    if self.protect is None or not wrappers.is_frozen(self.estimator):
        raise AttributeError("partial_fit needs a FrozenEstimator, and protect.")
    return True


class BaseLLBoost(MigratesOnLoad, MetaEstimatorMixin, BaseEstimator):
    """Base class of the LLBoost estimators, which differ in their ``_task``."""

    _task: ClassVar[Task]
    # Set by boost_model, which counts the changes of the real network itself.
    _is_limited_later = False
    # So that a Pipeline can transform and pass on the new rows unasked.
    __metadata_request__fit: ClassVar = dict.fromkeys(
        ("X_val", "y_val", "sample_weight_val", "groups", "must_fix"), True
    )
    __metadata_request__partial_fit: ClassVar = {"groups": True, "must_fix": True}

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
        max_drift: float | None = None,
        kernel: Any = None,
        length_scale: float | str = "auto",
        trees: bool | str = "auto",
        max_trees: int = 300,
        holdout: Any = None,
        max_change_rate: float | None = None,
        rules: Any = None,
        ignore_columns: Any = None,
        teacher: Any = None,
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
        self.max_drift = max_drift
        self.kernel = kernel
        self.length_scale = length_scale
        self.trees = trees
        self.max_trees = max_trees
        self.holdout = holdout
        self.max_change_rate = max_change_rate
        self.rules = rules
        self.ignore_columns = ignore_columns
        self.teacher = teacher

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        must_fix: ArrayLike | bool | None = None,
    ) -> Self:
        """Fit the model unless it is frozen, then patch it with the new rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``estimator`` takes them, so raw text for a text Pipeline. With
            ``X_val`` they are the protected rows, and with ``protect`` the new
            rows. Otherwise they are split into both.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Their targets. With ``teacher`` and ``protect`` they may be None.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights. A row of weight 0 is absent, and so is not protected.
        X_val : {array-like, sparse matrix} of shape (n_val, n_features), default=None
            New rows, which the model has not seen.
        y_val : array-like of shape (n_val,) or (n_val, n_outputs), default=None
            Their targets.
        sample_weight_val : array-like of shape (n_val,), default=None
            Their weights.
        groups : array-like of shape (n_val,) or (n_samples,), default=None
            A label for each new row, or for each row of X if there is no
            ``X_val``. Rows of one group are held out together when gamma is chosen.
            None groups rows that are nearly copies.
        must_fix : bool or array-like of bool, default=None
            True, or a mask along the same rows as ``groups``. Those rows have to come
            out right, or ``fit`` raises :class:`~skboost.exceptions.ConflictError`.
            Nothing else is learned from them.

        Returns
        -------
        self : object
            The fitted estimator. If ``fit`` raises, it is left as it was.
        """
        check_labelled(y, must_fix)
        draft, method = self._draft(X_val, y_val, sample_weight_val, must_fix)
        settings, rng = draft._settings(method, X, X_val)
        given = draft._inputs().sample(X, y, sample_weight, "", reset=True)
        if X_val is not None:
            new = draft._inputs().sample(X_val, y_val, sample_weight_val, "_val")
            new = _marked(new, groups, must_fix).present()
            attributes = draft._fit_both(given.present(), new, method, settings)
        elif self.protect is None:
            given = _marked(given, groups, must_fix)
            attributes = draft._fit_split(given, method, settings, rng)
        else:
            new = _marked(given, groups, must_fix)
            attributes = draft._fit_frozen(new, method, settings)
        return self._become(draft, attributes)

    @available_if(_can_go_in_rounds)
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        must_fix: ArrayLike | bool | None = None,
    ) -> Self:
        """Add a round of new rows, and patch the original model with all of them again.

        Earlier rows of ``must_fix`` stay fixed, their rules stay as they are, and a
        classifier's earlier rows that were right stay right.

        This needs a frozen model, and ``protect``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The new rows of this round. The estimator keeps a copy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Their targets. With ``teacher`` they may be None.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.
        groups : array-like of shape (n_samples,), default=None
            As in ``fit``. A group may go on from one round to the next.
        must_fix : bool or array-like of bool, default=None
            As in ``fit``. A ``ConflictError`` counts rows from the first round's first.

        Returns
        -------
        self : object
            The fitted estimator. If this call raises, it is left as it was.
        """
        if not self.__sklearn_is_fitted__():
            self.fit(X, y, sample_weight, groups=groups, must_fix=must_fix)
            self._rounds["in_pickles"] = True
            return self
        if (stored := getattr(self, "_rounds", None)) is None:
            raise ValueError(
                "This model does not hold the new rows that it was fitted on, so "
                "partial_fit would forget them. A pickle holds them only after "
                "partial_fit. Give protect again, and call partial_fit on a clone, "
                "with all the rows so far."
            )
        check_labelled(y, must_fix)
        check_protect_unchanged(stored, self.protect)
        fixes = stored["must_fix"] is not None and stored["must_fix"].any()
        draft, method = self._draft(None, None, None, True if fixes else must_fix)
        settings, _ = draft._settings(method, X)
        latest = _marked(
            draft._inputs().sample(X, y, sample_weight, ""), groups, must_fix
        )
        right = None
        if self._task.kind == "classifier":
            refuse(self.solver, "keeping the rows of earlier rounds right")
            hits = self.predict(stored["X"]) == stored["y"]
            right = hits.reshape(len(hits), -1).all(axis=1)
        new = with_round(stored, right, latest)
        if stored["rules"]:
            settings = replace(settings, rules=[*(self.rules or ()), *stored["rules"]])
        self._become(draft, draft._fit_frozen(new, method, settings))
        self._rounds["in_pickles"] = True
        return self

    def predict(self, X: ArrayLike) -> HostArray:
        """Predict with the patched model.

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
        X = self._inputs(self.estimator_).rows(X, None)
        return getattr(self.estimator_, method)(as_net_input(self.estimator_, X))

    def _model(self) -> Any:
        return self._task.default_head() if self.estimator is None else self.estimator

    def _draft(
        self, X_val: Any, y_val: Any, weights_val: Any, must_fix: Any
    ) -> tuple[Self, Method]:
        """Check the set-up, and return a copy that takes the state while a fit runs."""
        parameters, model = self.get_params(deep=False), self._model()
        check_wrapped(model)
        check_rows_given(parameters)
        check_parameters(parameters)
        fixes = ["must_fix"] * (must_fix is not None and must_fix is not False)
        check_combination(self, model, *fixes, *["X_val"] * (X_val is not None))
        check_scoring(self, self.scoring)
        if not self._task.accepts(model):
            name = type(unwrap(model).last).__name__
            raise ValueError(
                f"{type(self).__name__} needs a {self._task.kind} to patch, and "
                f"{name} is not one."
            )
        if self.teacher is not None:
            check_teacher(self.teacher, self._task)
        check_fit_arguments(model, self.protect, X_val, y_val, weights_val)
        return copy.copy(self), self._method()

    def _method(self) -> Method:
        return Method.of(self._model(), self.get_params(deep=False))

    def _inputs(self, fitted: Any = None) -> Inputs:
        model = self._model() if fitted is None else fitted
        return Inputs(self, model, self._method(), self._task)

    def _settings(
        self, method: Method, *inputs: Any
    ) -> tuple[Settings, np.random.RandomState]:
        rng = check_random_state(self.random_state)
        seed, gpu = rng.randint(2**31 - 1), gpu_holding(*inputs, self.protect)
        settings = method.settings(self.get_params(deep=False), seed, gpu)
        return replace(settings, is_limited_later=self._is_limited_later), rng

    def _fit_frozen(
        self, new: Sample, method: Method, settings: Settings
    ) -> dict[str, Any]:
        """Patch a frozen model against ``protect``, and keep the rows for next time."""
        protected: Sample | FeatureSubspace
        check_named_alike(self.estimator, self.protect, new.X, "protect")
        if isinstance(protected := self.protect, FeatureSubspace):
            names = getattr(self, "feature_names_in_", None)
            protected._check_columns(self.n_features_in_, names, "X")
        else:
            protected = Sample(self._inputs().rows(protected, "protect"))
        rows = protected, new.present()
        attributes = fit_attributes(
            self.estimator, *rows, method, settings, self._inputs().holdout(*rows)
        )
        stored = remember(new, self.protect)
        lasting = slice(len(self.rules or ()), attributes["_n_lasting_rules"])
        stored["rules"] = attributes["rules_"][lasting]
        return attributes | {"validation_mask_": None, "_rounds": stored}

    def _fit_both(
        self,
        old: Sample,
        new: Sample,
        method: Method,
        settings: Settings,
        mask: HostArray | None = None,
    ) -> dict[str, Any]:
        """Fit the model on the protected rows unless it is frozen, and patch it."""
        if not wrappers.is_frozen(self._model()) and settings.new_classes == "error":
            self._task.check_compatible(old.y, new.y)
        holdout = self._inputs().holdout(old, new)
        model = wrappers.fit_clone(self._model(), old)
        fitted = fit_attributes(
            model, old, new, method, settings, holdout, picked=mask is None
        )
        return fitted | {"validation_mask_": mask}

    def _fit_split(
        self, given: Sample, method: Method, settings: Settings, rng: Any
    ) -> dict[str, Any]:
        old, new, mask = split_rows(given, self._task, self.validation_fraction, rng)
        attributes = self._fit_both(old, new, method, settings, mask)
        if attributes["status_"] != "no_direction" or new.marks("must_fix").any():
            return attributes
        # The rows that were set aside were of no use, so the model gets them too.
        model = wrappers.fit_clone(self._model(), whole := given.present())
        head = method.head.of(model, whole, new, settings)
        kept = {"estimator_": head.patched(None), "validation_mask_": mask & False}
        return attributes | head.attributes(None) | kept

    def _become(self, draft: Self, attributes: dict[str, Any]) -> Self:
        """Take on a finished fit, all at once."""
        columns = ("n_features_in_", "feature_names_in_")
        self.__dict__ = {
            name: value
            for name, value in vars(draft).items()
            if name in columns or not (name.endswith("_") or name == "_rounds")
        } | attributes
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # Other rows may be given between rounds. Only overwriting them is a mistake.
        if name == "protect" and (stored := vars(self).get("_rounds")):
            self._rounds = stored | {"checksum": None}
        super().__setattr__(name, value)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters. A printed estimator shows only the shapes of its rows.

        Parameters
        ----------
        deep : bool, default=True
            Whether to add those of the estimators inside.

        Returns
        -------
        params : dict
            The parameters by name.
        """
        parameters = super().get_params(deep)
        return without_rows(parameters) if is_for_display() else parameters

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = copy.deepcopy(self.__dict__, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        stored = state.get("_rounds") or {"in_pickles": False}
        if "estimator_" in state and not stored["in_pickles"]:
            state = without_rows(state) | {"_rounds": None}
        models = "estimator", "teacher"
        return state | {m: wrappers.without_history(state.get(m)) for m in models}

    def __sklearn_clone__(self) -> Self:
        bare = object.__new__(type(self))
        # A copy would read a whole file, or double what a GPU holds.
        rows = {"protect": self.protect, "holdout": self.holdout}
        shared = {name: X for name, X in rows.items() if is_unread(X)}
        bare.__dict__ = self.__dict__ | dict.fromkeys(shared)
        twin = super(BaseLLBoost, bare).__sklearn_clone__().set_params(**shared)
        # Cloning would forget the fitted steps before a frozen model, and refit them.
        for name in "estimator", "teacher":
            model = getattr(self, name)
            if isinstance(model, Pipeline) and wrappers.is_frozen(model):
                last = unwrap(model).last  # is shared, as FrozenEstimator shares it
                setattr(twin, name, copy.deepcopy(model, {id(last): last}))
        return twin

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimator_")

    def __sklearn_tags__(self) -> Tags:
        tags, head = super().__sklearn_tags__(), get_tags(self._model())
        tags.input_tags = copy.copy(head.input_tags)
        tags.target_tags.multi_output = (
            self._task.multi_output and head.target_tags.multi_output
        )
        return tags


def _marked(sample: Sample, groups: Any, must_fix: Any) -> Sample:
    """Attach what runs along the new rows."""
    return replace(
        sample,
        groups=check_groups(groups, len(sample)),
        must_fix=check_must_fix(must_fix, len(sample)),
    )
