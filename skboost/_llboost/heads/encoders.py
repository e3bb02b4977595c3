"""Categories of the new rows that a Pipeline's encoder has never seen."""

from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

from skboost._llboost.heads import wrappers
from skboost._llboost.heads.table import arranged, cells_of
from skboost._llboost.subspace.sources import is_table
from skboost._warnings import warn

_ENCODERS = OneHotEncoder, OrdinalEncoder, TargetEncoder
MAX_SHOWN = 3


def warn_of_unknown_categories(model: Any, X: Any) -> None:
    """Warn if a patch cannot tell a category of these rows from other unknown ones."""
    found = [
        f"{', '.join(map(repr, values[:MAX_SHOWN]))}"
        f"{' and others' * (len(values) > MAX_SHOWN)} in column {name!r}"
        for name, values in _in_steps(wrappers.all_transformers(model), X, None)
    ]
    if found:
        warn(
            "The Pipeline's encoder does not know some categories of the new rows: "
            f"{'; '.join(found)}. It gives all unknown values the same features, so "
            "what the patch learns for them applies to every such value, typos too. "
            "Check the values before they reach the model."
        )


def _in_steps(steps: list[Any], X: Any, names: Any) -> Iterator[tuple[Any, list[Any]]]:
    last = max((k for k, step in enumerate(steps) if _encodes(step)), default=-1)
    for k, step in enumerate(steps[: last + 1]):
        yield from _in_step(step, X, names)
        if k < last:
            width, X = getattr(X, "shape", ())[1:], step.transform(X)
            # An imputer, say, gives an array of the same columns.
            same = getattr(X, "shape", ())[1:] == width and not _parts(step)
            names = names if same else None


def _in_step(step: Any, X: Any, names: Any) -> Iterator[tuple[Any, list[Any]]]:
    if isinstance(step, _ENCODERS):
        table = arranged(X, None)
        names = getattr(step, "feature_names_in_", names)
        for j, known in enumerate(step.categories_):
            if unknown := set(cells_of(table, j)) - {None, *known.tolist()}:
                yield j if names is None else names[j], sorted(unknown, key=str)
    elif isinstance(step, ColumnTransformer):
        for _, part, wanted in step.transformers_:
            if _encodes(part) and np.size(wanted):
                yield from _in_step(part, *_selected(step, X, wanted))
    elif (columns := _by_column(step)) and is_table(X):
        table = nw.from_native(X, eager_only=True)
        for name, part in columns.items():
            if isinstance(part, _ENCODERS) and name in table.columns:
                # Its cleaning turns what is not a number into text.
                known = {*map(str, part.categories_[0].tolist()), "None"}
                seen = set(map(str, cells_of(table, table.columns.index(name))))
                if unknown := seen - known:
                    yield name, sorted(unknown)
    elif isinstance(step, FeatureUnion):
        for part in _parts(step):
            yield from _in_step(part, X, names)
    else:
        yield from _in_steps(_parts(step), X, names)


def _selected(step: Any, X: Any, wanted: Any) -> tuple[Any, list[Any]]:
    """Return the columns that a part of a ColumnTransformer takes, and their names."""
    names = list(getattr(step, "feature_names_in_", range(step.n_features_in_)))
    if isinstance(wanted, slice):
        start, stop = wanted.start, wanted.stop
        start = names.index(start) if isinstance(start, str) else start
        stop = names.index(stop) + 1 if isinstance(stop, str) else stop
        wanted = range(len(names))[start : stop : wanted.step]
    wanted = np.atleast_1d(wanted)
    if wanted.dtype.kind in "biu":
        places = np.arange(len(names))[wanted].tolist()
    else:
        places = [names.index(name) for name in wanted.tolist()]
    chosen = [names[j] for j in places]
    if not is_table(X):
        return arranged(X, None)[:, places], chosen
    table = nw.from_native(X, eager_only=True)
    part = table.select(chosen) if isinstance(chosen[0], str) else table[:, places]
    return part.to_native(), chosen


def _parts(step: Any) -> list[Any]:
    if isinstance(step, FrozenEstimator):
        return [step.estimator]
    if isinstance(step, ColumnTransformer):
        named = step.transformers_
    elif isinstance(step, Pipeline | FeatureUnion):
        named = step.steps if isinstance(step, Pipeline) else step.transformer_list
    else:
        return []
    return [part for _, part, *_ in named if not isinstance(part, str | None)]


def _by_column(step: Any) -> dict[str, Any]:
    """Return the transformer of each column, if this is skrub's TableVectorizer."""
    parts = getattr(step, "transformers_", None)
    return parts if isinstance(parts, dict) else {}


def _encodes(step: Any) -> bool:
    parts = [*_parts(step), *_by_column(step).values()]
    return isinstance(step, _ENCODERS) or any(map(_encodes, parts))
