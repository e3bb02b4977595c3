"""Which of the user's columns each column of a Pipeline's last step is made from.

The fitted transformers are read, and no rows are needed. Scalers, imputers and encoders
work on one column at a time, so a column that has passed only those can be computed
from its source's values. Of any other transformer it is only known which columns went
in. Rules use this to speak of the user's own columns.
"""

import copy
import re
from collections import UserList
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from skboost._llboost.models.columns import ColumnReader
from skboost._utils.backend import HostArray
from skboost._utils.containers import as_dense, column_names

# A larger value never gives a smaller one.
_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.QuantileTransformer,
)
_ENCODERS = (
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.TargetEncoder,
)

_NUMBER = re.compile(r"-?[\d.]+|True|False")


@dataclass(frozen=True)
class Origin:
    """Where one column comes from.

    Attributes
    ----------
    sources : frozenset of int
        The positions of the user's columns that it may depend on.
    steps : tuple of callable, or None
        What is done in turn to the values of its one source. None if that is unknown.
    categories : tuple or None
        The values that an encoder among the steps knows.
    is_scaled : bool
        Whether a scaler is among the steps.
    """

    sources: frozenset[int]
    steps: tuple[Callable[..., Any], ...] | None = ()
    categories: tuple[Any, ...] | None = None
    is_scaled: bool = False

    def __call__(self, values: HostArray) -> HostArray:
        """Return the column for these values of its source."""
        assert self.steps is not None
        for step in self.steps:
            values = step(values)
        return values


def trace_columns(
    steps: Sequence[Any], n_given: int, n_made: int | None
) -> list[Origin]:
    """Follow ``n_given`` columns through fitted transformers that make ``n_made``."""
    origins = [Origin(frozenset([j])) for j in range(n_given)]
    for step in steps:
        origins = _through(step, origins)
    return _with_width(origins, n_made)


def _with_width(origins: list[Origin], width: int | None) -> list[Origin]:
    """Spread a transformer's unknown output over as many columns as it turns out."""
    return origins if width in (None, len(origins)) else _mixed(origins) * (width or 0)


def _mixed(origins: list[Origin]) -> list[Origin]:
    """Return one column that stands for any number that are made from all of these."""
    return [Origin(frozenset().union(*(each.sources for each in origins)), None)]


def _through(step: Any, origins: list[Origin]) -> list[Origin]:
    if step is None or isinstance(step, str):
        return [] if step == "drop" else origins
    if isinstance(step, FrozenEstimator):
        return _through(step.estimator, origins)
    if isinstance(step, Pipeline):
        for _, part in step.steps:
            origins = _through(part, origins)
        return origins
    origins = _with_width(origins, getattr(step, "n_features_in_", None))
    if type(step) is preprocessing.FunctionTransformer and step.func is None:
        return origins
    if isinstance(step, SelectorMixin):
        return [origins[j] for j in step.get_support(indices=True)]
    if isinstance(step, ColumnTransformer | FeatureUnion):
        made = _side_by_side(step, origins)
        return (
            [replace(o, steps=None) for o in made] if step.transformer_weights else made
        )
    if type(step).__name__ == "TableVectorizer":
        return _through_skrub(step, origins)
    if type(step) in (*_SCALERS, *_ENCODERS, impute.SimpleImputer):
        return _column_by_column(step, origins)
    return _mixed(origins)


def _side_by_side(step: Any, origins: list[Origin]) -> list[Origin]:
    """Trace the parts of a ``ColumnTransformer`` or a ``FeatureUnion``."""
    if isinstance(step, FeatureUnion):
        return [o for _, part in step.transformer_list for o in _through(part, origins)]
    made, names = [], list(getattr(step, "feature_names_in_", ()))
    for name, part, wanted in step.transformers_:
        output = step.output_indices_[name]
        if width := output.stop - output.start:
            taken = [origins[j] for j in _positions(wanted, names, len(origins))]
            made += _with_width(_through(part, taken), width)
    return made


def _positions(wanted: Any, names: list[str], width: int) -> list[int]:
    """Resolve the columns of a ``ColumnTransformer``'s part, however they are given."""
    if isinstance(wanted, slice):
        start, stop = wanted.start, wanted.stop
        start = names.index(start) if isinstance(start, str) else start
        stop = names.index(stop) + 1 if isinstance(stop, str) else stop
        return list(range(width)[start : stop : wanted.step])
    if isinstance(wanted, UserList):  # scikit-learn 1.6's remainder warns when read
        wanted = wanted.data
    wanted = np.atleast_1d(list(wanted) if np.ndim(wanted) else wanted)
    if wanted.dtype.kind in "biu":
        return np.arange(width)[wanted].tolist()
    return [names.index(name) for name in wanted.tolist()]


