"""Categories as users hold them, and those that a model does not know."""

from typing import Any

import narwhals.stable.v2 as nw

from skboost._llboost.heads import objectives, wrappers
from skboost._llboost.heads.corrected import original_of
from skboost._llboost.heads.origins import trace_columns
from skboost._llboost.heads.table import arranged, cells_of, own_categories
from skboost._llboost.subspace.sources import column_names, is_table
from skboost._warnings import warn

MAX_SHOWN = 3


def as_booster_takes(model: Any, X: Any, *, thorough: bool = False) -> Any:
    """Return a table with the category types that XGBoost or LightGBM insist on.

    So columns of text, as ``read_csv`` gives them, work if the model has stored its
    categories. Reading those is slow, so unless ``thorough`` a table whose types look
    right is passed on unchecked. So are any other rows, and those of any other model.
    """
    library = objectives.library_of(model)
    if library not in ("xgboost", "lightgbm") or not is_table(X):
        return X
    n_lists = objectives.check_table(model, column_names(X))
    if not (n_lists and nw.dependencies.is_pandas_dataframe(X)):
        return X
    if not thorough and sum(kind == "category" for kind in X.dtypes) >= n_lists:
        return X
    layout = objectives.read(model).layout
    if not layout.categories:
        return X
    X = X.astype({c: "category" for c, kind in X.dtypes.items() if kind.kind == "O"})
    for j, known in own_categories(layout, [arranged(X, None)]).items():
        name, column = X.columns[j], X.iloc[:, j]
        unknown = list(set(column.dropna()) - set(known))
        if column.dtype != "category" and not (unknown and library == "xgboost"):
            column = column.astype("category")  # unless those numbers are codes
        if column.dtype == "category" and not unknown:
            column = column.cat.set_categories(known)
        elif column.dtype == "category" and library == "xgboost":
            raise ValueError(
                f"Column {name!r} has {_listed(unknown)}, which XGBoost refuses, for "
                f"it knows only {_listed(list(known))}. Correct those values, or set "
                "them to missing."
            )
        X[name] = column
    return X


def check_new_categories(model: Any, protected: Any, new: Any) -> None:
    """Raise for what looks like a typing error in a category of the new rows.

    Also warn of any category that a Pipeline's encoder cannot tell from other unknown
    ones, for a patch cannot either.
    """
    if not (is_table(new) or len(getattr(new, "shape", ())) == 2) or hasattr(
        new, "nnz"
    ):
        return
    steps = wrappers.all_transformers(model)
    names = getattr(steps[0], "feature_names_in_", None) if steps else None
    names = None if names is None else tuple(names)
    table, encoded = arranged(new, names), {}
    for origin in trace_columns(steps, table.shape[1], None):
        if origin.categories:
            encoded[min(origin.sources)] = origin.categories
    known = encoded
    if is_table(new) and not steps:
        layout = objectives.read(original_of(wrappers.all_layers(model)[-1])).layout
        known = own_categories(layout, [table])

    lumped = []
    for j, values in known.items():
        name = (names or column_names(new) or range(table.shape[1]))[j]
        unknown = list(set(cells_of(table, j)) - {None, *values})
        plain = {_plain(value): value for value in values if isinstance(value, str)}
        for value in unknown:
            if (meant := plain.get(_plain(value))) and value not in cells_of(
                arranged(protected, names), j
            ):
                raise ValueError(
                    f"A new row has {value!r} in column {name!r}, which the model does "
                    f"not take for its category {meant!r}. Correct it, or if it is a "
                    "category of its own, give it a name that differs by more."
                )
        if unknown and j in encoded:
            lumped.append(f"{_listed(unknown)} in column {name!r}")
    if lumped:
        warn(
            "The Pipeline's encoder does not know some categories of the new rows: "
            f"{'; '.join(lumped)}. It gives all unknown values the same features, so "
            "what the patch learns for them applies to every such value, typos too."
        )


def _plain(value: Any) -> str:
    return str(value).strip().casefold()


def _listed(values: list[Any]) -> str:
    shown = ", ".join(map(repr, sorted(values, key=str)[:MAX_SHOWN]))
    return shown + " and others" * (len(values) > MAX_SHOWN)
