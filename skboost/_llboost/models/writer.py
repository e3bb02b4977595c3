"""How added trees read a model's rows, and the base class of the libraries' writers.

The trees must not tell apart what the model's own format cannot, such as 0 and a
missing value. So the writer makes the ``TableReader``, before any tree is grown.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from skboost._llboost.core.objectives import Layout, Objective
from skboost._llboost.models.catboost import safe_copy
from skboost._llboost.models.columns import ColumnReader, likely_meant
from skboost._llboost.models.tree import AddedTrees, Cut, Tree
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import count_rows

# What stands for infinity. It leaves room in float32 for a window around it.
LARGEST_VALUE = 2e38


@dataclass(frozen=True, repr=False)
class TableReader:
    """Reads the ``used`` columns of a last step's rows, as added trees see them.

    Attributes
    ----------
    fills : dict
        For some columns, the number that the model does not tell from a missing value.
        Both are read as that number.
    ordered : tuple of int
        The columns of categories whose codes are compared with thresholds.
    dtype : type
        The precision in which the returned model compares values with thresholds.
    """

    columns: ColumnReader
    used: HostArray
    fills: dict[int, float]
    ordered: tuple[int, ...] = ()
    dtype: type = np.float64

    @property
    def categorical(self) -> HostArray:
        """Mark the table's columns that are cut by sets of categories."""
        return np.isin(self.used, list(self.columns.categories.keys() - self.ordered))

    def __call__(self, inputs: Any, dtype: type = np.float32) -> HostArray:
        """Return the table of rows as the model's last step takes them."""
        n_rows = count_rows(inputs)
        table: HostArray = np.empty((n_rows, len(self.used)), dtype, order="F")
        for block in block_slices(len(self.used), n_rows):
            cells = self.columns(inputs, self.used[block])
            table[:, block] = self._filled(cells, self.used[block])
        return table

    def column(self, place: int, values: HostArray) -> HostArray:
        """Return one column of the table, for these values of the last step's."""
        j = int(self.used[place])
        if j in self.columns.categories:
            return self.columns.codes(j, values.tolist()).astype(self.dtype)
        cells = values.astype(np.float64)[:, None]
        return self._filled(cells, self.used[[place]])[:, 0].astype(self.dtype)

    def _filled(self, cells: HostArray, columns: HostArray) -> HostArray:
        if self.fills:
            fills = [self.fills.get(j, np.nan) for j in columns.tolist()]
            np.copyto(cells, fills, where=np.isnan(cells))
        return np.clip(cells, -LARGEST_VALUE, LARGEST_VALUE, out=cells)


@dataclass(frozen=True, repr=False)
class TreeCorrection(MigratesOnLoad):
    """Added trees, as the correction of a model that cannot hold them itself."""

    reader: TableReader
    trees: AddedTrees
    n_outputs: int

    def __repr__(self) -> str:
        return f"TreeCorrection(n_trees={len(self.trees.rounds)})"

    def __call__(self, inputs: Any) -> HostArray:
        """Return the correction of each row: (n_rows, n_outputs)."""
        table = self.reader(inputs, self.reader.dtype)
        return self.trees.changes(table, self.n_outputs).T


