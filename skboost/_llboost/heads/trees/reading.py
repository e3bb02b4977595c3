"""The user's rows as the table that added trees read. Pickles name these classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.data.samples import count_rows
from skboost._llboost.heads.table import Columns
from skboost._llboost.solvers.trees.tree import AddedTrees

# The table is dense, so of sparse rows it takes no more columns than this.
MAX_SPARSE_COLUMNS = 1000
# What stands for infinity. It leaves room for a threshold above it.
LARGEST = 3e38


@dataclass(frozen=True, repr=False)
class TableReader:
    """Takes the ``used`` columns, and reads a gap in one of ``zero_gaps`` as 0."""

    columns: Columns
    used: HostArray
    zero_gaps: tuple[int, ...] = ()

    @property
    def categorical(self) -> HostArray:
        """Mark the table's columns that hold the codes of categories."""
        return np.isin(self.used, list(self.columns.categories))

    def __call__(self, inputs: Any) -> HostArray:
        """Return the table of rows as the model's last step takes them."""
        n_rows = count_rows(inputs)
        table = np.empty((n_rows, len(self.used)), np.float32, order="F")
        for block in block_slices(len(self.used), n_rows):
            cells = self.columns(inputs, self.used[block])
            cells[np.isnan(cells) & np.isin(self.used[block], self.zero_gaps)] = 0
            table[:, block] = np.clip(cells, -LARGEST, LARGEST)
        return table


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
        return self.trees.changes(self.reader(inputs), self.n_outputs).T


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
