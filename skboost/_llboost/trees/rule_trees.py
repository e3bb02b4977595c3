"""From rules to trees: the reverse of ``wording``.

A condition on one of the user's columns becomes cuts on the columns that the model's
transformers make of it. Some take several disjoint boxes, such as a set of categories
behind a one-hot encoder. A rule is the product of its columns' boxes, with one tree for
each. ``add_rules`` needs no more than that, and the head uses it for rules in force.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from skboost._llboost.models import wrappers
from skboost._llboost.models.boosters import check_wrapped, is_booster, wrap_booster
from skboost._llboost.models.columns import ColumnReader, is_missing
from skboost._llboost.models.libraries import listed_values, read_objective, writer_for
from skboost._llboost.models.scores import without_correction
from skboost._llboost.models.tree import AddedTrees, Box, Cut, Round, box_round, rows_in
from skboost._llboost.models.wrappers import unwrap
from skboost._llboost.models.writer import LARGEST_VALUE, Writer
from skboost._llboost.trees.rules import (
    COMPARISONS,
    Condition,
    Rule,
    Rules,
    as_rules,
    find_column,
    naming,
)
from skboost._llboost.trees.wording import Wording
from skboost._utils.backend import HostArray

MAX_BOXES = 1000  # of one rule


def add_rules(model: Any, rules: Sequence[Rule]) -> Any:
    """Return a copy of a model, with a tree for each rule.

    This needs no rows, and promises nothing about any. Rules may overlap, and then add
    up. To check them on protected rows, give them to an estimator's ``rules``.

    Parameters
    ----------
    model : estimator or Booster
        Any fitted model that added trees serve. It is never changed.
    rules : sequence of Rule
        From a fit's ``rules_``, from :meth:`Rules.from_json`, or your own. One that
        would break a monotone or an interaction constraint of the model is refused.

    Returns
    -------
    patched : estimator or Booster
        What a fit's ``estimator_`` would be, and a ``Booster`` for a ``Booster``.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.ensemble import GradientBoostingRegressor
    >>> from skboost import Condition, Rule, add_rules
    >>> X = np.arange(4.0)[:, None]
    >>> model = GradientBoostingRegressor().fit(X, [10, 10, 10, 10])
    >>> add_rules(model, [Rule([Condition("x0", ">=", 2)], 5)]).predict(X)
    array([10., 10., 15., 15.])
    """
    if is_booster(model):
        return add_rules(wrap_booster(model), rules).booster_
    check_wrapped(model)
    wrappers.check_fitted(model)
    rules, unwrapped = as_rules(rules), unwrap(model)
    writer, translator = _read_without_rows(model)
    rows = partial(_made_up_rows, translator.wording.reader.columns)

    def plain() -> Any:
        try:
            return without_correction(
                unwrapped, writer.objective, [rows()], floored=True
            )
        except (TypeError, ValueError, KeyError) as error:
            raise ValueError(
                f"add_rules could not try this model on made-up rows: {error} Give "
                "the rules to an LLBoost estimator, which has your rows."
            ) from error

    if not writer.is_native:
        writer.n_outputs = plain().scores(rows()).shape[1]
    classes = model.classes_ if is_classifier(model) else None
    rounds = translator.rounds(rules, classes, writer.n_outputs)
    step = AddedTrees(tuple(each for own in rounds for each in own))
    return unwrapped.around(writer.with_trees(step, translator.wording.reader, plain))


def covered_in_model(rules: Rules, model: Any, X: Any) -> HostArray:
    """Mark the rows that a model would find in each rule: (n_rows, n_rules)."""
    _, translator = _read_without_rows(model)
    boxes, reader = translator.boxes(rules), translator.wording.reader
    used = sorted({cut.column for own in boxes for box in own for cut, _ in box})
    table = replace(reader, used=np.array(used, int))(
        unwrap(model).transform(X), reader.dtype
    )
    covered = np.zeros((len(table), len(rules)), dtype=bool)
    for k, box in ((k, box) for k, own in enumerate(boxes) for box in own):
        placed = tuple((replace(c, column=used.index(c.column)), s) for c, s in box)
        covered[rows_in(placed, table)[0], k] = True
    return covered


def _read_without_rows(model: Any) -> tuple[Writer, "Translator"]:
    """Read a model's columns from the model alone."""
    unwrapped = unwrap(model)
    objective = read_objective(unwrapped.original)
    objective.check(is_classifier(model))
    writer = writer_for(unwrapped.last)(unwrapped.last, objective)
    names = writer.names()
    width = len(names) if names else unwrapped.original.n_features_in_
    columns = replace(
        ColumnReader.fit(writer.layout(), np.zeros((0, width))), names=names
    )
    outputs = (
        getattr(s, "sparse_output_", getattr(s, "sparse_output", False))
        for s in unwrapped.steps
    )
    reader = writer.reader(columns, any(outputs))
    return writer, Translator(Wording(unwrapped.steps, reader), writer)