def _through_skrub(step: Any, origins: list[Origin]) -> list[Origin]:
    """Trace skrub's ``TableVectorizer``, which has one transformer for each column."""
    made: dict[str, Origin] = {}
    for name, origin in zip(step.feature_names_in_, origins, strict=True):
        part, outputs = (
            step.transformers_.get(name),
            step.input_to_outputs_.get(name, ()),
        )
        kind, columns = step.column_to_kind_.get(name), _mixed([origin])
        if origin.steps is not None and kind in ("numeric", "low_cardinality"):
            if kind == "numeric":  # which it turns into float32
                origin = replace(origin, steps=(*origin.steps, np.float32))
            passes = type(part).__name__ == "PassThrough"
            columns = [origin] if passes else _through(part, [origin])
            # It turns categories into text, and the user's own may have been numbers.
            if any(map(_NUMBER.fullmatch, map(str, columns[0].categories or ()))):
                columns = _mixed([origin])
        made |= zip(outputs, _with_width(columns, len(outputs)), strict=True)
    return [made[name] for name in step.all_outputs_]


def _column_by_column(step: Any, origins: list[Origin]) -> list[Origin]:
    """Trace a scaler, an encoder or an imputer, by the names that it gives columns."""
    step = copy.deepcopy(step).set_output(transform="default")
    for part in step, getattr(step, "indicator_", None):  # so that they take arrays
        getattr(part, "__dict__", {}).pop("feature_names_in_", None)
    if isinstance(step, preprocessing.OneHotEncoder):  # these two only make it warn now
        step.drop = None
        step.handle_unknown = step.handle_unknown.replace("warn", "infrequent_if_exist")
    imputes = isinstance(step, impute.SimpleImputer)
    known = [tuple(each.tolist()) for each in getattr(step, "categories_", ())]
    encodes, made = isinstance(step, _ENCODERS), []
    names = step.get_feature_names_out([f"<{j}>" for j in range(len(origins))])
    for output, name in enumerate(names):
        found = re.search(r"<(\d+)>", name)
        if found is None:  # feature_name_combiner has left the source out
            return _mixed(origins)
        origin = origins[source := int(found[1])]
        # After these, a condition on the column could not be said of its source.
        lost = imputes and isinstance(step.missing_values, str | int | float)
        lost = lost and step.missing_values == step.missing_values
        lost |= encodes and (origin.is_scaled or origin.categories is not None)
        if lost or origin.steps is None:
            made.append(Origin(origin.sources, None))
            continue
        origin = replace(
            origin,
            steps=(*origin.steps, partial(_transform_column, step, source, output)),
            categories=known[source] if encodes else origin.categories,
            is_scaled=origin.is_scaled or isinstance(step, _SCALERS),
        )
        made.append(origin)
    return made


def _transform_column(
    step: Any, source: int, output: int, values: HostArray
) -> HostArray:
    """Run a transformer on rows that have these values in one column."""
    if isinstance(step, _ENCODERS):
        filler = np.array([known[0] for known in step.categories_], dtype=object)
    elif isinstance(step, impute.SimpleImputer):
        filler = step.statistics_
    else:
        filler = np.zeros(step.n_features_in_)
    rows = np.tile(filler, (len(values), 1))
    rows[:, source] = values
    made = step.transform(rows)[:, [output]]
    return (as_dense(made))[:, 0]


def given_names(steps: Sequence[Any], X: Any, columns: ColumnReader) -> list[str]:
    """Name the user's columns, in the order that the model's first step has."""
    if not steps:
        return list(columns.names or numbered(columns.n_columns))
    if (names := getattr(steps[0], "feature_names_in_", column_names(X))) is not None:
        return list(names)
    width = X.shape[1] if len(getattr(X, "shape", ())) == 2 else 1
    return numbered(getattr(steps[0], "n_features_in_", width))


def numbered(n_columns: int) -> list[str]:
    """Return the names of an array's columns."""
    return [f"x{j}" for j in range(n_columns)]


def columns_made_from(
    wanted: Any, steps: Sequence[Any], X: Any, columns: ColumnReader
) -> tuple[int, ...]:
    """Return the last step's columns that may depend on these names or positions."""
    given, sources = given_names(steps, X, columns), set()
    own = list(column_names(X) or given)
    for each in np.array(
        wanted if isinstance(wanted, str | Integral) else list(wanted), object, ndmin=1
    ):
        is_position = isinstance(each, Integral) and not isinstance(each, bool)
        name = own[int(each)] if is_position and -len(own) <= each < len(own) else each
        if name not in own:
            raise ValueError(
                f"ignore_columns has {each!r}, which is neither a name nor a position "
                f"among the {len(own):,} columns of X: {own!r:.200}."
            )
        sources |= {j for j, other in enumerate(given) if other == name}
    origins = trace_columns(steps, len(given), columns.n_columns)
    return tuple(j for j, origin in enumerate(origins) if origin.sources & sources)
