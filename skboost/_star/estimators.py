"""The two public Star ensembles, and the base class that has what they share.

``fit`` checks the parameters (``plan``) and the data (``rows``, ``columns``), makes the
folds (``folds``), and hands all that to ``procedure``. ``predict`` runs the members on
blocks of rows, and mixes their outputs by the fitted weights.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MetaEstimatorMixin,
    RegressorMixin,
)
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from skboost._migrations import MigratesOnLoad
from skboost._star.columns import ColumnKinds
from skboost._star.folds import make_folds
from skboost._star.hull import mix_predictions
from skboost._star.intervals import Intervals
from skboost._star.members import Coding, Member, check_finite, frozen_outputs
from skboost._star.plan import (
    StarData,
    check_option,
    check_parameters,
    make_plan,
    resolve_cv,
)
from skboost._star.rows import (
    Array,
    RowArrays,
    as_rows,
    as_vector,
    as_weights,
    in_blocks,
    is_named,
    numpy_only,
    parts,
    row_shape,
)
from skboost._utils.backend import seeded


class BaseStarEnsemble(MigratesOnLoad, MetaEstimatorMixin, BaseEstimator, ABC):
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
            Multiplies each row's loss, in training and in the choice of the weights.
            Rows of weight 0 are left out.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group are held out together, and count once for an interval. A
            splitter is handed them, and must keep them whole.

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

        check_parameters(self)
        for name in ("n_features_in_", "oof_prediction_", "oof_score_"):
            self.__dict__.pop(name, None)  # not every fit sets them
        self._mix = self._resolve_mix()
        # Drawing from NumPy's global generator would not leave it as it was.
        seed = secrets.randbits(31)
        if self.random_state is not None:
            seed = check_random_state(self.random_state).randint(2**31 - 1)
        data = self._make_data(X, y, sample_weight, groups, seed)
        settings = make_plan(self, data, self._mix, seed)
        ensemble = fit_star(self.estimator, settings, data)
        self.estimators_ = [*self._frozen_members(), *ensemble.members]
        self.weights_ = ensemble.weights
        self.history_ = ensemble.history
        self.hull_gap_ = ensemble.hull_gap
        self._coding, self._intervals = ensemble.coding, None
        if (predicted := ensemble.out_of_fold) is not None:
            held = ~np.isnan(predicted[:, 0])
            self.oof_prediction_ = data.coding.shaped(predicted)
            scored = data.y[held], predicted[held], data.weight[held]
            self.oof_score_ = self._score(*scored)
            if self._mix == "values":
                self._intervals = Intervals.fit(data, predicted, seed)

    def _make_data(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, seed: int
    ) -> StarData:
        """Check the user's data, make the folds, and run any frozen members."""
        cells = as_rows(X)
        labels, coding, targets = self._read_targets(cells, y)
        self._check_columns(X, reset=True)
        if self.estimator is None:
            if isinstance(cells, dict):
                raise ValueError(
                    "X is a dict of named inputs, which only your own net can take. "
                    "Pass it as estimator, or make X one array or DataFrame."
                )
            coding = replace(coding, columns=ColumnKinds.find(X, cells))
        numbers, n_rows = coding.numbers(cells), len(targets)
        weight = as_weights(sample_weight, n_rows)
        groups = None if groups is None else as_vector(groups, n_rows, "groups")
        cv = resolve_cv(self)
        folds = make_folds(cv, numbers, targets, labels, weight, groups, seed)
        frozen = np.empty((len(self._frozen_members()), n_rows, coding.n_outputs))
        for index, member in enumerate(self._frozen_members()):
            with seeded(0):
                frozen[index] = frozen_outputs(member, X, numbers, coding, index)
        return StarData(coding, numbers, targets, weight, groups, folds, frozen)

    @numpy_only
    def _read_targets(self, X: RowArrays, y: Any) -> tuple[Array, Coding, Array]:
        """Return the checked y, a coding that knows its classes, and the encoded y."""
        labels = validate_data(self, y=y, multi_output=self._mix == "values")
        check_consistent_length(*parts(X), labels)
        return labels, *self._encode(row_shape(X), labels)

    def _check_columns(self, X: Any, *, reset: bool) -> None:
        """Compare X's columns with those of fit. Equal names need no slow check."""
        names = getattr(self, "feature_names_in_", None)
        same = names is not None and list(getattr(X, "columns", ())) == list(names)
        if not is_named(X) and (reset or not same):
            validate_data(self, X, skip_check_array=True, reset=reset)

    def _frozen_members(self) -> list[FrozenEstimator]:
        return [] if isinstance(self.members, str) else list(self.members)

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
        """Return ``finish(numbers, outputs, weights)``, joined over blocks of rows.

        ``numbers`` is a block's rows. ``outputs`` has the shape (n_used, n_rows,
        n_outputs), for the members whose ``weights`` are above zero.
        """
        check_is_fitted(self)
        coding, used = self._coding, np.flatnonzero(self.weights_).tolist()

        def of_block(block: Any) -> Array:
            cells = as_rows(block)
            self._check_columns(block, reset=False)
            numbers = coding.numbers(cells)
            inputs, outputs = coding.net_inputs(numbers), []
            for index in used:
                if isinstance(member := self.estimators_[index], Member):
                    output = member.run(inputs if member.is_net else numbers)
                else:
                    output = frozen_outputs(member, block, numbers, coding, index)
                outputs.append(check_finite(output, index))
            return finish(numbers, np.array(outputs), self.weights_[used])

        # A frozen model is handed X whole, as it was in fit.
        is_frozen = not isinstance(self.estimators_[0], Member)
        return in_blocks(of_block, X, None if is_frozen else coding.block_size)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimators_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.estimator is None
        return tags


