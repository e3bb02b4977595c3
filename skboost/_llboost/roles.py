"""Which rows are protected, new or held out, and what their targets are.

``base`` calls this to split X where the user has not, to drop the rows of a holdout
that were seen, and to remember the rounds of ``partial_fit``.
"""

import copy
import math
import zlib
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_dask_array
from scipy import sparse, stats
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel

from skboost._llboost.core.head import Sample, encode
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._utils.backend import HostArray
from skboost._utils.blocks import fetch_rows, is_unread, with_known_length
from skboost._utils.containers import (
    count_entries,
    count_rows,
    evenly_spaced,
    is_table,
    join_rows,
    take_rows,
)
from skboost._utils.groups import group_rows, join_groups, row_keys

# Copies are put down to chance unless they are less likely than this.
SIGNIFICANCE = 0.01

# Plain, for it is pickled: these fields of a Sample, the checksum of protect, and
# whether the estimator's pickle may hold them.
History: TypeAlias = dict[str, Any]
FIELDS = "X", "y", "weights", "groups", "must_fix"
# Larger protected sets are summed over rows from all over, to so many cells. The second
# limit is for rows in a file, on a GPU or on a cluster.
MAX_SUMMED_CELLS, MAX_FETCHED_CELLS = 2**20, 2**15


