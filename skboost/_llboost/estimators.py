"""The two public LLBoost estimators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skboost._llboost.base import BaseLLBoost, HostScoreMixin
from skboost._llboost.roles import Classification, Regression
from skboost._utils.backend import HostArray


class LLBoostRegressor(HostScoreMixin, RegressorMixin, BaseLLBoost):
    """Patch a regressor with new rows, while protected rows keep their predictions.

    Wrap a fitted model in ``FrozenEstimator``, give the old rows as ``protect``, and
    call ``fit`` on the new rows. The model's last linear layer has the weights W,
    which become W + Δ for a Δ that is orthogonal to the protected rows.

    That needs more features than protected rows. With fewer, give ``max_drift``,
    ``kernel`` or ``trees=True``. A model that is made of trees gets more trees, whose
    leaves are 0 wherever they hold a protected row.

    ``fit`` also takes ``must_fix``, for rows that have to come out right, and
    ``groups``, for rows that belong together. ``partial_fit`` adds new rows in rounds.

    The parameters are in five groups: what to patch and with what (from ``estimator``),
    what must stay (from ``max_drift``), the kind of patch (from ``trees``), the
    search (from ``solver``), and the run (from ``validation_fraction``).

    Parameters
    ----------
    estimator : regressor, default=None
        The model, or a Pipeline that ends in it; None is ridge regression. It is
        cloned and fitted unless it is a ``FrozenEstimator``.
    protect : {array-like, sparse matrix, FeatureSubspace}, default=None
        The rows to protect, as the frozen model takes them, or their summary. They
        need no targets. ``fit`` then takes the new rows, and keeps a copy of them for
        ``partial_fit``. The pickle of a fitted estimator holds rows only after that.
    teacher : estimator, default=None
        Another frozen model of the same rows, such as a retrained one. The patch moves
        towards its outputs, as far as the promises allow, so X needs no targets. If
        ``fit`` gets some, the model is kept unless the patch does better on them.
    rules : sequence of Rule, default=None
        Rules that are in force already, such as an earlier fit's ``rules_``. They are
        added as they are, and new trees stay out of them. One that breaks a promise
        raises :class:`~skboost.exceptions.ConflictError`, with its name.
    ignore_columns : sequence of str or int, default=None
        Names or positions of columns that added trees and kernels never read, nor what
        a Pipeline makes of them. A patch of the model's own weights refuses them.

    max_drift : float, default=None
        Let each protected prediction move by at most this much, in the units of y.
        This works for any number of protected rows.
    holdout : {array-like, sparse matrix}, default=None
        Unlabelled rows like those that the model serves, in the form of ``protect``.
        They must be independent, and neither have trained the model nor be protected.
        They play no part in learning, and give ``change_rate_``. A row changes if it
        moves farther than ``max_drift``, or without that farther than rounding.
    max_change_rate : float, default=None
        With 95% confidence, at most this share of rows like those of ``holdout``
        changes. The patch is held back as far as that takes.

    trees : bool or "auto", default="auto"
        Patch the model by adding trees to it. "auto" does if it is made of trees and
        ``kernel`` is None. Boosted trees of XGBoost, LightGBM, CatBoost and
        scikit-learn come back as the same class. Added trees refuse ``rank``, the
        random solver and a ``FeatureSubspace``.
    max_trees : int, default=300
        The most rounds of boosting. Their number is chosen on held-out new rows. Each
        row of ``must_fix`` may add one more tree.
    kernel : {"laplacian", "rbf"} or callable, default=None
        Leave the model as it is, of whatever kind, and add a correction that is zero
        on the protected rows. Those may number 20,000, or more with ``max_drift``.
        For the Euclidean distance r between standardised rows, over ``length_scale``,
        "laplacian" is exp(-r) and "rbf" is exp(-r²/2). A callable gets two matrices of
        such scaled rows, and returns a value for each pair.
    length_scale : float or "auto", default="auto"
        The kernel's reach, in standardised features. "auto" is 0.3, 1 or 3 times the
        median distance between rows, whichever does best on held-out new rows.

    solver : {"convex", "random"}, default="convex"
        "convex" minimises the model's loss on the new rows, plus a penalty on the
        drift of the protected ones. "random" is the LLBoost paper's search: the best
        of ``n_candidates`` random draws. It refuses ``must_fix``, ``max_drift`` and
        ``max_change_rate``.
    gamma : float, "scale" or "auto", default="auto"
        The largest Frobenius norm of Δ; 0 keeps the model. "scale" is ‖W‖/√d for d
        features. With "auto" the convex solver chooses it by the error on held-out new
        rows, and keeps the model unless the gain stands out from its standard error.
        The random solver doubles and halves "scale".
    rank : int, float or None, default=None
        Make Δ orthogonal to only this many leading singular directions of the
        protected rows, or for a float in (0, 1) to those with that share of the
        squared singular values. Their predictions then move. None is all directions,
        or with ``max_drift`` none.
    n_candidates : int, default=10_000
        The random solver's number of draws for each gamma.
    scoring : str or callable, default=None
        A scikit-learn scorer. The model is kept unless the patch scores better on the
        new rows, and the random solver ranks its draws by it. None is
        "neg_mean_squared_error", but a quantile, Huber or log-link model is then
        judged by its own loss.

    validation_fraction : float, default=0.2
        The share of X's distinct rows to set aside as new rows, if neither
        ``protect`` nor ``X_val`` is given.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. "auto" uses CuPy if the input is on a GPU or the job is
        large, and a GPU is there. "cuda" without one is an error.
    random_state : int, RandomState instance or None, default=None
        Seeds the split of X, added trees and the random solver, but not ``estimator``.
    verbose : int, default=0
        Above 0, show a progress bar.

    Attributes
    ----------
    estimator_ : regressor
        The patched copy of the model, behind copies of any transformers. With a
        ``kernel`` it holds the model, and standardised protected and new rows.
    status_ : str
        "boosted", or why the model was kept: "no_direction", "weak_evidence",
        "no_gain", "rounding", "change_rate" or "zero_gamma". All but the last come with
        a :class:`~skboost.exceptions.HeadKeptWarning`, which explains them.
    train_drift_ : float
        The largest absolute change of a protected output, measured on ``estimator_``.
        With a ``FeatureSubspace`` it is an upper bound.
    change_rate_ : float or None
        The share of ``holdout`` that ``estimator_`` changes. None without ``holdout``.
    change_rate_bound_ : float or None
        An exact 95% upper bound on that share among such rows. With
        ``max_change_rate`` it is that limit.
    change_path_ : dict of ndarray, or None
        The "change_rate" on ``holdout``, and the "gain" of ``scoring`` on the new rows,
        of ever bolder patches. Without ``max_change_rate`` they are the patch, shrunk.
    coef_, intercept_ : ndarray
        The last layer's weights, in its own shapes. Absent with a kernel or trees.
    perturbation_ : ndarray of shape (n_outputs, d)
        Δ. Its last column is the intercept's, if there is one. With a ``kernel``,
        the correction's coordinates in an orthonormal basis. With added trees, a vector
        of their leaves' values, whose norm ``gamma`` then limits.
    n_trees_ : int
        The number of added trees, in which a round's trees for all outputs count once.
    rules_ : Rules
        Those of ``rules``, and then with added trees one for each row of ``must_fix``
        that none of those covers.
    gamma_ : float
        The limit on the norm of Δ. Under "auto" it is the one chosen, or 0 if the
        model was kept.
    rank_ : int
        The number of directions that Δ is orthogonal to.
    length_scale_ : float
        The length scale in use. Only with a ``kernel``.
    spectrum_ : ndarray or None
        The singular values of the protected features, with the intercept's column.
        For very many rows they are estimated from a sample. None where the fit did
        not need them, as with a ``kernel``, or ``max_drift`` without a ``rank``.
    baseline_score_, best_score_ : float
        ``scoring`` on the new rows, before and after. Those rows chose Δ, so
        ``best_score_`` is optimistic: measure a gain on other rows.
    search_results_ : dict of ndarray
        For each "gamma" tried: its "validation_score" on the new rows, and its
        "out_of_fold_score" and "out_of_fold_loss", which are NaN where there is none.
    n_iter_ : int
        The convex solver's steps, or the number of gammas that the random one tried.
    validation_mask_ : ndarray of shape (n_samples,) or None
        The rows of X that were set aside as new rows, if ``fit`` split it.
    device_ : str
        Where the fit ran: "cpu" or "cuda:N".
    n_features_in_ : int
        The number of columns of X, if it has columns.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Their names, if they are all strings.

    See Also
    --------
    LLBoostClassifier : The same for classifiers.
    compare_models : Report what a patch changes on other rows.
    make_head : Make a linear model from raw weights.

    Examples
    --------
    With 150 features and 50 protected rows, their predictions stay as they are.

    >>> import numpy as np
    >>> from sklearn.frozen import FrozenEstimator
    >>> from sklearn.linear_model import Ridge
    >>> from skboost import LLBoostRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(1000, 150))
    >>> y = X @ rng.normal(size=150)
    >>> model = Ridge().fit(X[:50], y[:50])
    >>> patched = LLBoostRegressor(FrozenEstimator(model), protect=X[:50])
    >>> patched = patched.fit(X[50:120], y[50:120])
    >>> np.allclose(patched.predict(X[:50]), model.predict(X[:50]))
    True
    >>> patched.score(X[120:], y[120:]) > model.score(X[120:], y[120:]) + 0.3
    True

    To protect 500 rows, say how far they may move.

    >>> patched = patched.set_params(protect=X[500:], max_drift=1.0)
    >>> patched = patched.fit(X[50:120], y[50:120])
    >>> patched.status_, patched.train_drift_ <= 1.0
    ('boosted', True)
    """

    _task = Regression()


def _head_has(method: str) -> Callable[["LLBoostClassifier"], bool]:
    def check(self: "LLBoostClassifier") -> bool:
        fitted = hasattr(self, "estimator_")
        return hasattr(self.estimator_ if fitted else self._model(), method)

    return check


class LLBoostClassifier(HostScoreMixin, ClassifierMixin, BaseLLBoost):
    """Patch a classifier with new rows, while protected rows keep their predictions.

    Wrap a fitted model in ``FrozenEstimator``, give the old rows as ``protect``, and
    call ``fit`` on the new rows. The model's last linear layer has the weights W,
    which become W + Δ. With more features than protected rows, those rows keep
    their scores. With fewer, they keep their predicted labels. A model that is made of
    trees gets more trees, whose leaves are 0 wherever they hold a protected row.

    ``fit`` also takes ``must_fix``, for rows that have to come out right, and
    ``groups``, for rows that belong together. ``partial_fit`` adds new rows in rounds.

    The parameters are in five groups: what to patch and with what (from ``estimator``),
    what must stay (from ``preserve``), the kind of patch (from ``trees``), the
    search (from ``solver``), and the run (from ``validation_fraction``).

    Parameters
    ----------
    estimator : classifier, default=None
        The model, or a Pipeline that ends in it; None is logistic regression. It is
        cloned and fitted unless it is a ``FrozenEstimator``.
    protect : {array-like, sparse matrix, FeatureSubspace}, default=None
        The rows to protect, as the frozen model takes them, or their summary. They
        need no labels. ``fit`` then takes the new rows, and keeps a copy of them for
        ``partial_fit``. The pickle of a fitted estimator holds rows only after that.
    teacher : estimator, default=None
        Another frozen model of the same rows, such as a retrained one. The patch moves
        towards its outputs, as far as the promises allow, so X needs no targets. If
        ``fit`` gets some, the model is kept unless the patch does better on them.
    rules : sequence of Rule, default=None
        Rules that are in force already, such as an earlier fit's ``rules_``. They are
        added as they are, and new trees stay out of them. One that breaks a promise
        raises :class:`~skboost.exceptions.ConflictError`, with its name.
    ignore_columns : sequence of str or int, default=None
        Names or positions of columns that added trees and kernels never read, nor what
        a Pipeline makes of them. A patch of the model's own weights refuses them.
    new_classes : {"error", "add"}, default="error"
        What to do with labels that the model lacks. "add" gives each a new output,
        and no protected row goes over to it. It needs a linear model.

    preserve : {"auto", "outputs", "labels"}, default="auto"
        What the protected rows keep: their scores, or only their predicted labels.
        "auto" keeps scores where that leaves room to learn: if the distinct protected
        rows are fewer than the features that vary among them, or if most new rows
        leave their span along those features. It also does with added trees, a
        ``kernel`` or a ``FeatureSubspace``. Otherwise, and with ``max_drift`` or a
        ``teacher``, it keeps labels. "outputs" never falls back on labels, so they may
        flip under ``max_drift`` or a ``rank``.
    max_drift : float, default=None
        Let each score of a protected row move by at most this much. Scores are those
        of ``decision_function``, or for a model without one its log-probabilities.
    margin : float or "auto", default="auto"
        The lead in scores that a row of ``must_fix`` gets over every other class, and
        that a protected label keeps, or its old lead if that was less. "auto" is 0.1
        and 0.002. Raise it if the model will be quantised. Under "auto", a tree that
        fixes a row gives it 1 more in log-odds, so that the fix holds nearby too.
    holdout : {array-like, sparse matrix}, default=None
        Unlabelled rows like those that the model serves, in the form of ``protect``.
        They must be independent, and neither have trained the model nor be protected.
        They play no part in learning, and give ``change_rate_``. A row changes with
        its label.
    max_change_rate : float, default=None
        With 95% confidence, at most this share of rows like those of ``holdout``
        changes. The patch is held back as far as that takes.

    trees : bool or "auto", default="auto"
        Patch the model by adding trees to it, as in :class:`LLBoostRegressor`. "auto"
        does if it is made of trees and ``kernel`` is None.
    max_trees : int, default=300
        The most rounds of boosting. Their number is chosen on held-out new rows. Each
        row of ``must_fix`` may add one more tree.
    kernel : {"laplacian", "rbf"} or callable, default=None
        Leave the model as it is, of whatever kind, and add a correction to its scores
        that is zero on the protected rows. Those may number 20,000, or more with
        ``max_drift`` or ``preserve="labels"``. The model must predict the class with
        the highest score, or be a threshold classifier.
        :class:`LLBoostRegressor` defines the kernels.
    length_scale : float or "auto", default="auto"
        The kernel's reach, as in :class:`LLBoostRegressor`.

    solver : {"convex", "random"}, default="convex"
        "convex" minimises the cross-entropy of the new rows, plus the KL divergence of
        the protected ones from their old probabilities. "random" is the LLBoost
        paper's search: the best of ``n_candidates`` random draws. It refuses
        ``must_fix``, ``max_drift``, ``margin``, ``max_change_rate`` and new classes.
    gamma : float, "scale" or "auto", default="auto"
        The largest Frobenius norm of Δ; 0 keeps the model. "scale" is ‖W‖/√d for d
        features. With "auto" the convex solver chooses it on three folds of the new
        rows, and keeps the model unless the held-out gain exceeds its standard error.
        The random solver doubles and halves "scale".
    rank : int, float or None, default=None
        Make Δ orthogonal to only this many leading singular directions of the
        protected rows, or for a float in (0, 1) to those with that share of the
        squared singular values. Their scores then move. None is all directions where
        scores are kept, and none where labels are or ``max_drift`` is given.
    n_candidates : int, default=10_000
        The random solver's number of draws for each gamma.
    scoring : str or callable, default=None
        A scikit-learn scorer. The model is kept unless the patch scores better on the
        new rows, and the random solver ranks its draws by it. None is "accuracy", but
        class weights then count, and a model with a threshold or with several labels
        a row is judged by its loss.

    validation_fraction : float, default=0.2
        The share of each class's distinct rows to set aside as new rows, if neither
        ``protect`` nor ``X_val`` is given.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute. "auto" uses CuPy if the input is on a GPU or the job is
        large, and a GPU is there. "cuda" without one is an error.
    random_state : int, RandomState instance or None, default=None
        Seeds the split of X, added trees and the random solver, but not ``estimator``.
    verbose : int, default=0
        Above 0, show a progress bar.

    Attributes
    ----------
    estimator_ : classifier
        The patched copy of the model, behind copies of any transformers. With a
        ``kernel`` it holds the model, and standardised protected and new rows.
    status_ : str
        "boosted", or why the model was kept: see
        :class:`~skboost.exceptions.HeadKeptWarning`.
    preserve_ : str
        What the protected rows kept: "outputs" or "labels".
    n_flips_ : int or None
        The number of protected rows whose predicted label changed. A
        ``FeatureSubspace`` cannot tell: then it is 0 if their scores stay, else None.
    train_drift_ : float
        The largest absolute change of a protected score, measured on ``estimator_``.
        With a ``FeatureSubspace`` it is an upper bound.
    classes_ : ndarray of shape (n_classes,)
        The model's classes and any added ones, sorted if the model's were.
    coef_, intercept_, perturbation_, gamma_, rank_, length_scale_, spectrum_
        As in :class:`LLBoostRegressor`. ``spectrum_`` is also None under
        ``preserve="labels"`` without a ``rank``.
    n_trees_, rules_
        As in :class:`LLBoostRegressor`.
    baseline_score_, best_score_, search_results_, n_iter_, validation_mask_
        As in :class:`LLBoostRegressor`.
    change_rate_, change_rate_bound_, change_path_
        As in :class:`LLBoostRegressor`.
    device_, n_features_in_, feature_names_in_
        As in :class:`LLBoostRegressor`.

    See Also
    --------
    LLBoostRegressor : The same for regressors.
    compare_models : Report what a patch changes on other rows.
    make_head : Make a linear model from raw weights.

    Examples
    --------
    Correct a model's mistakes on 100 new digits, and keep its labels for 600 old ones.

    >>> from sklearn.datasets import load_digits
    >>> from sklearn.frozen import FrozenEstimator
    >>> from sklearn.linear_model import RidgeClassifier
    >>> from skboost import LLBoostClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = RidgeClassifier().fit(X[:600], y[:600])
    >>> X_new, y_new = X[600:700], y[600:700]
    >>> wrong = model.predict(X_new) != y_new
    >>> patched = LLBoostClassifier(FrozenEstimator(model), protect=X[:600])
    >>> patched = patched.fit(X_new[wrong], y_new[wrong], must_fix=True)
    >>> patched.score(X_new[wrong], y_new[wrong])
    1.0
    >>> patched.preserve_, patched.n_flips_
    ('labels', 0)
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
        trees: bool | str = "auto",
        max_trees: int = 300,
        holdout: Any = None,
        max_change_rate: float | None = None,
        rules: Any = None,
        ignore_columns: Any = None,
        teacher: Any = None,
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
            trees=trees,
            max_trees=max_trees,
            holdout=holdout,
            max_change_rate=max_change_rate,
            rules=rules,
            ignore_columns=ignore_columns,
            teacher=teacher,
        )
        self.preserve = preserve
        self.margin = margin
        self.new_classes = new_classes

    @available_if(_head_has("decision_function"))
    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return the patched model's scores.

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
        """Return the patched model's probabilities.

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
