"""A box around one row: a few cuts that hold it, with room to spare, and no other."""

import math

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.solvers.trees.problem import spread_out
from skboost._llboost.solvers.trees.tree import Box, Cut

# The room that is wanted around the row, in standard deviations of a column.
ROOM = 0.3


class Boxes:
    """Draws boxes among the rows of a table."""

    def __init__(self, table: HostArray, categorical: HostArray) -> None:
        self._table, self._categorical = table, categorical
        self._sample = table[spread_out(len(table))].astype(np.float64)
        spreads = np.ma.masked_invalid(self._sample).std(axis=0).filled(0)
        self._room = ROOM * np.where(spreads > 0, spreads, 1.0)

    def around(self, row: HostArray) -> Box:
        """Return a box that holds no row of the table but copies of this one."""
        inside, cuts = np.arange(len(self._table)), {}
        while len(inside):
            found = self._best_cut(row, self._table[inside[spread_out(len(inside))]])
            if found is None:  # those were all copies of the row
                rows = self._table[inside]
                same = ((rows == row) | (np.isnan(rows) & np.isnan(row))).all(axis=1)
                if same.all():
                    break
                inside = inside[~same]
                continue
            cut, right = found
            # A second cut on the same side is the tighter one.
            cuts[cut.column, right, cut.categories] = found
            inside = inside[cut.goes_right(self._table[:, cut.column][inside]) == right]
        return tuple(cuts.values())

    def _best_cut(self, row: HostArray, others: HostArray) -> tuple[Cut, bool] | None:
        """Maximise the rows cut off, times the square of the room that is left."""
        gaps, no_value = np.isnan(others), np.isnan(row)
        offsets = np.clip((others - row.astype(np.float64)) / self._room, -1, 1)
        # Gaps go out with any cut, and so count as the farthest on either side.
        sides = np.sort(np.nan_to_num([offsets, -offsets], nan=1.0), axis=1)
        worth = np.maximum(sides, 0) ** 2 * np.arange(len(others), 0, -1)[:, None]
        unlike = np.where(no_value, ~gaps, others != row).sum(axis=0)
        whole = self._categorical | no_value
        best = np.where(whole, unlike, worth.max(axis=(0, 1)))
        if not best.any():
            return None

        column = int(best.argmax())
        value, values = float(row[column]), others[:, column][~gaps[:, column]]
        if self._categorical[column]:
            codes = np.unique(values) if no_value[column] else [value]
            return Cut(column, categories=tuple(map(int, codes))), not no_value[column]
        if no_value[column]:
            return Cut(column, math.inf, gap_right=True), True
        below, rank = divmod(int(worth[:, :, column].argmax()), len(others))
        sign, least = -1 if below else 1, sides[below, rank, column]
        known = np.r_[values, self._sample[:, column]]
        beyond = known[sign * (known - value) / self._room[column] >= least]
        if not len(beyond):
            return Cut(column, math.inf, gap_right=True), False
        threshold = _round_between(value, beyond.max() if below else beyond.min())
        return Cut(column, threshold, gap_right=not below), bool(below)


def _round_between(own: float, other: float) -> float:
    """Return a float32 of few digits that parts two values, and is nearer the other."""
    low, high = sorted((own, other))
    middle, coarsest = (own + other) / 2, -math.ceil(math.log10(high - low))
    for digits in range(coarsest, coarsest + 3):
        away = math.ceil if other > own else math.floor
        threshold = float(np.float32(away(middle * 10.0**digits) / 10.0**digits))
        if low < threshold < high:
            return threshold
    return float(low)
