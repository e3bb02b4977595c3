"""The member that is gradient-boosted trees, with one model for each fold.

scikit-learn's histogram gradient boosting grows the trees, on binned numbers and on the
target encoding of categories. All folds grow at one pace, and stop together when more
trees no longer help the ensemble on the held-out rows. The member keeps them as
plain arrays (``tree_arrays``), and no object of scikit-learn's. ``procedure`` calls
``fit_trees``, and ``intervals`` grows smaller trees with ``FoldBooster``.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from threadpoolctl import ThreadpoolController

from skboost._migrations import MigratesOnLoad
from skboost._star.features import TargetEncoding, readable
from skboost._star.folds import MergedRows
from skboost._star.hull import best_weights, mix_equally, mix_predictions, risk
from skboost._star.members import (
    Coding,
    Member,
    PredictsClasses,
    PredictsValues,
    Scaling,
)
from skboost._star.plan import StarData, StarPlan
from skboost._star.rows import Array, numpy_only
from skboost._star.tree_arrays import TreeArrays

MAX_BINS = 255
# The rounds after which the held-out loss decides whether to go on.
STAGES = (16, 32, 56, 96, 160, 256, 400, 640)
ROUNDS_WITHOUT_FOLDS = 56
# The share of the ensemble's loss that a stage must save, for another to follow. It
# rises in step with the work, once a fold has so many trees, or trees times rows.
LEAST_GAIN, MANY_TREES, MUCH_WORK = 0.005, 100, 2_000_000
# On fewer rows, threads spend more time waiting for each other than they save.
ROWS_FOR_THREADS = 10_000
# As for a class that a fold never saw: 0 has no logarithm.
LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class TreeBins(MigratesOnLoad):
    """The bin of each number, and of each category's mean target in each fold.

    scikit-learn's trees would find bins too, but again at each call of ``fit``, and
    slowly where rows have weights. ``edges`` belong to the ``numeric`` columns, and
    ``level_bins`` looks up the others' bins. ``columns`` says which binned columns
    each fold reads, in the shape (n_folds, n_binned).
    """

    numeric: Array
    edges: list[Array]
    level_bins: TargetEncoding
    columns: Array

    @classmethod
    def fit(cls, sample: MergedRows, categorical: Array) -> tuple[Self, Array]:
        """Return the bins, and the (n_merged, n_binned) table to train on."""
        means, encoded = TargetEncoding.fit(sample, np.flatnonzero(categorical))
        table = np.hstack([sample.X[:, ~categorical], encoded])
        folds = np.r_[np.full(np.sum(~categorical), -1), means.folds]
        edges = [_find_edges(column) for column in table.T]
        columns = readable(folds, len(sample.weight))
        bins = cls.from_means(~categorical, means, edges, columns)
        return bins, _find_bins(table, edges)

    @classmethod
    def from_means(
        cls, numeric: Array, means: TargetEncoding, edges: list[Array], columns: Array
    ) -> Self:
        """Bin each level's mean targets once. Their ``edges`` follow the numbers'."""
        tables, start = [], numeric.sum()
        for table in means.tables:
            bins = _find_bins(table.reshape(len(table), -1), edges[start:])
            tables.append(bins.astype(np.uint8))
            start += bins.shape[1]
        level_bins = TargetEncoding(means.columns, tables)
        return cls(numeric, edges[: numeric.sum()], level_bins, columns)

    def apply(self, X: Array) -> Array:
        """Map (n_rows, n_columns) numbers to (n_rows, n_binned) bins, or NaN."""
        numbers = _find_bins(X[:, self.numeric], self.edges)
        return np.hstack([numbers, self.level_bins.apply(X)])


def _find_bins(table: Array, edges: list[Array]) -> Array:
    """Return the bin of each cell of a table, by its column's edges, or NaN."""
    bins = np.reshape([*map(np.searchsorted, edges, table.T)], table.T.shape).T
    return np.where(np.isnan(table), np.nan, bins)


