"""A box's cuts as conditions on the columns that the user knows."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.samples import count_rows, take_rows
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.objectives import Layout
from skboost._llboost.heads.scores import ScoredModel
from skboost._llboost.heads.table import Columns
from skboost._llboost.heads.trees.reading import TableReader
from skboost._llboost.heads.trees.rules import Condition
from skboost._llboost.solvers.trees.problem import spread_out
from skboost._llboost.solvers.trees.tree import Box, Cut

# With fewer distinct values, two columns may lie on a line by chance.
MIN_VALUES = 3


class Wording:
    """Names columns, and sees through a Pipeline's scalers and one-hot encoders.

    That is done by comparing the user's rows ``X`` with what the trees read of them.
    """

    def __init__(self, scored: ScoredModel, reader: TableReader, X: Any) -> None:
        self._scored, self._reader, self._X = scored, reader, X
        self._steps = wrappers.all_transformers(scored.model)

    def conditions(self, box: Box) -> tuple[Condition, ...]:
        """Return a box's conditions, with those on one column side by side."""
        ordered = sorted(box, key=lambda pair: (pair[0].column, not pair[1]))
        return tuple(self._condition(cut, right) for cut, right in ordered)

    def _condition(self, cut: Cut, right: bool) -> Condition:
        column = int(self._reader.used[cut.column])
        name, gaps = self._names[column], cut.gap_right == right
        if cut.categories:
            values = self._reader.columns.categories[column]
            listed = tuple(values[code] for code in cut.categories)
            return Condition(name, "in" if right else "not in", listed, gaps)
        if cut.threshold == math.inf:
            return Condition(name, "is" if right else "is not", None, gaps)
        if column in self._reader.zero_gaps:
            gaps = (cut.threshold < 0) == right
        plain = Condition(name, ">" if right else "<=", _short(cut.threshold), gaps)
        return (self._steps and self._in_users_terms(plain, cut, right)) or plain

    def _in_users_terms(
        self, plain: Condition, cut: Cut, right: bool
    ) -> Condition | None:
        """Find the user's column that this one scales, or of which it is a flag."""
        if self._raw is None:
            return None
        columns, raw, table = self._raw
        seen = table[:, cut.column].astype(np.float64)
        passes = cut.goes_right(table[:, cut.column]) == right
        names = columns.names or [f"x{j}" for j in range(columns.n_columns)]
        # A step's name for a column holds that of its source, which settles ties.
        for j in sorted(range(len(names)), key=lambda j: names[j] not in plain.column):
            known = ~np.isnan(raw[:, j])
            gaps = bool(passes[~known].any())
            if j in columns.categories:
                for flagged, operator in (passes, "in"), (~passes, "not in"):
                    codes = np.unique(raw[known & flagged, j])
                    alone = len(codes) == 1 and flagged[raw[:, j] == codes[0]].all()
                    value = alone and columns.categories[j][int(codes[0])]
                    if alone and plain.column.endswith(f"{names[j]}_{value}"):
                        return Condition(names[j], operator, (value,), gaps)
            elif line := _line(seen[known], raw[known, j], names[j] in plain.column):
                value = float(f"{line[0] * cut.threshold + line[1]:.6g}")
                return replace(plain, column=names[j], value=value, or_missing=gaps)
        return None

    @cached_property
    def _names(self) -> list[str]:
        """The names of the last step's columns."""
        columns = self._reader.columns
        if columns.names is None and self._steps:
            with suppress(AttributeError, ValueError):  # not every step names columns
                names: Any = None
                for step in self._steps:
                    names = step.get_feature_names_out(names)
                return list(map(str, names))
        return list(columns.names or (f"x{j}" for j in range(columns.n_columns)))

    @cached_property
    def _raw(self) -> tuple[Columns, HostArray, HostArray] | None:
        """Some of the user's rows, if they have columns, and their table."""
        if sparse.issparse(self._X) or len(getattr(self._X, "shape", ())) != 2:
            return None
        X = take_rows(self._X, spread_out(count_rows(self._X)))
        try:
            columns = Columns.fit(Layout(), X)
        except TypeError:  # its cells are lists or the like
            return None
        return columns, columns(X), self._reader(self._scored.inputs(X))


def _line(seen: HostArray, raw: HostArray, named: bool) -> tuple[float, float] | None:
    """Return the slope and offset that turn one column into the other, if it rises."""
    if len(np.unique(seen)) < MIN_VALUES - named or not np.isfinite(seen + raw).all():
        return None
    slope = np.ptp(raw) / np.ptp(seen)
    offset = np.mean(raw - slope * seen)
    exact = np.abs(slope * seen + offset - raw).max() < 1e-5 * np.ptp(raw)
    return (slope, offset) if exact else None


def _short(threshold: float) -> float:
    """Return the number of fewest digits that is this float32."""
    return float(str(np.float32(threshold)))