class StarEnsembleRegressor(RegressorMixin, BaseStarEnsemble):
    """A weighted ensemble of neural nets and boosted trees for regression.

    With its defaults it takes a table as it is, with strings, missing values and
    unscaled columns, and fits the weights by cross-validation. Pass a skorch net to
    make an ensemble of that, and then ``cv`` is the parameter to try first.

    It trains ``n_members`` members, then one more net, the star net, together with
    weights that are not negative and sum to 1: the Star procedure of Zinchenko and
    Lishudi. Fitting needs the ``torch`` extra. Without a net of your own, predicting
    does not.

    Parameters
    ----------
    estimator : skorch.NeuralNet, default=None
        The net to train copies of. None is the default net, a small MLP for tables.
    n_members : int, default=5
        The number of members before the star net. A list of members sets it instead.
    members : "snapshot", "independent" or list of FrozenEstimator, default="snapshot"
        Snapshots of one training run, each at the end of a cosine cycle of the learning
        rate; nets trained from their own seeds; or fitted models of any kind.
    weights : {"learned", "exact", "uniform"}, default="learned"
        "learned" trains them with the star net. "exact" then replaces them by those
        with the least training loss. With folds, both end in those with the least
        out-of-fold loss. "uniform" keeps them equal.
    epochs_per_member : int, default=None
        None is the net's ``max_epochs``. The default net takes 15, or with folds a
        number that grows from member to member, and shrinks on a large table. For the
        trees, it limits the stages of boosting, of which there are at most 8.
    star_epochs : int, default=None
        None is the net's ``max_epochs``, or up to 8 for the default net. With 0 there
        is no star net, and without folds "learned" weights then stay equal.
    n_outputs_param : str, default=None
        A parameter of the net to set to the number of outputs that y needs, such as
        ``"module__n_outputs"``.
    n_jobs : int, default=None
        The number of folds of your own net, or else of independent members, to train
        at once.
    random_state : int, RandomState instance or None, default=None
        Fixes the result, for any ``n_jobs``. Global generators are left as found.
    verbose : int, default=0
        Above 0, show one progress bar over all epochs.
    cv : int, splitter, list of splits, None or "auto", default="auto"
        The folds. Each trains its own members and star net, and the weights are fitted
        on the rows that they hold out. One split alone is a validation set. None fits
        the weights on the training rows. "auto" is 5 for the default net, and None for
        your own. It is also None for frozen members, ``weights`` other than "learned",
        or fewer than 25 independent rows. Fewer than 5 groups get one fold each.
    trees : bool or "auto", default="auto"
        Whether the last of the ``n_members`` is boosted trees, fitted in the same
        folds. "auto" is True for the default net with folds and more than one member,
        none frozen. True asks for them with your own net too, and turns ``cv="auto"``
        into 5 folds. False gives nets alone.

    Attributes
    ----------
    estimators_ : list of regressors
        The members, with any trees last, then the star net. A net's torch module is
        its ``module``. With folds, each is the average of one model from every fold.
    weights_ : ndarray of shape (`len(estimators_)`,)
        Their weights, which are not negative and sum to 1.
    history_ : list of dict
        One per epoch: "member" (an index into ``estimators_``), "star", the member's
        "epoch", its first "lr", and all that skorch recorded, such as "train_loss".
        Star epochs add "weights", and their losses are the whole ensemble's. The folds
        of your own net follow one another, and add "fold". The default net records
        their mean. The trees have no epochs.
    hull_gap_ : float
        How much lower the MSE would be with the best weights for ``estimators_``, out
        of fold or else on the training rows.
    oof_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        Each row as predicted by the folds that held it out, or NaN if none did. Only
        with folds.
    oof_score_ : float
        The R² of those predictions. Only with folds.
    n_features_in_ : int
        The number of columns of X, unless it is a dict.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Their names, if they are all strings.

    See Also
    --------
    StarEnsembleClassifier : The same for classifiers.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skboost import StarEnsembleRegressor
    >>> X, y = make_friedman1(600, random_state=0)
    >>> model = StarEnsembleRegressor(random_state=0).fit(X[:400], y[:400])
    >>> len(model.estimators_), model.score(X[400:], y[400:]) > 0.9
    (6, True)
    """

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the weighted mean of the members' predictions.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...)
            Rows as ``fit`` took them.
        return_std : bool, default=False
            Whether to return the members' weighted standard deviation too. It shows
            where they disagree, and is no calibrated error bar.

        Returns
        -------
        mean : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions, shaped as y was.
        std : ndarray of the same shape
            Only if ``return_std``.
        """

        def moments(_: Any, outputs: Array, weights: Array) -> Array:
            mean = mix_predictions(outputs, weights, "values")
            if not return_std:
                return mean[:, None]
            variance = mix_predictions((outputs - mean) ** 2, weights, "values")
            return np.stack([mean, np.sqrt(variance)], axis=1)

        mean, *std = self._predict(X, moments).swapaxes(0, 1)
        shaped = self._coding.shaped
        return (shaped(mean), shaped(std[0])) if return_std else shaped(mean)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Return an interval around each prediction, wider where errors were larger.

        A small model of the size of the out-of-fold errors sets each row's width. It is
        scaled until the intervals hold the targets of the held-out rows often enough.

        **Promised:** at least the share ``coverage`` of the rows that the folds held
        out, by ``sample_weight``, lay within such an interval around their out-of-fold
        prediction. A higher ``coverage`` gives intervals that contain the lower one's.

        **Only measured:** the coverage of new rows like those in ``fit``, which the
        :doc:`benchmarks </evidence-star>` find close to ``coverage``. It is no
        conformal guarantee, since new rows are predicted by the mean of all folds,
        and the held-out rows also chose the weights. It is a mean over rows, holds for
        each output by itself, and says nothing of one row, or of shifted data.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...)
            Rows as ``fit`` took them.
        coverage : float, default=0.9
            The share of targets that the intervals should hold, between 0 and 1.

        Returns
        -------
        intervals : ndarray of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and the upper ends.

        Raises
        ------
        ValueError
            If the fit had no folds, or held out too few independent rows for this
            ``coverage``. A group counts once, and uneven weights count less.
        """
        check_is_fitted(self)
        if (intervals := self._intervals) is None:
            raise ValueError(
                "predict_interval needs the errors of held-out rows, and this fit kept "
                "none. Fit again with folds, such as cv=5."
            )
        factor = intervals.factor(coverage)

        def ends(numbers: Any, outputs: Array, weights: Array) -> Array:
            mean = mix_predictions(outputs, weights, "values")
            reach = factor * intervals.error_size(numbers, mean)
            return np.stack([mean - reach, mean + reach], axis=2)

        return self._coding.shaped(self._predict(X, ends))

    def _encode(self, shape: Any, y: Array) -> tuple[Coding, Array]:
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        values = values.reshape(len(y), -1)
        return Coding(shape, values.shape[1], flat=y.ndim == 1), values

    def _resolve_mix(self) -> str:
        return "values"

    def _score(self, y: Array, predicted: Array, weight: Array) -> float:
        return float(r2_score(y, predicted, sample_weight=weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class StarEnsembleClassifier(ClassifierMixin, BaseStarEnsemble):
    """A weighted ensemble of neural nets and boosted trees for classification.

    With its defaults it takes a table as it is, with strings, missing values and
    unscaled columns. Pass a skorch net to make an ensemble of that. Its module may end
    in logits, probabilities, log-probabilities or one binary logit. The method is that
    of :class:`StarEnsembleRegressor`, and fitting needs the ``torch`` extra.

    Parameters
    ----------
    estimator, n_members, members, weights, epochs_per_member, star_epochs
        As in :class:`StarEnsembleRegressor`. Frozen members need ``predict_proba``.
    n_outputs_param, n_jobs, random_state, verbose
        As in :class:`StarEnsembleRegressor`; y needs one output per class.
    mix : {"auto", "logits", "probabilities"}, default="auto"
        What the weights average. "auto" is probabilities for snapshots, whose logits
        grow over a long run, and logits otherwise.
    cv : int, splitter, list of splits, None or "auto", default="auto"
        As in :class:`StarEnsembleRegressor`. A number of folds is stratified.
    trees : bool or "auto", default="auto"
        As in :class:`StarEnsembleRegressor`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted. The module's outputs are in this order.
    estimators_, weights_, history_, hull_gap_, n_features_in_, feature_names_in_
        As in :class:`StarEnsembleRegressor`, with log loss in place of the MSE. The
        class weights of the net's criterion count in it.
    oof_prediction_ : ndarray of shape (n_samples, n_classes)
        Each row's probabilities by the folds that held it out, or NaN if none did.
        Only with folds.
    oof_score_ : float
        Their accuracy. Only with folds.

    See Also
    --------
    StarEnsembleRegressor : The same for regressors.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from skboost import StarEnsembleClassifier
    >>> X, y = load_wine(return_X_y=True)
    >>> model = StarEnsembleClassifier(n_members=2, random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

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
        mix: str = "auto",
        cv: Any = "auto",
        trees: bool | str = "auto",
    ) -> None:
        super().__init__(
            estimator,
            n_members=n_members,
            members=members,
            weights=weights,
            epochs_per_member=epochs_per_member,
            star_epochs=star_epochs,
            n_outputs_param=n_outputs_param,
            n_jobs=n_jobs,
            random_state=random_state,
            verbose=verbose,
            cv=cv,
            trees=trees,
        )
        self.mix = mix

    @property
    def classes_(self) -> Any:
        """The class labels."""
        return self._coding.classes

    def predict_proba(self, X: Any) -> Array:
        """Return the mixed probabilities.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...)
            Rows as ``fit`` took them.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """

        def mix(_: Any, outputs: Array, weights: Array) -> Array:
            mixed = np.exp(mix_predictions(outputs, weights, self._mix))
            return mixed / mixed.sum(axis=1, keepdims=True)

        return self._predict(X, mix)

    def predict(self, X: Any) -> Array:
        """Return the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features, ...)
            Rows as ``fit`` took them.

        Returns
        -------
        y : ndarray of shape (n_samples,)
            The labels.
        """
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def _encode(self, shape: Any, y: Array) -> tuple[Coding, Array]:
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has 1 class, and a classifier needs at least 2.")
        return Coding(shape, len(classes), classes), indices

    def _score(self, y: Array, predicted: Array, weight: Array) -> float:
        return float(accuracy_score(y, predicted.argmax(axis=1), sample_weight=weight))

    def _resolve_mix(self) -> str:
        check_option(self.mix, "mix", ("auto", "logits", "probabilities"))
        if self.mix != "auto":
            return self.mix
        return "probabilities" if self.members == "snapshot" else "logits"
