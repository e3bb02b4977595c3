"""The head whose step is some added trees.

It reads the user's rows as a table, hands a step to the library's writer, and words
each box as a rule.
"""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.core.head import HeadRows, ProtectedRows, Sample, Settings
from skboost._llboost.models.columns import ColumnReader
from skboost._llboost.models.libraries import library_scores, writer_for
from skboost._llboost.models.scores import ScoredHead
from skboost._llboost.models.tree import AddedTrees, Round, rows_in
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.models.writer import TreeCorrection
from skboost._llboost.models.xgboost import XGBoostWriter
from skboost._llboost.trees.rule_trees import Translator
from skboost._llboost.trees.rules import Rule, Rules, as_rules, title
from skboost._llboost.trees.wording import Wording
from skboost._utils.backend import HostArray, cpu_backend
from skboost._utils.containers import count_rows, evenly_spaced, precision_of, take_rows

# The table is dense, so of sparse rows it takes no more columns than this.
MAX_SPARSE_COLUMNS = 1000
# So many rows of each kind show how the model's outputs follow from its scores.
N_TESTED = 250


class TreesHead(ScoredHead):
    """A step is ``AddedTrees``, and each ``matrix`` begins with their table.

    Rules in force count as part of the old model, and a step is 0 inside them. After
    its table, a matrix has the index of a rule that covers the row, or -1, and scores.

    Attributes
    ----------
    rules : Rules
        Those in force.
    in_force : AddedTrees
        Their trees, with a round for each box, whose ``row`` is its rule's index.
    """

    def __init__(
        self, model: Any, protected: Sample, new: Sample, settings: Settings
    ) -> None:
        some = [
            take_rows(s.X, evenly_spaced(len(s), N_TESTED)) for s in (new, protected)
        ]
        super().__init__(model, *some, floored=True)
        self.ignore(settings.ignore_columns, new.X)
        self._writer = writer_for(last := self.unwrapped.last)(last, self.objective)
        self._writer.n_outputs, self.max_cuts = self.n_outputs, self._writer.max_cuts
        old, inputs = (self.unwrapped.transform(each.X) for each in (protected, new))
        columns = ColumnReader.fit(self._writer.layout(), old, inputs)
        columns.check_any_free()
        whole = self._writer.reader(columns, sparse.issparse(inputs))
        self.wording = Wording(self.unwrapped.steps, whole, protected.X, new.X)
        self.rules = as_rules(settings.rules or ())
        in_force = self._translated(self.rules)
        used = choose_columns(columns.free, old, inputs, new.marks("must_fix"))
        used = np.union1d(used, [cut.column for cut in in_force.cuts()]).astype(int)
        n_bytes = 12 * len(used) * (len(protected) + len(new))
        cpu_backend(0).require_memory(
            "Adding trees on these rows", n_bytes, "Protect fewer rows."
        )
        self.reader = replace(whole, used=used)
        places = {j: place for place, j in enumerate(used.tolist())}
        self.in_force = in_force.with_cuts(
            lambda c: replace(c, column=places[c.column])
        )
        self.protected = ProtectedRows(protected, protected.X, self.reader(old))
        self.new = self.read(new)

        if not np.isfinite(scores := self.scores(self.new)).all():
            raise ValueError("The model's scores for the new rows are not all finite.")
        self.scale = float(scores.std()) or 1.0
        outputs = map(self.predictions, (self.old_scores(some[1]), scores))
        self.terms = max(float(np.abs(each).max()) for each in outputs)
        if self.objective.library == "xgboost":
            self.precision = precision_of(np.float32)
        self._with_rules = lru_cache(1)(self._join_rules)

    @classmethod
    def of(cls, model: Any, protected: Any, new: Sample, settings: Settings) -> Self:
        return cls(model, protected, new, settings)

    def table(self, matrix: HostArray) -> HostArray:
        """Return what the trees read of some rows' matrix."""
        return np.asfortranarray(matrix[:, : len(self.reader.used)], np.float32)

    def covering(self, rows: HeadRows) -> HostArray:
        """Return for each row the index of a rule in force that covers it, or -1."""
        if rows.matrix.shape[1] > len(self.reader.used):
            return rows.matrix[:, len(self.reader.used)].astype(int)
        return self._apply_rules(rows.X)[0]

    def points(self, rows: HeadRows) -> HostArray:
        return np.clip(self.table(rows.matrix), -1e30, 1e30)

    def read(self, sample: Sample) -> HeadRows:
        table = self.reader(self.unwrapped.transform(sample.X))
        covering, changes = self._apply_rules(sample.X)
        # Rows that differ in columns that no tree reads must not pass for copies.
        scores = self.old_scores(sample.X) + changes
        return HeadRows(sample, sample.X, np.column_stack([table, covering, scores.T]))

    def old_scores(self, X: Any) -> HostArray:
        if isinstance(self._writer, XGBoostWriter) and self.classes is None:
            # Since 3.4, predict sorts each row's quantiles, after the trees are summed.
            return library_scores(self.unwrapped.last, self.unwrapped.transform(X)).T
        return super().old_scores(X)

    def original_scores(self, rows: HeadRows) -> HostArray:
        return self.old_scores(rows.X) if self.rules else self.scores(rows)

    def scores(self, rows: HeadRows, step: AddedTrees | None = None) -> HostArray:
        scores = rows.matrix[:, len(self.reader.used) + 1 :].T
        if not len(scores):  # the protected rows', which kept outputs never ask for
            scores = self.old_scores(rows.X) + self._apply_rules(rows.X)[1]
        if step is None:
            return scores
        changes = step.changes(self.table(rows.matrix), self.n_outputs)
        return scores + changes * (self.covering(rows) < 0)

    def scored(self, step: AddedTrees | None) -> Any:
        return self.corrected(
            TreeCorrection(self.reader, self._with_rules(step), self.n_outputs)
        )

    def patched(self, step: AddedTrees | None) -> Any:
        trees = self._with_rules(step)
        return self.unwrapped.around(
            self._writer.with_trees(trees, self.reader, lambda: self._plain)
        )

    def other_reading(self, model: Any, X: Any) -> HostArray | None:
        last = unwrap(model).last
        return self._writer.other_reading(last, partial(self.unwrapped.transform, X))

    def attributes(self, step: AddedTrees | None) -> dict[str, Any]:
        step = step or AddedTrees()
        fixes, others = self._new_rules(step)
        # A regressor's box adds only what learned trees left, so it goes when they do.
        lasts = self.classes is not None or all(r.row is not None for r in step.rounds)
        return {
            "perturbation_": step.leaf_values(),
            "n_trees_": len(self.in_force.rounds) + len(step.rounds),
            "rules_": Rules([*self.rules, *fixes, *others]),
            "_n_lasting_rules": len(self.rules) + len(fixes) * lasts,
        }

    def _translated(self, rules: Rules) -> AddedTrees:
        """Return the trees of the rules in force, on all the last step's columns."""
        translator = Translator(self.wording, self._writer)
        by_rule = translator.rounds(rules, self.classes, self.n_outputs)
        rounds = [replace(each, row=k) for k, own in enumerate(by_rule) for each in own]
        for each in rounds:
            if {cut.column for cut, _ in each.box} & set(
                self.objective.layout.monotone
            ):
                assert each.row is not None
                raise ValueError(
                    f"The {title(rules[each.row], each.row)} reads a monotone column, "
                    "which new trees cannot, so they could not stay out of it. Leave "
                    "it out here, and give it to add_rules with the patched model."
                )
        return AddedTrees(tuple(rounds))

    def _apply_rules(self, X: Any) -> tuple[HostArray, HostArray]:
        """Return a rule that covers each row, and what all rules add to its scores."""
        covering = np.full(n_rows := count_rows(X), -1)
        changes = np.zeros((self.n_outputs, n_rows))
        if self.in_force.rounds:  # whose thresholds may need the model's full precision
            table = self.reader(self.unwrapped.transform(X), self.reader.dtype)
        for each in self.in_force.rounds:
            covering[rows := rows_in(each.box, table)[0]] = each.row
            changes[:, rows] += each.change()[:, None]
        return covering, changes

    def _join_rules(self, step: AddedTrees | None) -> AddedTrees:
        """Return the rules in force, and a step whose learned trees are 0 in them."""
        rounds, boxes = (
            list(self.in_force.rounds),
            [r.box for r in self.in_force.rounds],
        )
        for each in step.rounds if step else ():
            learned = boxes and each.row is None
            rounds.append(
                Round(tuple(t.outside(boxes) for t in each.trees)) if learned else each
            )
        return AddedTrees(tuple(rounds))

    def _new_rules(self, step: AddedTrees) -> tuple[list[Rule], list[Rule]]:
        """Return a rule for each row of ``must_fix``, and one for each other box."""
        sample, used = self.new.sample, self.reader.used.tolist()
        step = AddedTrees(tuple(each for each in step.rounds if each.row is not None))
        boxes = step.with_cuts(lambda c: replace(c, column=used[c.column])).rounds
        worded = self.wording.conditions([each.box for each in boxes])
        by_row = {r.row: (w, r.change()) for r, w in zip(boxes, worded, strict=True)}
        must_fix, covering = sample.marks("must_fix"), self.covering(self.new)
        fixed = np.flatnonzero(must_fix | sample.marks("stay_right"))
        outputs = (
            range(self.n_outputs) if self.classes is None else self.classes.tolist()
        )
        index = sample.X.index if hasattr(sample.X, "iloc") else None
        fixes, others = list[Rule](), list[Rule]()
        for k, (row, position) in enumerate(
            zip(fixed, sample.places(fixed).tolist(), strict=True)
        ):
            conditions, change = by_row.get(k, ((), np.zeros(1)))
            moved = {outputs[j]: change[j] for j in np.flatnonzero(change)}
            total = moved if self.n_outputs > 1 and moved else change[0]
            name = position if index is None else index[row]
            rule = Rule(conditions, total, name=name, position=position)
            if moved or (
                must_fix[row] and covering[row] < 0 and rule not in self.rules
            ):
                (fixes if must_fix[row] else others).append(rule)
        return fixes, others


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