class Writer:
    """Says how added trees read the rows of a model's ``last`` layer.

    This base class serves any model, and the trees then stand beside it. A library's
    subclass ``is_native``: it writes them into a copy of the model.
    """

    is_native = False
    #: The number of scores a row, which a native writer reads from the model.
    n_outputs: int
    #: Whether the model's stored lists of categories can grow.
    learns_categories: ClassVar[bool] = True

    #: The most cuts that a box should have, if each one makes the file much larger.
    max_cuts: float = math.inf
    #: The precision in which the added trees will compare values with thresholds.
    dtype: ClassVar[type] = np.float64

    def __init__(self, last: Any, objective: Objective) -> None:
        self.last, self.objective = last, objective

    def names(self) -> tuple[str, ...] | None:
        """Return the names of the model's columns, if it has any."""
        return self.objective.layout.names

    def layout(self) -> Layout:
        """Return how the added trees will read their columns."""
        return replace(self.objective.layout, float32=self.dtype is np.float32)

    def reader(self, columns: ColumnReader, is_sparse: bool) -> TableReader:
        """Return a reader of all columns, which tells apart what the model can."""
        layout, used = columns.layout, np.arange(columns.n_columns)
        absent = 0.0 if is_sparse and layout.absent_is_missing else math.nan
        same = absent, layout.missing, layout.missing_as
        fill = next((value for value in same if not math.isnan(value)), None)
        numeric = set(used.tolist()) - set(columns.categories)
        fills = {} if fill is None else dict.fromkeys(numeric, fill)
        return TableReader(columns, used, fills, dtype=self.dtype)

    def add_categories(
        self, reader: TableReader, j: int, values: Sequence[Any]
    ) -> None:
        """Give a reader the values that a rule lists, where the model can take them."""
        columns, layout = reader.columns, reader.columns.layout
        if j not in columns.categories:
            if layout.categorical is not None or all(
                isinstance(v, Real) for v in values
            ):
                return
            columns.categories[j], columns.n_own[j] = (), 0
        known = columns.categories[j]
        values = list(map(str, values)) if layout.as_text else values
        for value in values:
            if value not in known and (
                meant := likely_meant(value, known[: columns.n_own[j]])
            ):
                raise ValueError(
                    f"The model has the category {meant[0]!r}, and not {value!r}."
                )
        if layout.takes_codes and not columns.n_own[j]:
            values = [v for v in values if isinstance(v, int) and v >= 0]
        if not columns.n_own[j] or (self.learns_categories and j not in reader.ordered):
            columns.categories[j] = tuple(dict.fromkeys((*known, *values)))

    def with_trees(
        self, step: AddedTrees, reader: TableReader, plain: Callable[[], Any]
    ) -> Any:
        """Return a copy of the last layer with the trees, in it or beside it.

        ``plain`` returns that layer with no correction yet, for trees beside it.
        """
        if not any(step.trees()):
            return self.copy_of_last()
        step, reader = _with_only_what_is_cut(step, reader)
        if self.is_native and (written := self.write(step, reader)) is not None:
            return written
        corrected = safe_copy(plain())
        corrected.correction = self.correction(step, reader)
        return corrected

    def correction(self, step: AddedTrees, reader: TableReader) -> Any:
        """Return the trees in the form in which they stand beside the model."""
        return TreeCorrection(reader, step, self.n_outputs)

    def copy_of_last(self) -> Any:
        """Return a copy of the model's last step."""
        return safe_copy(self.last)

    def other_reading(self, last: Any, rows: Callable[[], Any]) -> HostArray | None:
        """Return the scores that a model's file can also give, if it has two sets."""
        return None

    def write(self, step: AddedTrees, reader: TableReader) -> Any:
        """Return a copy of the last layer with the trees, or None if they don't fit."""
        raise NotImplementedError

    def _in_own_terms(self, step: AddedTrees, reader: TableReader) -> list[list[Tree]]:
        """Return each output's trees with the model's own columns and codes."""
        # A library's code of a category is its place in the model, or else itself.
        codes: dict[int, Any] = {
            j: range(len(values)) if reader.columns.n_own[j] else values
            for j, values in reader.columns.categories.items()
        }

        def translated(cut: Cut) -> Cut:
            column = int(reader.used[cut.column])
            listed = tuple(int(codes[column][index]) for index in cut.categories)
            if (fill := reader.fills.get(column)) is not None:
                right = cut.goes_right(np.array([fill], self.dtype)).item()
                cut = replace(cut, missing_right=right)
            return replace(cut, column=column, categories=listed)

        return step.with_cuts(translated).by_output(self.n_outputs)

    def _refuse(self, mode: str, reason: str) -> ValueError:
        return ValueError(
            f"Trees cannot be added to a model with {mode}: {reason}. Give "
            "kernel='laplacian', which patches any model."
        )


def _with_only_what_is_cut(
    step: AddedTrees, reader: TableReader
) -> tuple[AddedTrees, TableReader]:
    """Keep the columns that are cut, and of categories the model's own and those cut.

    The others are values of the user's rows, which the returned model must not hold.
    """
    columns, used = reader.columns, reader.used.tolist()
    kept = {j: set(range(n)) for j, n in columns.n_own.items()}
    for cut in step.cuts():
        kept.get(used[cut.column], set()).update(cut.categories)
    codes = {j: {old: new for new, old in enumerate(sorted(kept[j]))} for j in kept}
    places = {
        old: new for new, old in enumerate(sorted({c.column for c in step.cuts()}))
    }

    def recoded(cut: Cut) -> Cut:
        listed = (codes[used[cut.column]][code] for code in cut.categories)
        return Cut(places[cut.column], cut.threshold, cut.missing_right, tuple(listed))

    values = {j: tuple(columns.categories[j][old] for old in codes[j]) for j in codes}
    columns = replace(columns, categories=values)
    return step.with_cuts(recoded), replace(
        reader, columns=columns, used=reader.used[list(places)]
    )