class Regression:
    """Real targets."""

    kind = "regressor"
    multi_output = True
    scoring = "neg_mean_squared_error"
    accepts = staticmethod(is_regressor)

    def default_head(self) -> Any:
        """Return ridge regression, solved as exactly on sparse rows as on dense."""
        return Ridge(tol=1e-12)

    def check_targets(self, y: Any, name: str) -> HostArray:
        """Return finite targets of shape (n_rows,) or (n_rows, n_outputs)."""
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name=name)

    def strata(self, y: HostArray) -> HostArray:
        """Return the groups that a split keeps in proportion."""
        return np.zeros(len(y))

    def check_compatible(self, known: HostArray, y: HostArray) -> None:
        """Raise unless a head that has learnt ``known`` can be validated on ``y``."""
        encode(y, None, known.size // len(known))


class Classification:
    """One label a row, or several."""

    kind = "classifier"
    multi_output = False
    scoring = "accuracy"
    accepts = staticmethod(is_classifier)

    def default_head(self) -> Any:
        """Return logistic regression, with time to converge on unscaled features."""
        return LogisticRegression(max_iter=1000)

    def check_targets(self, y: Any, name: str) -> HostArray:
        """Return labels of shape (n_rows,), or a column of 0 and 1 for each label."""
        y = y.toarray() if sparse.issparse(y) else np.asarray(y) if is_table(y) else y
        if is_multilabel(y):
            return check_array(y, dtype=None, input_name=name).astype(int)
        y = column_or_1d(y, warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, input_name=name)
        check_classification_targets(y)
        return y

    def strata(self, y: HostArray) -> HostArray:
        """Return the groups that a split keeps in proportion."""
        return np.zeros(len(y)) if y.ndim > 1 else np.unique(y, return_inverse=True)[1]

    def check_compatible(self, known: HostArray, y: HostArray) -> None:
        """Raise unless a head that has learnt ``known`` can be validated on ``y``."""
        encode(
            y, np.unique(known) if known.ndim == 1 else None, known.size // len(known)
        )


Task = Regression | Classification


def split_rows(
    given: Sample, task: Task, fraction: float, rng: np.random.RandomState
) -> tuple[Sample, Sample, HostArray]:
    """Return the protected rows, the new ones with all to be fixed, and their mask."""
    whole = given.present()
    new = choose_validation_rows(
        whole.X, task.strata(whole.y), whole.groups, fraction, rng
    )
    if (fixed := whole.marks("must_fix")).any():
        if fixed.all():
            raise ValueError(
                "must_fix marks every row of X, which leaves none to fit the head on. "
                "Pass the rows to fix as X_val, or use a frozen head with protect."
            )
        copies = group_rows(whole.X)
        new |= np.isin(copies, copies[fixed])
    mask = np.zeros(len(given), dtype=bool)
    mask[whole.places(np.flatnonzero(new))] = True
    return replace(whole.where(~new), must_fix=None), whole.where(new), mask


def choose_validation_rows(
    X: Any,
    strata: HostArray,
    given_groups: HostArray | None,
    fraction: float,
    rng: np.random.RandomState,
) -> HostArray:
    """Mark about ``fraction`` of each stratum's distinct rows or groups, never all."""
    groups = group_rows(X)
    if given_groups is not None:
        order = np.argsort(groups, kind="stable")
        groups[order] = join_groups(groups[order], given_groups[order])
    n_groups = groups.max() + 1
    groups = rng.permutation(n_groups)[groups]
    # Groups are set aside in the order of their position within their stratum, so that
    # the strata stay in proportion. The last of each stays, for training.
    priority = np.zeros(n_groups)
    for stratum in np.unique(strata):
        members = np.unique(groups[strata == stratum])
        position = (np.arange(len(members)) + 0.5) / len(members)
        position[-1] = np.inf
        priority[members] = np.maximum(priority[members], position)
    count = min(math.ceil(round(fraction * n_groups, 9)), np.isfinite(priority).sum())
    if count == 0:
        raise ValueError(
            f"No row can be set aside for validation: X has {n_groups} sample(s) with "
            "distinct features or groups, and the head needs them all (one for each "
            "class). Give more rows, or pass X_val and y_val."
        )
    return np.isin(groups, np.argsort(priority, kind="stable")[:count])


def unseen_rows(holdout: Any, protected: Any, new: Any) -> HostArray:
    """Mark the rows of a holdout that count: all but copies of the other two.

    A protected row never changes, so counting it would understate the change rate. But
    in a table of few distinct values a fresh row is often a copy by chance: as often as
    one of the seen rows has a copy among the others (Good, 1953). So many copies stay.

    A new row is likelier to change than others, so only its first copy can be left out.
    ``protected`` is None where there is only a summary.
    """
    own = row_keys(holdout)
    unseen = np.ones(len(own), dtype=bool)
    first = np.isin(np.arange(len(own)), np.unique(own, return_index=True)[1])
    for rows, may_go in (protected, unseen), (new, first):
        if rows is None:
            continue
        keys, counts = np.unique(row_keys(rows), return_counts=True)
        copies = np.flatnonzero(np.isin(own, keys) & unseen)
        by_chance, n_rows = counts[counts > 1].sum() / counts.sum(), unseen.sum()
        if stats.binom.sf(len(copies) - 1, n_rows, by_chance) < SIGNIFICANCE:
            n_kept = int((n_rows - len(copies)) * by_chance / (1 - by_chance))
            gone = np.random.default_rng(0).permutation(copies)[n_kept:]
            unseen[gone[may_go[gone]]] = False
    if not unseen.any():
        raise ValueError(
            f"All {len(own):,} rows of holdout are protected or new rows, so it says "
            "nothing of unseen ones. Give rows that neither trained the model nor are "
            "in this fit."
        )
    return unseen


def remember(sample: Sample, protect: Any) -> History:
    """Return a copy that later changes to the user's arrays and files do not reach."""
    fields = {name: getattr(sample, name) for name in FIELDS}
    copies = {
        name: np.array(value) if isinstance(value, np.memmap) else copy.deepcopy(value)
        for name, value in fields.items()
    }
    return copies | {"checksum": checksum(protect), "in_pickles": False}


def check_protect_unchanged(stored: History, protect: Any) -> None:
    """Raise if the rows of ``protect`` are no longer those of the earlier rounds."""
    if stored["checksum"] is not None and stored["checksum"] != checksum(protect):
        raise ValueError(
            "The rows in protect have been overwritten since the last round, so the "
            "earlier ones would lose their guarantee. Give protect a copy that nothing "
            "writes to. To protect other rows from now, call set_params(protect=...)."
        )


def checksum(protect: Any) -> int | None:
    """Return the CRC32 of the number of rows, and of the values of a sample of them."""
    if isinstance(protect, FeatureSubspace):  # it is immutable
        return None
    if is_dask_array(protect):  # rows from all over would cost a pass
        protect = with_known_length(protect.blocks[0])
    n_rows, unread = count_rows(protect), is_unread(protect)
    size = count_entries(protect) if hasattr(protect, "shape") else 100 * n_rows
    most = (MAX_FETCHED_CELLS if unread else MAX_SUMMED_CELLS) * n_rows / max(size, 1)
    rows = evenly_spaced(n_rows, math.ceil(most))
    keys = row_keys(fetch_rows(protect, rows) if unread else take_rows(protect, rows))
    return zlib.crc32(keys.astype("<u8").tobytes(), n_rows)


def with_round(stored: History, right: HostArray | None, latest: Sample) -> Sample:
    """Add a round. The earlier rows that ``right`` marks have to stay right."""
    earlier = Sample(**{name: stored[name] for name in FIELDS})
    if (earlier.groups is None) != (latest.groups is None):
        raise ValueError("Give groups in every call of partial_fit, or in none.")
    both = earlier, latest

    def joined(name: str) -> Any:
        return np.concatenate([getattr(sample, name) for sample in both])

    weighted = any(sample.weights is not None for sample in both)
    return Sample(
        join_rows([earlier.X, latest.X]),
        joined("y")
        if earlier.y.ndim == latest.y.ndim
        else np.concatenate([s.y.ravel() for s in both]),
        joined("row_weights") if weighted else None,
        None if latest.groups is None else joined("groups"),
        np.concatenate([sample.marks("must_fix") for sample in both]),
        None if right is None else np.r_[right, np.zeros(len(latest), dtype=bool)],
    )
