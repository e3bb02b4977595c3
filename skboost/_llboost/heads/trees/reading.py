"""The user's rows as the table that added trees read. Pickles name these classes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.data.samples import count_rows
from skboost._llboost.heads.table import Columns
from skboost._llboost.solvers.trees.tree import AddedTrees, Cut

# The table is dense, so of sparse rows it takes no more columns than this.
MAX_SPARSE_COLUMNS = 1000
# What stands for infinity. It leaves room for a threshold above it.
LARGEST = 3e38


@dataclass(frozen=True, repr=False)
class TableReader:
    """Reads the ``used`` columns of a last step's rows, as added trees see them.

    Attributes
    ----------
    fills : dict or None
        For some columns, the number that the model does not tell from a missing value.
        Both are read as that number.
    ordered : tuple of int
        The columns of categories whose codes are compared with thresholds.
    dtype : type
        The precision in which the returned model compares values with thresholds.
    """

    columns: Columns
    used: HostArray
    fills: dict[int, float] | None = None
    ordered: tuple[int, ...] = ()
    dtype: type = np.float32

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
        return np.clip(cells, -LARGEST, LARGEST, out=cells)


@dataclass(frozen=True, repr=False)
class TreeCorrection:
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


def without_unused_categories(
    step: AddedTrees, reader: TableReader
) -> tuple[AddedTrees, TableReader]:
    """Keep only the model's own categories, and those that a cut lists.

    The others are values of the user's rows, which the returned model must not hold.
    """
    columns, used = reader.columns, reader.used.tolist()
    kept = {j: set(range(n)) for j, n in columns.n_own.items()}
    for cut in (c for r in step.rounds for t in r.trees for c in t.cuts if c):
        kept.get(used[cut.column], set()).update(cut.categories)
    codes = {j: {old: new for new, old in enumerate(sorted(kept[j]))} for j in kept}

    def recoded(cut: Cut) -> Cut:
        listed = (codes[used[cut.column]][code] for code in cut.categories)
        return replace(cut, categories=tuple(listed))

    values = {j: tuple(columns.categories[j][old] for old in codes[j]) for j in codes}
    reader = replace(reader, columns=replace(columns, categories=values))
    return step.with_cuts(recoded), reader


def choose_columns(
    free: HostArray, protected: Any, new: Any, fixed: HostArray
) -> HostArray:
    """Return the free columns, or of wide sparse rows those that are filled the most.

    Cells of the ``fixed`` new rows count first, and those of protected rows last.
    """
    if not sparse.issparse(new) or len(free) <= MAX_SPARSE_COLUMNS:
        return free
    old, rows = sparse.csr_array(protected), sparse.csr_array(new)
    counts = [
        np.bincount(each.indices, minlength=rows.shape[1])[free]
        for each in (old, rows, rows[fixed])
    ]
    return np.sort(free[np.lexsort(counts)[-MAX_SPARSE_COLUMNS:]])
