"""The two public LLBoost estimators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.base import BaseLLBoost, HostScoreMixin
from skboost._llboost.tasks import Classification, Regression


class LLBoostRegressor(HostScoreMixin, RegressorMixin, BaseLLBoost):
    """Improve a linear regressor on new rows, and keep its training predictions.

    The head's weights W become W + Δ, where Δ is orthogonal to the protected rows
    and has a Frobenius norm of at most ``gamma``. So this needs more features than
    protected rows, or a ``rank`` that gives up the exact guarantee.

    Parameters
    ----------
    estimator : regressor, default=None
        An affine head, alone or at the end of a Pipeline; None is ridge regression.
        It is cloned and fitted unless it is a ``FrozenEstimator``.
    solver : {"convex", "random"}, default="convex"
        "convex" minimises the squared error of the validation rows plus the squared
        drift of the protected ones. "random" is the LLBoost paper's search: the best
        ``scoring`` among ``n_candidates`` projected draws from a sphere.
    gamma : float, "scale" or "auto", default="auto"
        The largest norm of Δ. "scale" is ‖W‖/√d. With "auto" the convex solver
        chooses it by leave-one-out error within the validation rows, and chooses 0
        on weak evidence; the random solver doubles and halves "scale".
    rank : int, float or None, default=None
        How many leading singular directions of the protected rows Δ must avoid: all
        of them, this many, or for a float in (0, 1) that share of their energy.
    protect : {array-like, sparse matrix, FeatureSubspace}, default=None
        The rows to protect, or their summary, for a frozen head. ``fit`` then takes
        the validation rows, so that cross-validation cuts only rows that the head
        never saw.
    n_candidates : int, default=10_000
        The random solver's number of draws for each gamma.
    scoring : str or callable, default=None
        A scikit-learn scorer; None is "neg_mean_squared_error". It ranks the random
        solver's draws, and under either solver Δ = 0 wins unless it is beaten.
    validation_fraction : float, default=0.2
        The share of X's distinct rows to set aside, without ``X_val`` or ``protect``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to search. "auto" uses CuPy if the input is on a GPU or the job is
        large, and a GPU is there. "cuda" without one is an error.
    random_state : int, RandomState instance or None, default=None
        Seeds the split of X and the random solver, but not the head.
    verbose : int, default=0
        Above 0, show a progress bar.

    Attributes
    ----------
    estimator_ : regressor
        The boosted copy of the head, behind copies of any transformers.
    coef_, intercept_ : ndarray
        The boosted affine map, in the head's own shapes.
    perturbation_ : ndarray of shape (n_outputs, d)
        Δ. Its last column is the intercept's, if the head has one.
    gamma_ : float
        The radius searched; under "auto" the one chosen, or 0 if the head was kept.
    rank_ : int
        The number of directions held.
    spectrum_ : ndarray or None
        The singular values of the protected rows, with the intercept's column. None
        under ``preserve="labels", rank=None``, which does not need them.
    device_ : str
        Where the search ran: "cpu" or "cuda:N".
    baseline_score_, best_score_ : float
        ``scoring`` on the validation rows, before and after. Those rows chose Δ, so
        ``best_score_`` is optimistic.
    search_results_ : dict of ndarray
        For each "gamma" tried: its "validation_score", and its "out_of_fold_score"
        and "out_of_fold_loss", which are NaN where there is none.
    train_drift_ : float
        The largest absolute change of a protected output, as measured; with a
        ``FeatureSubspace``, an upper bound.
    validation_mask_ : ndarray of shape (n_samples,) or None
        The rows of X that were set aside, if ``fit`` split it.
    n_features_in_ : int
        The number of columns of X, if it has columns.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Their names, if they are all strings.

    See Also
    --------
    LLBoostClassifier : The same for classifiers.
    make_head : Make a head from raw weights.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.frozen import FrozenEstimator
    >>> from sklearn.linear_model import Ridge
    >>> from skboost import LLBoostRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(1000, 150))
    >>> y = X @ rng.normal(size=150)
    >>> head = Ridge().fit(X[:50], y[:50])
    >>> model = LLBoostRegressor(FrozenEstimator(head), protect=X[:50])
    >>> model = model.fit(X[50:120], y[50:120])
    >>> np.allclose(model.predict(X[:50]), head.predict(X[:50]))
    True
    >>> model.score(X[120:], y[120:]) > head.score(X[120:], y[120:]) + 0.3
    True
    """

    _task = Regression()


def _head_has(method: str) -> Callable[["LLBoostClassifier"], bool]:
    def check(self: "LLBoostClassifier") -> bool:
        fitted = hasattr(self, "estimator_")
        return hasattr(self.estimator_ if fitted else self._model(), method)

    return check


class LLBoostClassifier(HostScoreMixin, ClassifierMixin, BaseLLBoost):
    """Improve a linear classifier on new rows, and keep its training predictions.

    The head's weights W become W + Δ, with a Frobenius norm of Δ of at most ``gamma``.
    With more features than protected rows, Δ is orthogonal to them and their scores
    stay. With fewer, their predicted classes do.

    Parameters
    ----------
    estimator : classifier, default=None
        A head whose scores are affine, alone or at the end of a Pipeline; None is
        logistic regression. It is cloned and fitted unless it is a
        ``FrozenEstimator``.
    solver : {"convex", "random"}, default="convex"
        "convex" minimises the cross-entropy of the validation rows plus the KL
        divergence of the protected ones from their old probabilities. "random" is
        the LLBoost paper's search: the best ``scoring`` among ``n_candidates``
        projected draws from a sphere.
    gamma : float, "scale" or "auto", default="auto"
        The largest norm of Δ. "scale" is ‖W‖/√d. With "auto" the convex solver
        chooses it by five-fold cross-entropy within the validation rows, and chooses
        0 on weak evidence; the random solver doubles and halves "scale".
    rank : int, float or None, default=None
        How many leading singular directions of the protected rows Δ must avoid: all
        of them, this many, or for a float in (0, 1) that share of their energy.
    protect : {array-like, sparse matrix, FeatureSubspace}, default=None
        The rows to protect, or their summary, for a frozen head. ``fit`` then takes
        the validation rows, so that cross-validation cuts only rows that the head
        never saw.
    n_candidates : int, default=10_000
        The random solver's number of draws for each gamma.
    scoring : str or callable, default=None
        A scikit-learn scorer; None is "accuracy". It ranks the random solver's
        draws, and under either solver Δ = 0 wins unless it is beaten.
    validation_fraction : float, default=0.2
        The share of each class's distinct rows to set aside, without ``X_val`` or
        ``protect``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to search. "auto" uses CuPy if the input is on a GPU or the job is
        large, and a GPU is there. "cuda" without one is an error.
    random_state : int, RandomState instance or None, default=None
        Seeds the split of X and the random solver, but not the head.
    verbose : int, default=0
        Above 0, show a progress bar.
    preserve : {"auto", "outputs", "labels"}, default="auto"
        What the protected rows keep. "outputs" holds their scores (those of their
        low-rank approximation, if ``rank`` truncates). "labels" lets the scores move,
        but no predicted class; ``rank=None`` then holds no direction. "auto" is
        "outputs" if an exact null space leaves something to search, or if only a
        ``FeatureSubspace`` is known, and otherwise "labels".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The head's classes.
    preserve_ : str
        The guarantee in force: "outputs" or "labels".
    n_flips_ : int or None
        The number of protected rows whose predicted class changed. A
        ``FeatureSubspace`` cannot tell: then it is 0 if their outputs stay, else None.
    estimator_, coef_, intercept_, perturbation_, gamma_, rank_, spectrum_, device_
        As in :class:`LLBoostRegressor`.
    baseline_score_, best_score_, search_results_, train_drift_, validation_mask_
        As in :class:`LLBoostRegressor`; the outputs are the decision scores.
    n_features_in_, feature_names_in_
        As in :class:`LLBoostRegressor`.

    See Also
    --------
    LLBoostRegressor : The same for regressors.
    make_head : Make a head from raw weights.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skboost import LLBoostClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = LLBoostClassifier()
    >>> model = model.fit(X[:20], y[:20], X_val=X[20:400], y_val=y[20:400])
    >>> model.n_flips_, model.train_drift_ < 1e-9
    (0, True)
    >>> model.score(X[400:], y[400:]) > 0.8
    True
    """

    _task = Classification()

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
        preserve: str = "auto",
        max_drift: float | None = None,
        kernel: Any = None,
        length_scale: float | str = "auto",
        margin: float | str = "auto",
        new_classes: str = "error",
    ) -> None:
        super().__init__(
            estimator,
            solver=solver,
            gamma=gamma,
            rank=rank,
            protect=protect,
            n_candidates=n_candidates,
            scoring=scoring,
            validation_fraction=validation_fraction,
            device=device,
            random_state=random_state,
            verbose=verbose,
            max_drift=max_drift,
            kernel=kernel,
            length_scale=length_scale,
        )
        self.preserve = preserve
        self.margin = margin
        self.new_classes = new_classes

    @available_if(_head_has("decision_function"))
    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return the boosted head's scores.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``fit`` took them.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the score of ``classes_[1]``.
        """
        return self._delegate("decision_function", X)

    @available_if(_head_has("predict_proba"))
    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the boosted head's probabilities, by the head's own link.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``fit`` took them.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        return self._delegate("predict_proba", X)

    @available_if(_head_has("predict_proba"))
    def predict_log_proba(self, X: ArrayLike) -> HostArray:
        """Return the logarithm of ``predict_proba``.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows as ``fit`` took them.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        check_is_fitted(self)
        with np.errstate(divide="ignore"):
            if hasattr(self.estimator_, "predict_log_proba"):
                return self._delegate("predict_log_proba", X)
            return np.log(self.predict_proba(X))