def _find_edges(column: Array) -> Array:
    """Return the edges between a column's values, or between its quantiles."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    below = np.arange(len(values) - 1)
    if len(values) > MAX_BINS:
        ranks = np.linspace(0, counts.sum(), MAX_BINS + 1)[1:-1]
        below = np.unique(np.searchsorted(counts.cumsum(), ranks).clip(max=below[-1]))
    # A whole number may lie just halfway, where rounding would choose its side.
    return 0.501 * values[below] + 0.499 * values[below + 1]


@dataclass(eq=False, repr=False)
class TreesMember(Member):
    """The trees of every fold. They read ``bins``, and give logits or scaled values."""

    arrays: TreeArrays
    bins: TreeBins
    scaling: Scaling
    mix: str
    is_net = False

    def run(self, X: Array) -> Array:
        """Return the mean over the folds, for rows of numbers."""
        binned = self.bins.apply(X.reshape(len(X), -1))
        return mix_equally(self.run_folds(binned), self.mix)

    def run_folds(self, binned: Array) -> Array:
        """Return each fold's outputs, in the shape (n_folds, n_rows, n_outputs)."""
        scores = self.arrays.predict(binned)
        if self.mix == "values":
            return self.scaling.undo(scores)
        return _floored_log(softmax(scores, axis=2))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.arrays.baseline)} fold(s)>"


class TreesRegressor(PredictsValues, TreesMember):
    """The boosted trees of a Star regressor."""


class TreesClassifier(PredictsClasses, TreesMember):
    """The boosted trees of a Star classifier."""