def _made_up_rows(columns: ColumnReader) -> Any:
    """Return rows on which to see how a model's outputs follow from its scores."""
    rows: Any = np.random.default_rng(0).standard_normal((200, columns.n_columns))
    if columns.categories:
        rows = rows.astype(object)
        rows[:, list(columns.categories)] = "" if columns.layout.as_text else np.nan
    if not columns.names:
        return rows
    words = object if columns.layout.as_text else "category"
    types = {
        name: words if j in columns.categories else float
        for j, name in enumerate(columns.names)
    }
    return import_module("pandas").DataFrame(rows, columns=columns.names).astype(types)


class Translator:
    """Turns rules into boxes on all the columns of a model's last step.

    A category that only a rule lists is added to the wording's reader. So rules must be
    translated before that reads any rows.
    """

    def __init__(self, wording: Wording, writer: Writer) -> None:
        self.wording, self._writer = wording, writer
        self._columns = defaultdict[str, list[int]](list)
        for column, name in enumerate(wording.names):
            self._columns[name].append(column)
            if wording.reads_codes(column):  # as a fit on categories has named them
                self._columns[f"transformed {name}"].append(column)

    def rounds(
        self, rules: Sequence[Rule], classes: Any, n_outputs: int
    ) -> list[list[Round]]:
        """Return for each rule a round for each of its boxes."""
        found = []
        for k, (rule, boxes) in enumerate(zip(rules, self.boxes(rules), strict=True)):
            with naming(rule, k):
                change = _change(rule, classes, n_outputs) if boxes else np.zeros(0)
                for box in boxes:
                    _check_constraints(box, change, self.wording)
            found.append([box_round(box, change) for box in boxes])
        return found

    def boxes(self, rules: Sequence[Rule]) -> list[list[Box]]:
        """Return for each rule disjoint boxes, which together hold just its rows."""
        by_name = [defaultdict[str, list[Condition]](list) for _ in rules]
        for k, rule in enumerate(rules):
            with naming(rule, k):
                for condition in rule.conditions:
                    name = find_column(
                        condition.column, self.wording.given, self._columns
                    )
                    self._adopt(name, condition)
                    by_name[k][name].append(condition)
        found = []
        for k, rule in enumerate(rules):
            with naming(rule, k):
                parts = [self._on_column(*each) for each in by_name[k].items()]
                if (count := math.prod(map(len, parts))) > MAX_BOXES:
                    raise ValueError(
                        f"It takes {count:,} trees, and {MAX_BOXES:,} is the limit. "
                        "Split it into rules that list fewer values."
                    )
            boxes = [sum(each, ()) for each in product(*parts)]
            found.append([] if rule.is_placeholder else boxes)
        return found

    def _adopt(self, name: str, condition: Condition) -> None:
        """Give the values that a condition lists a code, if the model can hold one."""
        if not self._columns.get(name):
            raise ValueError(
                f"The model's last step does not get the column {name!r} as it is, so "
                "no tree can test it. Pass that column through the Pipeline."
            )
        if not isinstance(condition.value, tuple):
            return
        column = self._columns[name][0]
        if not self.wording.is_encoded(column):
            self._writer.add_categories(self.wording.reader, column, condition.value)
            self.wording.codes.cache_clear()
        if (known := self.wording.categories(column)) is None:
            return
        keys = set(map(self.wording.key(column), known))
        for value in condition.value:
            if self.wording.key(column)(value) not in keys:
                raise ValueError(
                    f"The model has no category {value!r} in column {name!r}, and "
                    f"cannot get one. It has {listed_values(list(known))}."
                )

    def _on_column(self, name: str, conditions: list[Condition]) -> list[Box]:
        columns = self._columns[name]
        known = self.wording.categories(columns[0])
        if known is None:
            numbers = [j for j in columns if self.wording.categories(j) is None]
            boxes = self._on_numbers(name, numbers, conditions)
        else:
            encoded = [j for j in columns if self.wording.categories(j) == known]
            boxes = self._on_categories(name, encoded, known, conditions)
        if not boxes:
            raise ValueError(f"No value of {name!r} passes its conditions.")
        return boxes

    def _on_numbers(
        self, name: str, columns: list[int], conditions: list[Condition]
    ) -> list[Box]:
        """Return a box for each interval that passes, and one for missing values."""
        read, boxes = self.wording.read, list[Box]()
        missing = all(condition.or_missing for condition in conditions)
        # Beside the column itself there may be an indicator of its missing values.
        probes = {
            j: read(j, np.array([-LARGEST_VALUE, LARGEST_VALUE, np.nan]))
            for j in columns
        }
        rising = [j for j in columns if probes[j][0] < probes[j][1]]
        tests = [Cut(j, math.inf, True) for j in rising if np.isnan(probes[j][2])]
        tests += [
            Cut(j, float(probes[j][0] + probes[j][2]) / 2)
            for j in columns
            if j not in rising and probes[j][0] < probes[j][2]
        ]
        has_missing = False
        for interval in _intervals(name, conditions):
            box: Box = ()
            for bound, right in zip(interval, (True, False), strict=True):
                if bound is not None:
                    cut = self._cut(name, rising, *bound)
                    box += (
                        (
                            replace(
                                cut,
                                missing_right=right == (missing and not has_missing),
                            ),
                            right,
                        ),
                    )
            inside = all(
                cut.goes_right(probes[cut.column][2]) == right for cut, right in box
            )
            if inside and not missing and tests:
                box, inside = (*box, (tests[0], False)), False
            boxes.append(box)
            has_missing |= inside
        if missing and not has_missing and tests:
            return [*boxes, ((tests[0], True),)]
        if missing != has_missing:
            raise ValueError(
                f"The model reads a missing {name!r} as a number, so it cannot be told "
                f"from that number. Set or_missing={has_missing} on that column."
            )
        return boxes

    def _cut(self, name: str, rising: list[int], value: float, goes_left: bool) -> Cut:
        """Return a cut that sends lower values left, and this one if ``goes_left``."""
        beyond = value + (1 if goes_left else -1) * max(0.5, 1e-5 * abs(value))
        for column in rising:
            here, there = self.wording.read(column, np.array([value, beyond]))
            if here != there:
                return Cut(
                    column, float(here if goes_left else np.nextafter(here, -np.inf))
                )
        raise ValueError(
            f"The model gets the same value for any {name!r} near {value}."
        )

    def _on_categories(
        self,
        name: str,
        columns: list[int],
        known: tuple[Any, ...],
        conditions: list[Condition],
    ) -> list[Box]:
        """Return boxes that hold the categories that pass, by growing a small tree."""
        key = self.wording.key(columns[0])
        values = np.fromiter(
            (None if is_missing(v) else key(v) for v in (None, "\0", *known)), object
        )
        passes = np.ones(len(values), dtype=bool)
        for each in conditions:
            if each.operator in COMPARISONS:
                raise ValueError(
                    f"{name!r} holds categories, so list them with 'in', and not "
                    f"{each.operator!r}."
                )
            listed = each.value and tuple(map(key, each.value))
            passes &= replace(each, value=listed).passes(values)
        # Of the shape (n_values, n_columns). A value that is refused never comes.
        codes = np.column_stack([self.wording.codes(j) for j in columns])
        possible, boxes = np.flatnonzero((codes != np.inf).all(axis=1)), list[Box]()
        pending: list[tuple[Box, HostArray]] = [((), possible)]
        while pending:
            box, rows = pending.pop()
            wanted = passes[rows]
            if wanted.any() and not wanted.all():
                if cut := self._best_cut(columns, codes[rows], wanted):
                    right = cut.goes_right(codes[rows, columns.index(cut.column)])
                    pending += [
                        ((*box, (cut, side)), rows[right == side])
                        for side in (False, True)
                    ]
                    continue
                # To the model, an unknown category is a missing value or a rare one.
                if (wanted := wanted[rows != 1]).any() and not wanted.all():
                    alike = listed_values(values[rows[rows != 1]].tolist())
                    raise ValueError(
                        f"The model cannot tell {alike} apart in column {name!r}, "
                        "where None is a missing value. Let all of them pass, or none."
                    )
            boxes += [box] * bool(wanted.any())
        return boxes

    def _best_cut(
        self, columns: list[int], codes: HostArray, wanted: HostArray
    ) -> Cut | None:
        """Return a cut that parts these values, best one that splits the fewer off."""
        fewer = wanted if 2 * wanted.sum() <= len(wanted) else ~wanted
        alike = (codes == codes[0]) | (np.isnan(codes) & np.isnan(codes[0]))
        if not (varies := ~alike.all(axis=0)).any():
            return None
        # Of one-hot flags, take one that is set for one of the fewer values.
        own = np.nan_to_num(codes[fewer]).max(axis=0) > np.nan_to_num(
            codes[~fewer]
        ).max(axis=0)
        place = int(np.argmax(varies * (1 + own)))
        column, values = columns[place], codes[:, place]
        present = (
            values >= 0
            if self.wording.reader.categorical[column]
            else ~np.isnan(values)
        )
        if self.wording.reader.categorical[column] and present.any():
            # Missing and unknown values go left, with the categories that are like
            # them.
            right = present & (wanted != wanted[~present][-1:].any())
            listed = values[right if right.any() else present].astype(int)
            return Cut(column, categories=tuple(np.unique(listed).tolist()))
        if np.isnan(values).any():
            return Cut(column, math.inf, True)
        order = np.argsort(values, kind="stable")
        steps = np.diff(values[order]) > 0
        turns = np.flatnonzero(steps & np.diff(wanted[order]))
        middle = turns[len(turns) // 2] if len(turns) else steps.argmax()
        return Cut(column, float(values[order][middle : middle + 2].mean()))


# An end of an interval: a number, and whether that number itself lies below the end.
Bound = tuple[float, bool] | None


def _intervals(name: str, conditions: list[Condition]) -> list[tuple[Bound, Bound]]:
    """Return the intervals of numbers that pass all the conditions, in order."""
    listed = [v for c in conditions for v in np.atleast_1d(c.value) if v is not None]
    if not all(isinstance(v, Real | np.bool_) and math.isfinite(v) for v in listed):
        raise ValueError(f"{name!r} holds numbers, and is compared with other values.")
    # The numbers that are named cut the line into pieces: those, and what lies between.
    points = sorted(set(map(float, listed)))
    ends: list[Bound] = [None, *product(points, (False, True)), None]
    inner = [-math.inf, *(v for p in points for v in (p, math.nextafter(p, math.inf)))]
    passes = np.all([c.passes(np.array(inner)) for c in conditions], axis=0)
    edges = np.flatnonzero(np.diff(passes, prepend=False, append=False))
    return [(ends[start], ends[stop]) for start, stop in edges.reshape(-1, 2)]


def _change(rule: Rule, classes: Any, n_outputs: int) -> HostArray:
    """Return what a rule adds to each of the model's scores: (n_outputs,)."""
    names = list(range(n_outputs)) if classes is None else np.asarray(classes).tolist()
    change = rule.change
    if not isinstance(change, dict):
        if classes is None:
            return np.full(n_outputs, change)
        if len(names) > 2:
            raise ValueError(f"With the classes {names}, change is a dict by class.")
        change = {names[1]: change}
    if unknown := [key for key in change if key not in names]:
        raise ValueError(f"It changes {unknown[0]!r}, which is none of {names}.")
    each = np.array([change.get(name, 0.0) for name in names])
    return each if len(each) == n_outputs else np.diff(each)


def _check_constraints(box: Box, change: HostArray, wording: Wording) -> None:
    """Raise if a tree of this box would break what the model has declared."""
    layout, columns = wording.reader.columns.layout, {cut.column for cut, _ in box}
    for cut, right in box:
        j, rises = cut.column, change if right else -change
        keeps = (j in layout.rising and (rises >= 0).all()) or (
            j in layout.falling and (rises <= 0).all()
        )
        if j in layout.ignored:
            raise ValueError(f"It reads {wording.names[j]!r}, which is to be ignored.")
        if j in layout.monotone and not keeps:
            raise ValueError(
                "It would break the model's monotone constraint on "
                f"{wording.names[j]!r}. Bound that column only on the side that "
                f"agrees. {layout.hint}"
            )
    groups = layout.interactions
    if groups and len(columns) > 1 and not any(columns <= set(each) for each in groups):
        raise ValueError("It joins columns that interaction constraints keep apart.")
