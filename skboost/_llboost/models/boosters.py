"""A native ``Booster`` of XGBoost or LightGBM as a scikit-learn estimator."""

from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags

from skboost._llboost.models import libraries
from skboost._llboost.models.wrappers import unwrap
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray

# These give a share, as the classifiers' objectives do, but are meant for regression.
SHARES = "reg:logistic", "cross_entropy"


def wrap_booster(
    booster: Any, classes: ArrayLike | None = None, *, threshold: float | None = None
) -> FrozenEstimator:
    """Make a frozen regressor or classifier of XGBoost's or LightGBM's ``Booster``.

    It predicts with the trees that the booster's own ``predict`` uses by default. A
    patch of it has the native model in ``estimator_.booster_``.

    Parameters
    ----------
    booster : xgboost.Booster or lightgbm.Booster
        The trained model, which is never changed.
    classes : array-like of shape (n_classes,), default=None
        The label of each of the booster's classes 0, 1 and so on. None gives a
        classifier with those numbers, or a regressor, as the objective says.
    threshold : float, default=None
        Of two classes, predict the second from this probability on. A patch keeps and
        fixes those decisions. The booster's own file does not hold the threshold.

    Returns
    -------
    head : FrozenEstimator
        It takes arrays, tables and sparse matrices, and no ``DMatrix`` or ``Dataset``.

    Examples
    --------
    >>> import lightgbm
    >>> import numpy as np
    >>> from skboost import wrap_booster
    >>> X = np.arange(100.0)[:, None]
    >>> settings = {"objective": "binary", "verbose": -1}
    >>> booster = lightgbm.train(settings, lightgbm.Dataset(X, X[:, 0] >= 50), 5)
    >>> wrap_booster(booster, classes=["low", "high"]).predict([[10], [90]])
    array(['low', 'high'], dtype='<U4')
    """
    if not is_booster(booster):
        raise TypeError(
            "wrap_booster takes a Booster of XGBoost or LightGBM, and got "
            f"{type(booster).__name__}. Wrap a fitted estimator in FrozenEstimator."
        )
    objective = libraries.read_objective(booster)
    regresses = objective.response in ("identity", "exp", "square")
    if (
        classes is None
        and threshold is None
        and (regresses or objective.name in SHARES)
    ):
        return FrozenEstimator(BoosterRegressor(booster))
    if regresses:
        raise ValueError(
            f"The booster's objective {objective.name!r} gives no probabilities, so it "
            "makes a regressor. Leave classes and threshold out."
        )
    one_row = np.zeros((1, BoosterRegressor(booster).n_features_in_))
    n_scores = _predict(booster, one_row, raw=True).size
    n_classes = max(2, n_scores)
    if n_scores > 1 and objective.response in ("sigmoid", "step"):
        raise ValueError(
            f"The booster gives a row {n_scores} labels, and a patch of trees needs "
            "one class a row. Train and patch one booster for each label."
        )
    labels = np.arange(n_classes) if classes is None else np.array(classes)
    if labels.shape != (n_classes,) or len(np.unique(labels)) < n_classes:
        raise ValueError(
            f"The booster has {n_classes} classes, so classes must list {n_classes} "
            f"distinct labels, got {labels}."
        )
    if threshold is not None:
        share = isinstance(threshold, Real) and 0 < threshold < 1
        if not (share and n_scores == 1 and objective.response == "sigmoid"):
            raise ValueError(
                "threshold is a probability between 0 and 1, for a booster with one "
                f"log-odds a row. Got {threshold!r} and the objective "
                f"{objective.name!r}."
            )
    return FrozenEstimator(BoosterClassifier(booster, labels, threshold))


def check_wrapped(model: Any) -> None:
    """Raise for a native booster in the place of an estimator."""
    if is_booster(unwrap(model).last):
        raise TypeError(
            "A native Booster is no scikit-learn estimator. Wrap it: give "
            "skboost.wrap_booster(booster) in its place."
        )


def is_booster(model: Any) -> bool:
    """Tell whether this is the native model of XGBoost or LightGBM."""
    named = any(kind.__name__ == "Booster" for kind in type(model).__mro__)
    return named and bool(libraries.library_of(model))


def _predict(booster: Any, X: Any, *, raw: bool) -> HostArray:
    X = libraries.as_booster_takes(booster, X)
    if libraries.library_of(booster) == "lightgbm":
        return booster.predict(X, raw_score=raw)
    return booster.inplace_predict(X, predict_type="margin" if raw else "value")


class _WrappedBooster(BaseEstimator):
    def __init__(self, booster: Any) -> None:
        self.booster = self.booster_ = booster

    @property
    def n_features_in_(self) -> int:
        """The number of columns that the booster takes."""
        if libraries.library_of(self) == "lightgbm":
            return self.booster_.num_feature()
        return self.booster_.num_features()

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Do nothing: the booster is given."""
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


class BoosterRegressor(RegressorMixin, _WrappedBooster):
    """A regressor whose native model is ``booster_``."""

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the booster's predictions."""
        return _predict(self.booster_, X, raw=False)


class BoosterClassifier(MigratesOnLoad, ClassifierMixin, _WrappedBooster):
    """A classifier whose native model is ``booster_``."""

    def __init__(
        self, booster: Any, classes: HostArray, threshold: float | None = None
    ) -> None:
        super().__init__(booster)
        self.classes = self.classes_ = classes
        self.threshold = threshold

    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return the booster's raw scores."""
        return _predict(self.booster_, X, raw=True)

    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the probability of each class."""
        shares = _predict(self.booster_, X, raw=False)
        if shares.ndim > 1:
            return shares
        if len(self.classes_) > 2:  # multi:softmax gives the classes alone
            return softmax(self.decision_function(X), axis=1)
        return np.c_[1 - shares, shares]

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the likeliest class, or the second from the threshold on."""
        if self.threshold is not None:
            return self.classes_[(self.predict_proba(X)[:, 1] >= self.threshold) * 1]
        return self.classes_[self.predict_proba(X).argmax(axis=1)]
