"""Checking the rows that an estimator is given, in the form that its model takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scipy import sparse
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from skboost._change_rate import most_changes
from skboost._llboost import validation
from skboost._llboost.arrays.backend import to_host
from skboost._llboost.arrays.rows import FEATURE_FORMAT, is_mapped
from skboost._llboost.arrays.stored import is_unread, rows_to_sample, with_known_length
from skboost._llboost.data.holdout import unseen_rows
from skboost._llboost.data.samples import Sample, count_rows
from skboost._llboost.data.targets import Task
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.fit.dispatch import Method
from skboost._llboost.heads import columns, wrappers
from skboost._llboost.heads.categories import as_booster_takes
from skboost._llboost.heads.corrected import original_of
from skboost._llboost.heads.linear.networks import is_network, is_skorch
from skboost._llboost.subspace.sources import is_table

# What check_array asks of rows that reach a model as they are: only their shape.
ANY_VALUES = {
    "dtype": None,
    "accept_sparse": ["csr", "csc"],
    "ensure_all_finite": False,
    "allow_nd": True,
}


@dataclass(frozen=True)
class Inputs:
    """Checks rows for a model. The estimator, ``booster``, notes their columns."""

    booster: Any
    model: Any
    method: Method
    task: Task

    def holdout(self, old: Sample | FeatureSubspace, new: Sample) -> Any:
        """Return the holdout if there is one, and the mask of its unseen rows."""
        if (given := self.booster.holdout) is None:
            return None
        if wrappers.is_frozen(self.model):
            columns.check_named_alike(self.model, given, new.X, "holdout")
        rows = self.rows(given, "holdout")
        unseen = unseen_rows(rows, old.X if isinstance(old, Sample) else None, new.X)
        if (limit := self.booster.max_change_rate) is not None:
            most_changes(int(unseen.sum()), limit)
        return rows, unseen

    def sample(
        self, X: Any, y: Any, weights: Any, suffix: str, *, reset: bool = False
    ) -> Sample:
        """Return rows, targets and weights, whose names end in ``suffix``."""
        if y is None:
            raise ValueError(
                f"{type(self.booster).__name__} requires y to be passed, but the "
                "target y is None."
            )
        X = self.rows(X, f"X{suffix}", reset=reset)
        y = self.task.check_targets(to_host(y), f"y{suffix}")
        if len(y) != (n_rows := count_rows(X)):
            raise ValueError(
                f"X{suffix} and y{suffix} have inconsistent numbers of samples: "
                f"{n_rows} and {len(y)}."
            )
        weights = validation.check_weights(weights, n_rows, f"sample_weight{suffix}")
        return Sample(X, y, weights)

    def rows(self, X: Any, name: str | None, *, reset: bool = False) -> Any:
        """Return rows on the host; ``reset`` sets the columns that others must have.

        A Pipeline, a net and some heads get them raw: the model knows what it takes.
        """
        last = wrappers.layers(self.model)[-1]
        any_input = bool(wrappers.transformers(self.model)) or is_skorch(last)
        raw = any_input or self.method.head.takes_raw_rows
        if raw and isinstance(X, Mapping) and not sparse.issparse(X):
            return X  # a net's named inputs have no columns
        X = with_known_length(X)
        if is_table(X) and not wrappers.all_transformers(self.model):
            inner = original_of(wrappers.all_layers(self.model)[-1])
            if name is None or wrappers.is_frozen(self.model):
                X = as_booster_takes(inner, X, thorough=name is not None)
        stays = name == "protect" and not raw and self._streams(X)
        stays = stays or (name == "holdout" and is_unread(X))
        X = X if stays else to_host(X)
        table = is_table(X)
        # What stays in a file, on a GPU or on a cluster is checked as it is read.
        if not (raw or table or stays or (name and is_mapped(X))):
            X = self._as_numbers(X, name)
        elif raw and not (any_input or table or is_unread(X) or isinstance(X, list)):
            X = check_array(
                X, input_name=name or "X", estimator=self.booster, **ANY_VALUES
            )
        try:
            validate_data(self.booster, X, reset=reset, skip_check_array=True)
        except ValueError as error:
            if name in (None, "X"):
                raise
            unnamed = name in ("protect", "holdout") and not hasattr(
                self.booster, "feature_names_in_"
            )
            hint = f" {columns.OUTER_PIPELINE}" if unnamed else ""
            raise ValueError(
                f"{name} must have the columns of X. {error}{hint}"
            ) from error
        if table and not raw:
            self._as_numbers(X, name)
        elif count_rows(X) == 0:
            raise ValueError(f"{name or 'X'} is empty: at least 1 sample is required.")
        return X

    def _as_numbers(self, X: Any, name: str | None) -> Any:
        try:
            return check_array(
                X, input_name=name or "X", estimator=self.booster, **FEATURE_FORMAT
            )
        except ValueError as error:
            last = wrappers.layers(self.model)[-1]
            if (
                not wrappers.is_frozen(self.model)
                or hasattr(last, "coef_")
                or is_network(last)
            ):
                raise
            raise ValueError(
                f"{error}\nIf {type(last).__name__} takes such rows, set "
                "trees=True or kernel='laplacian', which patch any model."
            ) from error

    def _streams(self, X: Any) -> bool:
        """Tell whether protected rows outside memory can be left where they are."""
        last = wrappers.layers(self.model)[-1]
        plain = self.method.solver.reads_in_passes and not is_network(last)
        return plain and is_unread(X) and rows_to_sample(X, 1) is not None
