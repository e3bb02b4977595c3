"""Keeping the user's rows out of an estimator's ``repr``, HTML and pickle."""

import re
import sys
from dataclasses import dataclass
from typing import Any, Self

from skboost._llboost.data.samples import count_rows
from skboost._llboost.feature_subspace import FeatureSubspace

#: The parameters that hold rows.
ROW_PARAMETERS = "protect", "holdout"


@dataclass(frozen=True, repr=False)
class Omitted:
    """Stands where some rows were, and keeps only their type and shape."""

    description: str

    @classmethod
    def of(cls, rows: Any) -> Self | None:
        """Describe rows, or their summary."""
        if rows is None or isinstance(rows, cls):
            return rows
        if isinstance(rows, FeatureSubspace):
            return cls(repr(rows))
        shape = getattr(rows, "shape", None)
        if shape is None and hasattr(rows, "__len__") and len(rows):
            shape = (count_rows(rows),)
        return cls(f"<{type(rows).__name__} of shape {tuple(shape or ())}>")

    def __repr__(self) -> str:
        return self.description


def without_rows(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return parameters, or an estimator's state, with its rows omitted."""
    return parameters | {name: Omitted.of(parameters[name]) for name in ROW_PARAMETERS}


def is_for_display() -> bool:
    """Tell whether the calling ``get_params`` was called to print an estimator.

    scikit-learn prints an estimator inside a Pipeline or a search without asking its
    ``__repr__``, while ``clone`` needs the very objects. Only the caller tells the two
    apart.
    """
    caller = sys._getframe(2)
    place = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"
    return bool(re.match(r"sklearn\..*(pprint|html)", place))


def check_rows_given(parameters: dict[str, Any]) -> None:
    """Raise if a pickle has left out rows that a fit needs."""
    if lost := [n for n in ROW_PARAMETERS if isinstance(parameters[n], Omitted)]:
        raise ValueError(
            "The pickle of a fitted estimator holds no rows. Give them again before "
            f"you fit: set_params({', '.join(f'{name}=...' for name in lost)})."
        )