class FoldBooster:
    """scikit-learn's models of all folds, which ``grow`` extends and ``finish`` ends.

    ``models`` has a list for each fold: one classifier, or a regressor for each output.
    """

    def __init__(
        self, sample: MergedRows, coding: Coding, mix: str, **settings: Any
    ) -> None:
        categorical = np.zeros(sample.X.shape[1], dtype=bool)
        if coding.columns is not None:  # the table may have more columns after X's
            categorical[: len(coding.columns.levels)] = coding.columns.mask
        self.bins, self.binned = TreeBins.fit(sample, categorical)
        self.weight, self.coding, self.mix = sample.weight, coding, mix
        # Their own early stopping takes given rows only from scikit-learn 1.7, and
        # would stop each fold on the noise of its few rows.
        settings |= {"early_stopping": False, "warm_start": True}
        self.scaling = Scaling.standardising(sample.y)
        self.targets = np.atleast_2d(self.scaling.apply(sample.y).T)

        def make(y: Array) -> Any:
            if mix == "values":
                return HistGradientBoostingRegressor(**settings)
            if np.ptp(y):
                return HistGradientBoostingClassifier(**settings)
            return DummyClassifier()

        self.models = [[make(y[w > 0]) for y in self.targets] for w in self.weight]

    @numpy_only
    def grow(self, n_rounds: int) -> None:
        """Add trees until each model has ``n_rounds``."""
        threads = None if len(self.binned) > ROWS_FOR_THREADS else 1
        for fold, models in enumerate(self.models):
            rows = np.flatnonzero(self.weight[fold])
            X = self.binned[np.ix_(rows, self.bins.columns[fold])]
            X[:, np.isnan(X).all(axis=0)] = 0  # scikit-learn cannot bin an empty column
            weight = self.weight[fold, rows]
            scaled = weight / weight.mean() if np.ptp(weight) else None
            for model, y in zip(models, self.targets, strict=True):
                if not isinstance(model, DummyClassifier):
                    model.set_params(max_iter=n_rounds)
                with _openmp().limit(limits=threads):
                    model.fit(X, y[rows], scaled)

    @numpy_only
    def run_fold(self, fold: int, binned: Array) -> Array:
        """Return one fold's outputs so far, in the shape (n_rows, n_outputs)."""
        models, X = self.models[fold], binned.compress(self.bins.columns[fold], axis=1)
        if self.mix == "values":
            return self.scaling.undo(np.column_stack([m.predict(X) for m in models]))
        probabilities = np.zeros((len(X), self.coding.n_outputs))
        probabilities[:, models[0].classes_] = models[0].predict_proba(X)
        return _floored_log(probabilities)

    def finish(self) -> TreesMember:
        """Return the trees as a member, once it is seen to predict as they do."""
        arrays = TreeArrays.read(self.models, self.bins.columns, self.coding.n_outputs)
        kind = TreesRegressor if self.mix == "values" else TreesClassifier
        member = kind(self.coding, arrays, self.bins, self.scaling, self.mix)
        rows = self.binned[:: len(self.binned) // 100 + 1]
        ours, theirs = member.run_folds(rows)[-1], self.run_fold(-1, rows)
        if not np.allclose(ours, theirs, rtol=1e-12, atol=1e-6 * self.scaling.scale):
            raise RuntimeError(
                "This version of scikit-learn stores its trees in a way that skboost "
                "cannot read. Upgrade skboost, or install an earlier scikit-learn."
            )
        return member


def _floored_log(probabilities: Array) -> Array:
    """Return finite log-probabilities, with the classes along the last axis."""
    floored = probabilities + LEAST_PROBABILITY
    return np.log(floored / floored.sum(axis=-1, keepdims=True))


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def fit_trees(
    plan: StarPlan, data: StarData, weight: Array, nets: list[Array]
) -> tuple[TreesMember, Array]:
    """Return the trees, and their outputs for the rows that set the weights.

    ``nets`` has the nets' outputs for those rows, each of the shape (n_scored,
    n_outputs). ``weight`` has each of the user's rows' weight in the loss.
    """
    X = np.asarray(data.X, dtype=np.float64).reshape(len(data.y), -1)
    sample = MergedRows.find(X, data.y, weight, data.folds, data.groups)
    n_classes = 0 if plan.mix == "values" else data.coding.n_outputs
    per_round = 1 if n_classes == 2 else data.coding.n_outputs
    settings = _settings(len(sample.X), n_classes)
    booster = FoldBooster(
        sample, data.coding, plan.mix, random_state=plan.seed, **settings
    )
    rows = np.concatenate(data.scored_rows)
    scored = [booster.bins.apply(X[part]) for part in data.scored_rows]
    # Under uniform weights the trees keep their share, however far behind they are.
    nets = [] if plan.weights == "uniform" else nets
    stopping = _EarlyStopping(data.y[rows], weight[rows], plan.mix, nets)
    stages = STAGES[: plan.epochs_per_member]
    for n_rounds in stages if data.holds_out else [ROUNDS_WITHOUT_FOLDS]:
        booster.grow(n_rounds)
        output = np.concatenate([booster.run_fold(*each) for each in enumerate(scored)])
        n_trees = n_rounds * per_round
        work = max(n_trees / MANY_TREES, n_trees * len(sample.X) / MUCH_WORK, 1)
        if not stopping.goes_on(output, LEAST_GAIN * work, n_trees <= MANY_TREES):
            break
    return booster.finish(), output


def _settings(n_rows: int, n_classes: int) -> dict[str, Any]:
    """Return the shape of the trees, which grow with the table."""
    rate = float(np.interp(n_rows, [10_000, 100_000], [0.15, 0.22]))
    if n_classes > 2:  # each class has trees of its own, so rounds cost more
        rate, n_rows = 0.25, 2 * n_rows // n_classes
    return {
        "max_leaf_nodes": int(np.clip(np.sqrt(n_rows) / 2.5, 4, 63)),
        "min_samples_leaf": int(np.clip(np.sqrt(n_rows) / 8, 3, 40)),
        "learning_rate": rate,
        "max_features": 0.4,
        "l2_regularization": 1.0 if n_classes else 3.0,
    }


class _EarlyStopping:
    """Follows the held-out loss of the trees, alone and mixed with the nets."""

    def __init__(self, y: Array, weight: Array, mix: str, nets: list[Array]) -> None:
        self.used = weight > 0
        self.y, self.weight, self.mix = y[self.used], weight[self.used], mix
        self.nets = [self._best_mix([net[self.used] for net in nets])] if nets else []
        self.of_nets = self._risk(self.nets[0]) if nets else np.inf
        self.alone, self.mixed = np.inf, self.of_nets

    def goes_on(self, output: Array, least_gain: float, patient: bool) -> bool:
        """Tell whether the last stage helped enough for another.

        If ``patient``, it is also enough that the trees are catching up: two more
        stages like it would bring their own loss near that of the nets.
        """
        output = output[self.used]
        alone = self._risk(output)
        mixed = self._risk(self._best_mix([*self.nets, output]))
        helped = mixed < (1 - least_gain) * self.mixed
        catching_up = alone < 0.95 * self.alone and (
            alone * (alone / self.alone) ** 2 < 1.1 * self.of_nets
        )
        self.alone, self.mixed = alone, mixed
        return helped or (patient and catching_up)

    def _best_mix(self, outputs: list[Array]) -> Array:
        stacked = np.array(outputs)
        weights = best_weights(stacked, self.y, self.mix, self.weight)
        return mix_predictions(stacked, weights, self.mix)

    def _risk(self, output: Array) -> float:
        return risk(output, self.y, self.mix, self.weight)
