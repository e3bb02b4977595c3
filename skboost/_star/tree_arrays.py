"""Boosted trees as a few plain arrays, and their predictions for all trees at once.

scikit-learn walks one tree and one row at a time, with a Python call for each tree.
Here every step is one NumPy operation on many trees. Many rows go through the trees
together as bit sets, eight rows to a byte, so that a split is one AND. Like QuickScorer
(Lucchese and others) this evaluates every split and has no branches, but its bits are
rows and not leaves. So it needs no tables, whose size would grow with the columns.

``trees`` calls it. This is Star's only reader of scikit-learn's private state, and
``FoldBooster`` checks what it read against scikit-learn's own predictions.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import gen_batches

from skboost._migrations import MigratesOnLoad
from skboost._star.rows import Array

# The bins of a column run from 0 to 254, and this one stands for a missing value.
MISSING_BIN = 255
# Up to so many rows, bit sets cost more than they save.
FEW_ROWS = 24
# So many pairs of a tree and a row are worked on at once, to stay in the CPU's cache.
CELLS = 2**18


@dataclass(frozen=True)
class TreeArrays(MigratesOnLoad):
    """The trees of all folds. A *series* is those that add up to one score of one fold.

    A tree starts as its leaf 0. Its split j divides the leaf ``parents[j]``: rows that
    pass the test ``tests[j]`` go right, into the new leaf j + 1, and the others stay.
    Small trees are filled up with a test that no row passes.

    Attributes
    ----------
    parents, tests : ndarray of shape (n_splits, n_rounds, n_series)
        The splits. Trees share their tests, and ``tests`` indexes the next three.
    columns, thresholds, missing_left : ndarray of shape (n_tests,)
        A row passes if its bin in that column is above the threshold. A missing value
        passes unless ``missing_left`` is 1.
    values : ndarray of shape (n_rounds, n_series, n_splits + 1)
        What each leaf adds to the score.
    targets : ndarray of shape (n_series, 2)
        The fold and the output of each series.
    baseline : ndarray of shape (n_folds, n_outputs)
        The scores before any tree. A class that a fold never saw has minus infinity.
    """

    parents: Array
    tests: Array
    columns: Array
    thresholds: Array
    missing_left: Array
    values: Array
    targets: Array
    baseline: Array

    @classmethod
    def read(cls, models: list[list[Any]], readable: Array, n_outputs: int) -> Self:
        """Read each fold's classifier, or its regressors, which have one output each.

        ``readable`` has the shape (n_folds, n_columns), and marks the columns of bins
        on which each fold's models were fitted.
        """
        baseline, targets = np.full((len(models), n_outputs), -np.inf), []
        series: list[tuple[Any, ...]] = []
        for fold, of_fold in enumerate(models):
            for index, model in enumerate(of_fold):
                outputs = model.classes_ if is_classifier(model) else [index]
                baseline[fold, outputs] = 0
                if not is_classifier(model) or len(outputs) > 1:
                    # Two classes have one series, which is the second one's logit.
                    outputs = outputs[-model.n_trees_per_iteration_ :]
                    baseline[fold, outputs] = model._baseline_prediction.ravel()
                    series += zip(*model._predictors, strict=True)
                    targets += [(fold, output) for output in outputs]
        n_rounds = max(map(len, series), default=0)
        n_splits = max((len(t.nodes) // 2 for each in series for t in each), default=0)
        parents = np.zeros((n_splits, n_rounds, len(series)), dtype=np.uint8)
        keys = np.full(parents.shape, _key(0, MISSING_BIN, 0), dtype=np.int32)
        values = np.zeros((n_rounds, len(series), n_splits + 1))
        for k, trees in enumerate(series):
            columns = np.flatnonzero(readable[targets[k][0]])
            for i, tree in enumerate(trees):
                into = parents[:, i, k], keys[:, i, k], values[i, k]
                _read_tree(tree.nodes, columns, *into)
        # Each different test is stored, and evaluated, once.
        distinct = np.unique(keys)
        limits = readable.shape[1], 256, 2
        columns, thresholds, missing_left = np.unravel_index(distinct, limits)
        return cls(
            parents,
            distinct.searchsorted(keys).astype(np.int32),
            columns,
            thresholds.astype(np.uint8),
            missing_left.astype(np.uint8),
            values,
            np.array(targets, dtype=int).reshape(-1, 2),
            baseline,
        )

    def predict(self, bins: Array) -> Array:
        """Map (n_rows, n_columns) bins or NaN to (n_folds, n_rows, n_outputs) sums."""
        bins = np.fmin(bins, MISSING_BIN).T.astype(np.uint8, order="C")
        sum_leaves = self._sum_few if bins.shape[1] <= FEW_ROWS else self._sum_many
        scores = np.repeat(self.baseline[:, None], bins.shape[1], axis=1)
        scores[self.targets[:, 0], :, self.targets[:, 1]] += sum_leaves(bins)
        return scores

    def _passes(self, bins: Array, tests: slice) -> Array:
        """Map (n_columns, n_rows) bins to some tests' (n_tests, n_rows) results."""
        # Adding 1 to both sides changes nothing, except that MISSING_BIN wraps to 0.
        shift = self.missing_left[tests, None]
        return bins[self.columns[tests]] + shift > self.thresholds[tests, None] + shift

    def _first_leaves(self) -> Array:
        """Return each tree's start in the flattened values: (n_rounds, n_series)."""
        starts = np.arange(0, self.values.size, self.values.shape[2])
        return starts.reshape(self.values.shape[:2])

    def _sum_few(self, bins: Array) -> Array:
        """Return the (n_series, n_rows) sums, by following each row's leaf."""
        fails = ~self._passes(bins, slice(None)).T * np.uint8(255)
        # The leaf from which each split moves a row on. No leaf has the number 255.
        moves_from = fails.take(self.tests, axis=1) | self.parents
        leaves = np.zeros((len(fails), *self.values.shape[:2]), dtype=np.uint8)
        for split in range(len(self.parents)):
            np.putmask(leaves, moves_from[:, split] == leaves, split + 1)
        return self.values.take(leaves + self._first_leaves()).sum(axis=1).T

    def _sum_many(self, bins: Array) -> Array:
        """Return the (n_series, n_rows) sums, from the set of rows in each leaf."""
        n_rows, (n_rounds, n_series, _) = bins.shape[1], self.values.shape
        passing = np.empty((len(self.columns), (n_rows + 7) // 8), dtype=np.uint8)
        for tests in _slices(len(passing), n_rows):
            passing[tests] = np.packbits(self._passes(bins, tests), axis=1)
        total, starts = np.zeros((n_series, n_rows)), self._first_leaves()[:, :, None]
        for rounds in _slices(n_rounds, n_series * n_rows):
            sets = _leaf_sets(self.parents[:, rounds], self.tests[:, rounds], passing)
            for leaves, start in zip(_leaf_numbers(sets), starts[rounds], strict=True):
                total += self.values.take(leaves[:, :n_rows] + start)
        return total


def _key(column: Any, threshold: Any, missing_left: Any) -> Any:
    """Return a test as one number: its flat index in the shape (n_columns, 256, 2)."""
    return (256 * column + threshold) * 2 + missing_left


def _read_tree(
    nodes: Array, columns: Array, parents: Array, keys: Array, values: Array
) -> None:
    """Fill one tree's part of the arrays from scikit-learn's table of its nodes.

    In that table a node comes before its children, and a row goes left if its value is
    at most the threshold. The values are whole bins, so a threshold is rounded down. It
    is infinite where a split only sets the missing values apart.
    """
    is_leaf, leaf = nodes["is_leaf"] == 1, np.zeros(len(nodes), dtype=int)
    inner = np.flatnonzero(~is_leaf)
    leaf[nodes["right"][inner]] = np.arange(1, len(inner) + 1)
    for node, left in zip(inner, nodes["left"][inner], strict=True):
        leaf[left] = leaf[node]
    splits = nodes[inner]
    column, missing_left = columns[splits["feature_idx"]], splits["missing_go_to_left"]
    threshold = np.minimum(splits["num_threshold"], MISSING_BIN - 1).astype(int)
    parents[: len(inner)] = leaf[inner]
    keys[: len(inner)] = _key(column, threshold, missing_left)
    values[leaf[is_leaf]] = nodes["value"][is_leaf]


def _leaf_sets(parents: Array, tests: Array, passing: Array) -> Array:
    """Return the rows in each leaf as bits: (n_leaves, n_rounds, n_series, n_bytes).

    ``passing`` has the rows that pass each test, in the shape (n_tests, n_bytes).
    """
    sets = np.empty((len(parents) + 1, *parents.shape[1:], passing.shape[1]), np.uint8)
    sets[0], flat = 255, sets.reshape(-1, passing.shape[1])
    trees = np.arange(len(flat) // len(sets)).reshape(parents.shape[1:])
    for split, parent in enumerate(parents * np.intp(trees.size) + trees):
        rows, right = flat.take(parent, axis=0), sets[split + 1]
        np.bitwise_and(rows, passing.take(tests[split], axis=0), out=right)
        flat[parent] = rows ^ right
    return sets


def _leaf_numbers(sets: Array) -> Array:
    """Map (n_leaves, ..., n_bytes) bit sets to each row's leaf: (..., 8 * n_bytes).

    The highest bit of the leaf's number says whether a row is in the upper half of the
    leaves. That half is then merged into the lower one, in place, for the next bit.
    """
    numbers = np.zeros((*sets.shape[1:-1], 8 * sets.shape[-1]), dtype=np.uint8)
    for bit in reversed(range((len(sets) - 1).bit_length())):
        sets, upper = sets[: 2**bit], sets[2**bit :]
        sets[: len(upper)] |= upper
        numbers += numbers
        numbers += np.unpackbits(np.bitwise_or.reduce(upper), axis=-1)
    return numbers


def _slices(n_items: int, cells_each: int) -> Any:
    """Return slices of the items, of about ``CELLS`` cells each."""
    return gen_batches(n_items, max(CELLS // cells_each, 1)) if n_items else ()
