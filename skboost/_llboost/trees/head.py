"""The head whose step is some added trees.

It reads the user's rows as a table, hands a step to the library's writer, and words
each box as a rule.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.core.head import HeadRows, ProtectedRows, Sample, Settings
from skboost._llboost.models.columns import ColumnReader
from skboost._llboost.models.libraries import library_scores, writer_for
from skboost._llboost.models.scores import ScoredHead
from skboost._llboost.models.tree import AddedTrees, Cut
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.models.writer import TableReader, TreeCorrection
from skboost._llboost.trees.boosting import MAX_SAMPLE
from skboost._llboost.trees.rules import Rule, Rules
from skboost._llboost.trees.wording import Wording
from skboost._utils.backend import HostArray, cpu_backend
from skboost._utils.containers import evenly_spaced, precision_of, take_rows

# The table is dense, so of sparse rows it takes no more columns than this.
MAX_SPARSE_COLUMNS = 1000


class TreesHead(ScoredHead):
    """A step is ``AddedTrees``, and each ``matrix`` begins with their table."""

    def __init__(self, model: Any, protected: Sample, new: Sample) -> None:
        super().__init__(model, new.X, protected.X)
        self._writer = writer_for(self.unwrapped.last)(
            self.unwrapped.last, self.objective, self.n_outputs
        )
        inputs = [self.unwrapped.transform(each.X) for each in (protected, new)]
        columns = ColumnReader.fit(self._writer.layout(), *inputs)
        columns.check_any_free()
        used = choose_columns(columns.free, inputs[0], inputs[1], new.marks("must_fix"))
        n_bytes = 12 * len(used) * (len(protected) + len(new))
        cpu_backend(0).require_memory(
            "Adding trees on these rows", n_bytes, "Protect fewer rows."
        )
        self.reader = self._writer.reader(columns, used, sparse.issparse(inputs[1]))
        self.wording = Wording(self.unwrapped.steps, self.reader, protected.X, new.X)
        self.protected = ProtectedRows(protected, protected.X, self.reader(inputs[0]))
        self.new = self.read(new)

        scores = self.new.matrix[:, len(used) :]
        if not np.isfinite(scores).all():
            raise ValueError("The model's scores for the new rows are not all finite.")
        self.scale = float(scores.std()) or 1.0
        some = take_rows(protected.X, evenly_spaced(len(protected), MAX_SAMPLE)), new.X
        outputs = (next(self.outputs(model, X)).scores for X in some)
        self.terms = max(float(np.abs(each).max()) for each in outputs)
        if self.objective.library == "xgboost":
            self.precision = precision_of(np.float32)

    @classmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        return cls(model, protected, new)

    def table(self, matrix: HostArray) -> HostArray:
        """Return what the trees read of some rows' matrix."""
        return np.asfortranarray(matrix[:, : len(self.reader.used)], np.float32)

    def points(self, rows: HeadRows) -> HostArray:
        return np.clip(self.table(rows.matrix), -1e30, 1e30)

    def read(self, sample: Sample) -> HeadRows:
        table = self.reader(self.unwrapped.transform(sample.X))
        # Rows that differ in columns that no tree reads must not pass for copies.
        matrix = np.hstack([table, self.old_scores(sample.X).T])
        return HeadRows(sample, sample.X, matrix)

    def old_scores(self, X: Any) -> HostArray:
        if (
            self.objective.library == "xgboost"
            and self.classes is None
            and self._writer.is_native
        ):
            # Since 3.4, predict sorts each row's quantiles, after the trees are summed.
            return library_scores(self.unwrapped.last, self.unwrapped.transform(X)).T
        return super().old_scores(X)

    def scores(self, rows: HeadRows, step: AddedTrees | None = None) -> HostArray:
        scores = rows.matrix[:, len(self.reader.used) :].T
        if not len(scores):  # the protected rows', which kept outputs never ask for
            scores = self.old_scores(rows.X)
        if step is None:
            return scores
        return scores + step.changes(self.table(rows.matrix), self.n_outputs)

    def scored(self, step: AddedTrees | None) -> Any:
        trees = TreeCorrection(self.reader, step or AddedTrees(), self.n_outputs)
        return self.corrected(trees)

    def patched(self, step: AddedTrees | None) -> Any:
        if step is None or not step.rounds:
            return self.unwrapped.around(self._writer.copy_of_last())
        step, reader = without_unused_categories(step, self.reader)
        if self._writer.is_native:
            return self.unwrapped.around(self._writer.write(step, reader))
        return self.corrected(TreeCorrection(reader, step, self.n_outputs), own=True)

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        last = unwrap(model).last
        return self._writer.other_reading(last, partial(self.unwrapped.transform, X))

    def attributes(self, step: AddedTrees | None) -> dict[str, Any]:
        step = step or AddedTrees()
        return {
            "perturbation_": step.leaf_values(),
            "n_trees_": len(step.rounds),
            "rules_": self._rules(step),
        }

    def _rules(self, step: AddedTrees) -> Rules:
        """Return a rule for each row of ``must_fix``, and for any other box."""
        sample, boxes = (
            self.new.sample,
            {r.row: r for r in step.rounds if r.row is not None},
        )
        must_fix = sample.marks("must_fix")
        fixed = np.flatnonzero(must_fix | sample.marks("stay_right"))
        worded = self.wording.conditions([each.box for each in boxes.values()])
        conditions, rules = dict(zip(boxes, worded, strict=True)), Rules()
        names = range(self.n_outputs) if self.classes is None else self.classes.tolist()
        for row, position in enumerate(sample.places(fixed).tolist()):
            if box := boxes.get(row):
                change = {names[t.output]: float(t.values.sum()) for t in box.trees}
                moved = {name: value for name, value in change.items() if value}
                total = moved if self.n_outputs > 1 else sum(moved.values())
                rules.append(Rule(position, conditions[row], total))
            elif must_fix[fixed[row]]:
                rules.append(Rule(position, (), 0.0))
        return rules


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
