"""Any model as a head: its scores stay, and trees are added to them."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, cpu_backend
from skboost._llboost.arrays.rows import precision_of
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.data.samples import Sample, take_rows
from skboost._llboost.data.settings import Settings
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.base import Head, HeadRows, ProtectedRows
from skboost._llboost.heads.scores import ScoredModel
from skboost._llboost.heads.table import Columns
from skboost._llboost.heads.trees.reading import (
    TreeCorrection,
    choose_columns,
    without_unused_categories,
)
from skboost._llboost.heads.trees.rules import Rule, Rules
from skboost._llboost.heads.trees.wording import Wording
from skboost._llboost.heads.trees.writers import writer_for
from skboost._llboost.links.base import Link
from skboost._llboost.solvers.trees.problem import spread_out
from skboost._llboost.solvers.trees.tree import AddedTrees


class TreesHead(Head):
    """A step is ``AddedTrees``, and each ``matrix`` begins with their table."""

    takes_raw_rows = always_has_room = True
    refuses: ClassVar = {
        "kernel": "trees=True and kernel are two ways to patch a model. Give one.",
        "length_scale": "length_scale belongs to a kernel. Give one, or leave it out.",
        "rank": "Added trees hold no directions, so they take no rank. To let the "
        "protected outputs move, give max_drift, or preserve='labels'.",
        "FeatureSubspace": "Added trees need the protected rows themselves, and not a "
        "FeatureSubspace. Give the rows as protect.",
        "new_classes='add'": "Added trees cannot give a model a new class. Train it "
        "again with that class, or leave those rows out.",
    }

    def __init__(self, model: Any, protected: Sample, new: Sample) -> None:
        self.model, self._scored = model, ScoredModel(model, new.X, protected.X)
        scored, self._writer = self._scored, writer_for(self._scored)
        self.classes, self.n_outputs = scored.classes, scored.n_outputs
        self.response, self.objective = scored.response, scored.objective

        inputs = scored.inputs(protected.X), scored.inputs(new.X)
        columns = Columns.fit(self._writer.layout(), *inputs)
        columns.check_any_free()
        used = choose_columns(columns.free, *inputs, new.marks("must_fix"))
        n_bytes = 12 * len(used) * (len(protected) + len(new))
        cpu_backend(0).require_memory(
            "Adding trees on these rows", n_bytes, "Protect fewer rows."
        )
        self.reader = self._writer.reader(columns, used, sparse.issparse(inputs[1]))
        steps = wrappers.all_transformers(model)
        self.wording = Wording(steps, self.reader, protected.X, new.X)
        self.protected = ProtectedRows(protected, protected.X, self.reader(inputs[0]))
        self.new = self.read(new)

        scores = self.new.matrix[:, len(used) :]
        if not np.isfinite(scores).all():
            raise ValueError("The model's scores for the new rows are not all finite.")
        self.scale = float(scores.std()) or 1.0
        some = take_rows(protected.X, spread_out(len(protected))), new.X
        outputs = (next(self.outputs(model, X)).scores for X in some)
        self.terms = max(float(np.abs(each).max()) for each in outputs)
        single = scored.objective.library == "xgboost"
        self.precision = precision_of(np.float32) if single else scored.precision

    @classmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        return cls(model, protected, new)

    def table(self, matrix: HostArray) -> HostArray:
        """Return what the trees read of some rows' matrix."""
        return np.asfortranarray(matrix[:, : len(self.reader.used)], np.float32)

    def points(self, rows: HeadRows) -> HostArray:
        return np.clip(self.table(rows.matrix), -1e30, 1e30)

    def read(self, sample: Sample) -> HeadRows:
        table = self.reader(self._scored.inputs(sample.X))
        # Rows that differ in columns that no tree reads must not pass for copies.
        matrix = np.hstack([table, self._writer.scores(sample.X).T])
        return HeadRows(sample, sample.X, matrix)

    def encode(self, y: HostArray) -> HostArray:
        return self._scored.encode(y)

    def scores(self, rows: HeadRows, step: AddedTrees | None = None) -> HostArray:
        scores = rows.matrix[:, len(self.reader.used) :].T
        if not len(scores):  # the protected rows', which kept outputs never ask for
            scores = self._writer.scores(rows.X)
        if step is None:
            return scores
        return scores + step.changes(self.table(rows.matrix), self.n_outputs)

    def link(self, scores: HostArray, y: HostArray, weights: HostArray) -> Link:
        return self._scored.link(scores, y, weights)

    def scored(self, step: AddedTrees | None) -> Any:
        trees = TreeCorrection(self.reader, step or AddedTrees(), self.n_outputs)
        return self._scored.corrected(trees)

    def patched(self, step: AddedTrees | None) -> Any:
        if step is None or not step.rounds:
            return self._scored.around(self._writer.copy_of_last())
        return self._writer.write(*without_unused_categories(step, self.reader))

    def outputs(self, model: Any, X: Any) -> Iterator[Outputs]:
        return self._scored.outputs(model, X)

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        return self._writer.other_reading(model, X)

    def identity(self) -> Any:
        return self._scored.identity()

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
