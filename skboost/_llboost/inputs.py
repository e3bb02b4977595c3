"""Checking the rows that an estimator is given, in the form that its model takes."""

from dataclasses import dataclass
from typing import Any

from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from skboost._llboost.core.change_rate import most_changes
from skboost._llboost.core.head import OUTER_PIPELINE, Sample
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.head import names_of
from skboost._llboost.methods import Method
from skboost._llboost.models import wrappers
from skboost._llboost.models.libraries import as_booster_takes
from skboost._llboost.models.linear_models import LinearClassifier, LinearRegressor
from skboost._llboost.models.wrappers import is_network, unwrap
from skboost._llboost.roles import Task, unseen_rows
from skboost._llboost.teacher import predictions_of
from skboost._llboost.validation import check_weights
from skboost._utils import blocks, containers
from skboost._utils.backend import to_host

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
            check_named_alike(self.model, given, new.X, "holdout")
        rows = self.rows(given, "holdout")
        unseen = unseen_rows(rows, old.X if isinstance(old, Sample) else None, new.X)
        if (limit := self.booster.max_change_rate) is not None:
            most_changes(int(unseen.sum()), limit)
        return rows, unseen

    def sample(
        self, X: Any, y: Any, weights: Any, suffix: str, *, reset: bool = False
    ) -> Sample:
        """Return rows, targets and weights, whose names end in ``suffix``."""
        teacher = self.booster.teacher if self.booster.protect is not None else None
        if y is None and teacher is None:
            raise ValueError(
                f"{type(self.booster).__name__} requires y to be passed, but the "
                "target y is None."
            )
        X = self.rows(X, f"X{suffix}", reset=reset)
        y = predictions_of(teacher, self.model, X) if y is None else y
        y = self.task.check_targets(to_host(y), f"y{suffix}")
        if len(y) != (n_rows := containers.count_rows(X)):
            raise ValueError(
                f"X{suffix} and y{suffix} have inconsistent numbers of samples: "
                f"{n_rows} and {len(y)}."
            )
        weights = check_weights(weights, n_rows, f"sample_weight{suffix}")
        return Sample(X, y, weights)

    def rows(self, X: Any, name: str | None, *, reset: bool = False) -> Any:
        """Return rows on the host; ``reset`` sets the columns that others must have.

        A Pipeline, a net and some heads get them raw: the model knows what it takes.
        """
        unwrapped = unwrap(self.model)
        any_input = bool(unwrapped.steps) or containers.is_skorch(unwrapped.last)
        raw = any_input or self.method.head.takes_raw_rows
        if raw and containers.is_named(X):
            return X  # a net's named inputs have no columns
        X = blocks.with_known_length(X)
        fitted = name is None or wrappers.is_frozen(self.model)
        if containers.is_table(X) and fitted and not unwrapped.steps:
            X = as_booster_takes(unwrapped.original, X, thorough=name is not None)
        stays = name == "protect" and not raw and self._streams(X)
        stays = stays or (name == "holdout" and blocks.is_unread(X))
        X = X if stays else to_host(X)
        table = containers.is_table(X)
        # What stays in a file, on a GPU or on a cluster is checked as it is read.
        if not (raw or table or stays or (name and blocks.is_mapped(X))):
            X = self._as_numbers(X, name)
        elif raw and not (
            any_input or table or blocks.is_unread(X) or isinstance(X, list)
        ):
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
            hint = f" {OUTER_PIPELINE}" if unnamed else ""
            raise ValueError(
                f"{name} must have the columns of X. {error}{hint}"
            ) from error
        if table and not raw:
            self._as_numbers(X, name)
        elif containers.count_rows(X) == 0:
            raise ValueError(f"{name or 'X'} is empty: at least 1 sample is required.")
        return X

    def _as_numbers(self, X: Any, name: str | None) -> Any:
        try:
            return check_array(
                X,
                input_name=name or "X",
                estimator=self.booster,
                **containers.FEATURE_FORMAT,
            )
        except ValueError as error:
            last = unwrap(self.model).last
            linear = hasattr(last, "coef_") or is_network(last)
            if linear or not wrappers.is_frozen(self.model):
                raise
            raise ValueError(
                f"{error}\nIf {type(last).__name__} takes such rows, set "
                "trees=True or kernel='laplacian', which patch any model."
            ) from error

    def _streams(self, X: Any) -> bool:
        """Tell whether protected rows outside memory can be left where they are."""
        last = unwrap(self.model).last
        plain = self.method.solver.reads_in_passes and not is_network(last)
        return plain and blocks.is_unread(X) and blocks.rows_to_sample(X, 1) is not None


def check_named_alike(model: Any, protect: Any, X: Any, name: str) -> None:
    """Raise if ``protect`` alone names its columns, as a table before a transformer."""
    first = [*(unwrapped := unwrap(model)).steps, unwrapped.last][0]
    # Raw weights and nets were not fitted on rows, and so say nothing of names.
    if isinstance(first, LinearClassifier | LinearRegressor) or containers.is_skorch(
        first
    ):
        return
    if names_of(protect) and not (names_of(X) or hasattr(first, "feature_names_in_")):
        raise ValueError(
            f"{name} has column names, but neither X nor the model has any, so it may "
            f"have missed a transformer. {OUTER_PIPELINE} If its columns are the "
            "model's, in the same order, give it as an array."
        )
