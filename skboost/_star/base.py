"""What the Star regressor and classifier share: checks, ``fit``, and mixing."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.utils import (
    Tags,
    check_consistent_length,
    check_random_state,
    check_scalar,
)
from sklearn.utils.validation import check_is_fitted, validate_data

from skboost._loading import DefaultsOnLoadMixin
from skboost._star.coding import Coding, Scaling
from skboost._star.columns import Columns
from skboost._star.distinct import Distinct
from skboost._star.features import Features
from skboost._star.folds import make_folds
from skboost._star.frozen import frozen_outputs
from skboost._star.hull import Array
from skboost._star.inputs import (
    as_rows,
    as_weights,
    in_blocks,
    is_named,
    numpy_only,
    one_for_each_row,
)
from skboost._star.intervals import Intervals
from skboost._star.level_means import readable
from skboost._star.plan import Data, Plan, Sample
from skboost._star.predictor import Predictor, check_finite
from skboost._star.rows import Rows, parts, row_shape


class BaseStarEnsemble(DefaultsOnLoadMixin, MetaEstimatorMixin, BaseEstimator, ABC):
    """Base class of the Star ensembles."""

    _intervals: Intervals | None = None  # as in a pickle that is older than they are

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
        cv: Any = "auto",
        trees: bool | str = "auto",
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
        self.cv = cv
        self.trees = trees

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Make the members, then train the star net together with the weights.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...) or dict of them
            The default net takes a table as it is, with strings, categories and missing
            values. Your own net takes numbers, images, integer ids or a dict of named
            inputs, which are cast to what the module takes.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets. Only a regressor takes several columns.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts, in training and in the choice of the weights.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group are held out together. A splitter is handed them.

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
        before = vars(self).copy()
        try:
            self._fit(X, y, sample_weight, groups)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        from skboost._star.procedure import fit_star

        self._check_parameters()
        for name in ("n_features_in_", "oof_prediction_", "oof_score_"):
            self.__dict__.pop(name, None)  # not every fit sets them
        plan = self._make_plan()
        data = self._make_data(X, y, sample_weight, groups, plan)
        if self._resolve_trees(plan, data):
            plan = replace(plan, n_members=plan.n_members - 1, trees=True)
        ensemble = fit_star(self._prepare_net(data.coding), plan, data)
        self._coding, self._mix = data.coding, plan.mix
        self.estimators_ = [*self._frozen_members(), *ensemble.members]
        self.weights_ = ensemble.weights
        self.history_ = ensemble.history
        self.hull_gap_ = ensemble.hull_gap
        if (predicted := ensemble.out_of_fold) is not None:
            held = ~np.isnan(predicted[:, 0])
            self.oof_prediction_ = data.coding.shaped(predicted)
            self.oof_score_ = self._score(
                data.y[held], predicted[held], data.weight[held]
            )
        self._intervals = ensemble.intervals

    def _make_plan(self) -> Plan:
        return Plan(
            self.members if isinstance(self.members, str) else "frozen",
            len(self._frozen_members()) or self.n_members,
            self.weights,
            self._resolve_mix(),
            self.epochs_per_member,
            self.star_epochs,
            self.n_jobs,
            self.verbose,
            # Drawing from NumPy's global generator would not leave it as it was.
            seed=secrets.randbits(31)
            if self.random_state is None
            else check_random_state(self.random_state).randint(2**31 - 1),
        )

    def _make_data(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, plan: Plan
    ) -> Data:
        """Check the user's data, cut the folds, and fit the coding."""
        from skboost._seeding import seeded

        rows = as_rows(X)
        labels, coding, targets = self._read_targets(rows, y)
        self._check_columns(X, reset=True)
        if self.estimator is None:
            if isinstance(rows, dict):
                raise ValueError(
                    "X is a dict of named inputs, which only your own net can take. "
                    "Pass it as estimator, or make X one array or DataFrame."
                )
            coding = replace(coding, categories=Columns.find(X, rows))
        numbers, weight = coding.numbers(rows), as_weights(sample_weight, len(targets))
        if groups is not None:
            groups = one_for_each_row(groups, len(targets), "groups")
        folds = make_folds(
            self._resolve_cv(plan), numbers, targets, labels, weight, groups, plan.seed
        )
        sample = None
        if self.estimator is None:
            table = Distinct.find(numbers, targets, weight, folds, groups)
            coding, sample = _make_sample(coding, table)
        frozen = np.empty((len(self._frozen_members()), len(targets), coding.n_outputs))
        for index, member in enumerate(self._frozen_members()):
            with seeded(0):
                frozen[index] = frozen_outputs(member, X, numbers, coding, index)
        return Data(coding, numbers, targets, weight, folds, frozen, groups, sample)

    @numpy_only
    def _read_targets(self, X: Rows, y: Any) -> tuple[Array, Coding, Array]:
        labels = validate_data(self, y=y, multi_output=is_regressor(self))
        check_consistent_length(*parts(X), labels)
        return labels, *self._encode(row_shape(X), labels)

    def _check_columns(self, X: Any, *, reset: bool) -> None:
        if not is_named(X):
            validate_data(self, X, skip_check_array=True, reset=reset)

    def _frozen_members(self) -> list[FrozenEstimator]:
        return [] if isinstance(self.members, str) else list(self.members)

    def _resolve_cv(self, plan: Plan) -> Any:
        """Return ``cv``, which stays "auto" only where the rows are to decide."""
        if not isinstance(self.cv, str):
            return self.cv
        check_option(self.cv, "cv, as a string,", ("auto",))
        ours = self.estimator is None and plan.members != "frozen"
        wanted = (ours and plan.weights == "learned") or self._asks_for_trees()
        return "auto" if wanted else None

    def _asks_for_trees(self) -> bool:
        return not isinstance(self.trees, str) and bool(self.trees)

    def _resolve_trees(self, plan: Plan, data: Data) -> bool:
        has_room = plan.members != "frozen" and plan.n_members > 1
        if isinstance(self.trees, str):
            return has_room and self.estimator is None and data.holds_out
        if self.trees and not has_room:
            raise ValueError(
                "trees=True makes one of the trained members trees, so it needs "
                "n_members of at least 2, and members='snapshot' or 'independent'."
            )
        if self.trees and isinstance(data.X, dict):
            raise ValueError("trees=True needs X as one array or table, not as a dict.")
        return bool(self.trees)

    def _prepare_net(self, coding: Coding) -> Any:
        from skboost._star.nets import prepare

        if self.estimator is None:
            return None
        name = self.n_outputs_param
        sizes = {} if name is None else {name: coding.n_outputs}
        net = prepare(self.estimator, sizes, snapshots=self.members == "snapshot")
        if net.max_epochs < 1 and self.epochs_per_member is None:
            raise ValueError("The net's max_epochs must be at least 1.")
        return net

    @abstractmethod
    def _encode(self, shape: Any, y: Array) -> tuple[Coding, Array]:
        """Return the coding, and the targets as 2-D values or as class indices."""

    @abstractmethod
    def _resolve_mix(self) -> str:
        """Name what is averaged: "values", "logits" or "probabilities"."""

    @abstractmethod
    def _score(self, y: Array, predicted: Array, weight: Array) -> float:
        """Return what ``score`` would, for encoded targets and out-of-fold outputs."""

    def _predict(self, X: Any, finish: Callable[[Any, Array, Array], Array]) -> Array:
        """Return ``finish(rows as numbers, the members' outputs, their weights)``."""
        check_is_fitted(self)
        coding = self._coding
        used = np.flatnonzero(self.weights_).tolist()

        def of_block(block: Any) -> Array:
            rows = as_rows(block)
            self._check_columns(block, reset=False)
            numbers = coding.numbers(rows)
            inputs, outputs = coding.inputs.apply(numbers), []
            for index in used:
                if isinstance(member := self.estimators_[index], Predictor):
                    output = member.run(inputs if member.is_net else numbers)
                    outputs.append(check_finite(output, f"member {index}"))
                else:
                    outputs.append(
                        frozen_outputs(member, block, numbers, coding, index)
                    )
            return finish(numbers, np.array(outputs), self.weights_[used])

        # A frozen model is handed X whole, as it was in fit.
        sizes = [
            m.block_size if isinstance(m, Predictor) else None for m in self.estimators_
        ]
        return in_blocks(of_block, X, sizes[0] if all(sizes) else None)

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
        if not isinstance(self.trees, bool | np.bool_):
            check_option(self.trees, "trees, unless True or False,", ("auto",))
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
        tags.input_tags.allow_nan = self.estimator is None
        return tags


def _make_sample(coding: Coding, table: Distinct) -> tuple[Coding, Sample]:
    """Fit the default net's features and target scale to the distinct training rows."""
    assert coding.categories is not None
    classes = coding.classes is not None
    outputs = Scaling() if classes else Scaling.standardising(table.y)
    inputs = Features(coding.categories.mask, classes=classes)
    X, y = inputs.fit_apply(table), outputs.apply(table.y)
    seen = readable(inputs.folds, len(table.weight))
    sample = Sample(X, y, table.weight, seen, table.rows)
    return replace(coding, inputs=inputs, outputs=outputs), sample


def check_option(value: Any, name: str, options: tuple[str, ...]) -> None:
    """Raise unless ``value`` is one of the ``options``."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")
