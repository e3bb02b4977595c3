"""Small, disjoint boxes, each of which holds one row that has to be fixed.

A box that only avoided the known rows could be huge: if its row is from a later month
than all of them, one cut would do, and would take in all of the future. So a box is
drawn to be small whichever one column shifts:

1. Columns in which the row is novel, unlike every protected row, wait till last.
2. The other columns get a window around the row's value, the most useful one first,
   until nearly every protected row lies outside two windows.
3. The windows shrink until the box holds a tiny share of rows like the protected ones.
4. Windows are narrowed or added until no known row and no other box is left inside.

While a box is drawn, it is a dict from each of its columns to the window's half-width.
It holds the rows that are nearer than that in all of them.
``Fixer`` turns each box into a tree, for the solver.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from skboost._llboost.core.constraints import LinearConstraint
from skboost._llboost.models.tree import (
    AddedTrees,
    Box,
    Cut,
    Round,
    box_round,
    float32_boundary,
    rows_in,
)
from skboost._llboost.trees.boosting import MAX_SAMPLE, TreeProblem
from skboost._utils.backend import HostArray
from skboost._utils.containers import evenly_spaced

Windows = dict[int, float]

# A window reaches at most so many standard deviations, and over this share of the rows.
MAX_DEVIATIONS, MAX_SHARE = 0.4, 0.3
# Unless a known row is in the way, it reaches this share of the row's own value.
MIN_RELATIVE_WIDTH = 0.035
# The share of protected rows that may lie outside only one window, or none.
MAX_NEAR_SHARE = 0.005
# The share that may be told from the row only by columns in which that is novel.
MAX_TWIN_SHARE = 0.001
# A further window must cut off this share of those rows, and there are at most so many.
MIN_USE, MAX_WINDOWS = 0.1, 9
# The share of rows like the protected ones that a box should hold.
TARGET_SHARE = 5e-5
# Ever narrower boxes: the factor on their windows, and how many columns they gain.
NARROWINGS = (0.5, 1), (0.25, 2), (0.1, 4), (0.0, None)


class Boxes:
    """Draws one box after another among some known rows.

    Parameters
    ----------
    known : ndarray of shape (n_rows, n_columns)
        The table of the protected rows, and then of all the new ones.
    n_protected : int
    categorical : ndarray of bool, of shape (n_columns,)
        The columns that are cut by sets of categories.
    encoded : list of ndarray
        For each category that is encoded as numbers, the columns that it fills.
    capacity : int
        The most boxes that will be drawn.
    reserved : sequence of boxes
        Those of the rules in force.
    max_cuts : float
        A box has more cuts than this only where nothing else sets its row apart.
    """

    def __init__(
        self,
        known: HostArray,
        n_protected: int,
        categorical: HostArray,
        encoded: list[HostArray],
        capacity: int,
        reserved: Sequence[Box],
        max_cuts: float,
    ) -> None:
        self._max_cuts = max_cuts
        self._known, self._categorical, self._encoded = known, categorical, encoded
        protected = known[:n_protected]
        self._least, self._most = np.fmin.reduce(protected), np.fmax.reduce(protected)
        self._sample = protected[evenly_spaced(n_protected, MAX_SAMPLE)]
        spreads = _deviations(self._sample)
        spreads = np.where(
            spreads, spreads, _deviations(known[evenly_spaced(len(known), MAX_SAMPLE)])
        )
        self._max_widths = MAX_DEVIATIONS * np.where(spreads, spreads, 1.0)
        self._discrete = categorical.copy()
        for columns in encoded:
            self._discrete[columns] = True
            self._max_widths[columns] *= 1e-3
        self._values = cache(lambda column: np.unique(known[:, column]))
        self._boxes: list[Box] = []
        # The cuts that keep a box out of a rule in force, which narrowing must keep.
        self._n_reserved, self._borders = len(reserved), set[tuple[Cut, bool]]()
        # For each column, the interval that each box spans.
        self._spans = defaultdict[int, HostArray](
            lambda: np.tile([[-np.inf], [np.inf]], capacity + len(reserved))
        )
        for box in reserved:
            self._reserve(box)

    def draw(self, row: HostArray) -> tuple[Box, Windows]:
        """Return a box that meets no earlier one, and no known row but the copies."""
        distances = self._distances(row, self._sample)
        widths = self._widths(row, distances)
        outside = distances >= widths
        usable = self._usable(row)
        novel = outside.all(axis=0) | (row < self._least) | (row > self._most)
        familiar = usable & ~novel

        # A window that a little noise in the value would leave comes last.
        noise = MIN_RELATIVE_WIDTH * np.abs(row) * ~self._discrete
        worth = familiar * np.where(widths < noise, 0.1, 1.0)
        if self._max_cuts < math.inf:  # in shared columns, boxes part at no further cut
            worth[list(self._spans)] *= 2
        wanted, enough = _choose_columns(outside, worth)
        columns = self._affordable(row, {}, wanted)
        windows = self._shrunk(row, columns, widths, outside)
        # A row or two within that noise are better cut off by a novel column.
        twins = ~(distances > np.nan_to_num(noise))[:, familiar].any(axis=1)
        others = ~twins if twins.mean() <= MAX_TWIN_SHARE else slice(None)
        self._cut_off(row, self._sample[others], windows, widths, familiar)
        if not enough:
            wanted = np.flatnonzero(usable & novel).tolist()[
                : MAX_WINDOWS - len(columns)
            ]
            for column in self._affordable(row, windows, wanted):
                # Nothing tells how close together such rows lie, so it is narrow.
                least = np.fmax(widths[column] / 4, noise[column])
                windows[column] = min(widths[column], least)
        for allowed in usable, np.ones_like(usable):
            if self._cut_off(row, self._known, windows, widths, allowed):
                break
        box = self._apart_from_others(row, windows, widths)
        self._reserve(box)
        return box, windows

    def _reserve(self, box: Box) -> None:
        """Keep later boxes out of this one."""
        for column, span in _spans_of(box).items():
            self._spans[column][:, len(self._boxes)] = span
        self._boxes.append(box)

    def narrowed(self, row: HostArray, box: Box, windows: Windows, level: int) -> Box:
        """Return a part of a row's box. At the last level it holds only copies."""
        factor, n_more = NARROWINGS[level]
        distances = self._distances(row, self._sample)
        widths, usable = self._widths(row, distances), self._usable(row)
        order = np.argsort((distances < widths).sum(axis=0), kind="stable").tolist()
        more = [j for j in order if usable[j] and j not in windows][:n_more]
        more = self._affordable(row, windows, more) if n_more else more
        inner = windows | {j: widths[j] for j in more}
        narrow = {j: factor * width for j, width in inner.items() if usable[j]}
        kept = (
            pair
            for pair in box
            if pair[0].column not in narrow or pair in self._borders
        )
        return (*self._cuts(row, narrow), *kept)

    def _affordable(
        self, row: HostArray, windows: Windows, columns: list[int]
    ) -> list[int]:
        """Return as many of the columns, in order, as a box has cuts left for."""
        n_cuts = np.where(self._categorical | np.isnan(row), 1, 2)
        totals = n_cuts[list(windows)].sum() + np.cumsum(n_cuts[columns])
        return columns[: np.count_nonzero(totals <= self._max_cuts)]

    def _distances(self, row: HostArray, others: HostArray) -> HostArray:
        """Return (n_others, n_columns); another category or one NaN is infinite."""
        distances = np.abs(others - row.astype(np.float64))
        distances[np.isnan(distances)] = np.inf
        distances[np.isnan(others) & np.isnan(row)] = 0
        distances[(distances > 0) & self._categorical] = np.inf
        return distances

    def _widths(self, row: HostArray, distances: HostArray) -> HostArray:
        """Return each column's widest window, which a long tail cannot stretch."""
        rank = int(MAX_SHARE * len(distances))
        others = np.partition(np.where(distances, distances, np.inf), rank, axis=0)
        least = MIN_RELATIVE_WIDTH * np.abs(row)
        widths = np.minimum(self._max_widths, np.fmax(others[rank], least))
        # Up to the next value, as in a column of a few sizes, more room costs nothing.
        free = np.minimum(others[: rank + 1].min(axis=0), least)
        return np.where(self._discrete, widths, np.fmax(widths, free))

    def _usable(self, row: HostArray) -> HostArray:
        """Mark the columns that can name the row's own value, and not the others'."""
        usable = ~(self._categorical & np.isnan(row))
        for columns in self._encoded:
            if len(columns) > 1:  # one-hot flags, of which the row's own is above 0
                usable[columns] = row[columns] > self._least[columns]
        return usable

    def _shrunk(
        self, row: HostArray, columns: list[int], widths: HostArray, outside: HostArray
    ) -> Windows:
        """Return windows on these columns that hold about ``TARGET_SHARE`` of rows."""
        # The share is too small to be counted. So it is estimated as if one column, or
        # all of them, were independent of the rest.
        outside = outside[:, columns]
        shares, n_outside = 1 - outside.mean(axis=0), outside.sum(axis=1, keepdims=True)
        but_one = (n_outside == outside).mean(axis=0)
        share = np.max(shares * but_one, initial=shares.prod())
        n_numbers = np.count_nonzero(~(self._discrete | np.isnan(row))[columns])
        factor = min(1.0, TARGET_SHARE / share) ** (1 / (n_numbers or 1))
        least = MIN_RELATIVE_WIDTH * np.abs(row)
        narrower = np.fmax(factor * widths, np.where(least <= widths, least, 0))
        return {j: narrower[j] for j in columns}

    def _cut_off(
        self,
        row: HostArray,
        table: HostArray,
        windows: Windows,
        widths: HostArray,
        allowed: HostArray,
    ) -> bool:
        """Narrow or add ``allowed`` windows until no row that they can part is inside.

        Each cut maximises the rows that it removes, times the square of the room that
        it leaves. Return whether only copies of the row are left.
        """
        inside = table[self._inside(row, table, windows)]
        distances = self._distances(row, inside)
        parted = distances[:, allowed].any(axis=1)
        only_copies, distances = not distances[~parted].any(), distances[parted]
        while len(distances):
            some = np.sort(distances[evenly_spaced(len(distances), MAX_SAMPLE)], axis=0)
            n_removed = np.arange(len(some), 0, -1)[:, None]
            worth = np.minimum(some / widths, 1) ** 2 * n_removed * allowed
            worth[:, list(windows)] *= 2  # a rule of fewer columns is easier to read
            best, own = int(worth.max(axis=0).argmax()), list(windows)
            if not self._affordable(row, windows, [best]) and worth[:, own].any():
                worth[:, np.setdiff1d(range(len(row)), own)] = 0
            rank, column = map(int, np.unravel_index(worth.argmax(), worth.shape))
            windows[column] = min(some[rank, column], widths[column])
            distances = distances[distances[:, column] < windows[column]]
        return only_copies

    def _inside(self, row: HostArray, table: HostArray, windows: Windows) -> HostArray:
        """Return the positions of the table's rows that lie in all the windows."""
        rows = np.arange(len(table))
        for column, width in windows.items():
            values = table[:, column][rows]
            if np.isnan(own := np.float64(row[column])):
                rows = rows[np.isnan(values)]
            elif self._categorical[column]:
                rows = rows[values == own]
            else:
                rows = rows[np.abs(values - own) < width]
        return rows

    def _apart_from_others(
        self, row: HostArray, windows: Windows, widths: HostArray
    ) -> Box:
        """Narrow the windows until they meet no earlier box, and return their cuts."""

        def room(face: tuple[Cut, bool]) -> float:
            cut, own = face[0], float(row[face[0].column])
            apart = cut.categories or math.isnan(own)
            return 1.0 if apart else abs(cut.threshold - own) / widths[cut.column]

        def merit(face: tuple[Cut, bool]) -> float:
            column = face[0].column
            is_free = column in windows or self._affordable(row, windows, [column])
            return room(face) if is_free else 1e-3 * min(room(face), 1.0)

        box = self._cuts(row, windows)
        others = np.arange(self._n_reserved, len(self._boxes))
        while len(others := self._meeting(box, others)):
            # The row is outside the other box, so some of that one's faces part them.
            faces = (
                (cut, right)
                for cut, right in self._boxes[others[0]]
                if cut.goes_right(row[cut.column]) != right
            )
            column = (face := max(faces, key=merit))[0].column
            limit = min(room(face), 1.0) * widths[column]
            windows[column] = min(windows.get(column, limit), limit)
            box, others = self._cuts(row, windows), others[1:]
        # A rule in force may have any shape, so the box ends at that rule's own cut.
        others = np.arange(self._n_reserved)
        while len(others := self._meeting(box, others)):
            borders = (_border(row, *face) for face in self._boxes[others[0]])
            self._borders.add(border := max(filter(None, borders), key=room))
            box, others = (*box, border), others[1:]
        return box

    def _meeting(self, box: Box, others: HostArray) -> HostArray:
        """Return those of the earlier boxes that may share a point with this one."""
        for column, (low, high) in _spans_of(box).items():
            lows, highs = self._spans[column][:, others]
            others = others[(lows < high) & (low < highs)]
        return others

    def _cuts(self, row: HostArray, windows: Windows) -> Box:
        """Return cuts at or within the windows' ends, which missing values fail."""
        cuts: list[tuple[Cut, bool]] = []
        for columns in self._encoded:
            # Without a flag of its own, a category is known only by all the flags.
            if windows.keys() & {*columns} and not self._usable(row)[columns].any():
                windows = {int(j): self._max_widths[j] for j in columns} | windows
        for column, width in windows.items():
            own = float(row[column])
            if self._categorical[column] and math.isnan(own):
                cuts += self._without_categories(row, column, windows)
            elif self._categorical[column]:
                cuts.append((Cut(column, categories=(int(own),)), True))
            elif math.isnan(own):
                cuts.append((Cut(column, math.inf, missing_right=True), True))
            else:
                width = max(width, float(np.spacing(np.abs(row[column]))) / 2)
                low, high = (self._end(column, own, s * width) for s in (-1, 1))
                cuts += (Cut(column, low), True), (Cut(column, high, True), False)
        return tuple(cuts)

    def _without_categories(self, row: HostArray, column: int, windows: Windows) -> Box:
        """Cut off a missing category, by listing as few of the others as will do."""
        usable = self._usable(row)
        rest = self._cuts(row, {j: w for j, w in windows.items() if usable[j]})
        codes = self._known[rows_in(rest, self._known)[0], column]
        listed = set(codes[~np.isnan(codes)].astype(int).tolist())
        for other in self._meeting(rest, np.arange(len(self._boxes))):
            for cut, right in self._boxes[other]:
                listed.update(cut.categories if cut.column == column and right else ())
        cut = Cut(column, categories=tuple(sorted(listed)))
        return ((cut, False),) if listed else ()

    def _end(self, column: int, own: float, reach: float) -> float:
        """Return a threshold of few digits, a little short of ``own + reach``.

        It equals no known value even in float32, so that those rows take the same way
        in either precision. Nor is it 0, which LightGBM takes tiny values for.
        """
        low, high = sorted((own + 0.65 * reach, own + 0.95 * reach))
        values, digits = self._values(column), -math.ceil(math.log10(abs(reach)))
        for n in range(digits, digits + 4):
            for step in 10.0**-n, 10.0**-n / 2:
                threshold = round(math.ceil(low / step) * step, n + 1)
                place = values[:-1].searchsorted(np.float32(threshold))
                if low <= threshold <= high and threshold not in (0, values[place]):
                    return threshold
        return float32_boundary(own + 0.65 * reach)


def _border(row: HostArray, cut: Cut, right: bool) -> tuple[Cut, bool] | None:
    """Return the other side of a box's cut, if the row lies there or may."""
    own = row[cut.column]
    if not cut.categories and own == np.float32(cut.threshold):
        # In float32 the row lies on the threshold, so it gets all that rounds to it.
        edge = float32_boundary(own if right else np.nextafter(own, -np.inf))
        return replace(cut, threshold=edge), not right
    return (cut, not right) if cut.goes_right(own) != right else None


def _choose_columns(outside: HostArray, worth: HostArray) -> tuple[list[int], bool]:
    """Pick windows greedily until nearly every row lies outside two of them.

    ``outside`` is (n_rows, n_columns), and ``worth`` weighs each column, or is 0 for
    one that may not be picked. Also return whether that aim was reached.
    """
    columns, lacking = list[int](), np.full(len(outside), 2)
    while np.count_nonzero(lacking) > MAX_NEAR_SHARE * len(outside):
        near = np.flatnonzero(lacking)
        use = lacking[near] @ outside[near] / lacking.sum()
        use[columns] = 0
        use *= worth * (use >= MIN_USE)
        if len(columns) == MAX_WINDOWS or not use.any():
            return columns, False
        columns.append(int(use.argmax()))
        lacking[near] -= outside[near, columns[-1]]
    return columns, True


def _spans_of(box: Box) -> dict[int, list[float]]:
    """Return an interval around each column's values in a box, with NaN at infinity."""
    spans = defaultdict[int, list[float]](lambda: [-math.inf, math.inf])
    for cut, right in box:
        span = spans[cut.column]
        if cut.categories:
            if right:
                span[:] = min(cut.categories) - 0.5, max(cut.categories) + 0.5
        elif right:
            span[0] = max(span[0], min(cut.threshold, np.finfo(float).max))
        elif cut.missing_right:
            span[1] = min(span[1], cut.threshold)
    return spans


def _deviations(table: HostArray) -> HostArray:
    """Return each column's standard deviation, without its missing values."""
    return np.ma.masked_invalid(table.astype(np.float64)).std(axis=0).filled(0)


class Inseparable(Exception):
    """No cut parts these ``fixed`` and ``protected`` rows, whose promises clash."""

    def __init__(self, fixed: HostArray, protected: HostArray) -> None:
        self.fixed, self.protected = fixed, protected


@dataclass(frozen=True)
class BoxTree:
    """Trees that add 1 in a box, its windows, and the fixed and protected rows in it.

    Those are all copies of the row that it was drawn for.
    """

    unit: Round
    windows: Windows
    fixed: HostArray
    protected: HostArray


class Fixer:
    """Adds to any step the boxes that make the rows of ``table`` keep ``constraint``.

    A box holds no other known row but copies of its own. So one shape serves every
    step, and a fix changes no more than it has to. An error of ``slack`` is none.
    """

    def __init__(
        self,
        problem: TreeProblem,
        table: HostArray,
        constraint: LinearConstraint,
        slack: float,
    ) -> None:
        self._table, self._constraint, self._slack = table, constraint, slack
        self._protected, self._n_outputs = problem.protected, len(problem.new.scores)
        known = [problem.protected.table, table, problem.new.table]
        self._known = np.asfortranarray(np.vstack(known))
        kinds = problem.categorical, problem.encoded
        self._boxes = Boxes(
            self._known,
            len(known[0]),
            *kinds,
            len(table),
            problem.reserved,
            problem.max_cuts,
        )
        self._shapes: dict[int, BoxTree] = {}

    def added_to(
        self, step: AddedTrees, spare: HostArray, alone: HostArray, covered: HostArray
    ) -> AddedTrees:
        """Return the step with boxes, which give a ``spare`` lead where they can.

        The box of a row that is marked ``alone`` also fixes it without the step, so
        that its rule still does next time. A rule in force has ``covered`` others
        already.
        """
        changes, rounds = step.changes(self._table, self._n_outputs), []
        learned = changes.copy()
        for row in np.flatnonzero(~covered).tolist():
            least = self._needed(row, changes[:, row], 0.0)
            needed = self._needed(row, changes[:, row], spare[row])
            if alone[row] and step.rounds:
                own = self._needed(row, changes[:, row] - learned[:, row], spare[row])
                needed = np.where(np.abs(own) > np.abs(needed), own, needed)
            if not needed.any():
                continue
            if self._clash(row, changes, needed):
                if not (needed := least).any():
                    continue
                if clash := self._clash(row, changes, needed):
                    raise clash
            shape = self._shape(row)
            changes[:, shape.fixed] += needed[:, None]
            values = np.outer(needed, shape.unit.trees[0].values)
            rounds.append(shape.unit.with_values(list(values)))
        # The sum merges the rounds of copies, which share their box.
        return step + AddedTrees(tuple(rounds))

    def narrowed(self, step: AddedTrees, level: int) -> AddedTrees:
        """Return a step that is made of boxes, with each narrowed to that level."""
        rounds = []
        for each in step.rounds:
            assert each.row is not None
            wide, row = self._shape(each.row), self._table[each.row]
            box = self._boxes.narrowed(row, wide.unit.box, wide.windows, level)
            rounds.append(box_round(box, each.change(), self._known, each.row))
        return AddedTrees(tuple(rounds))

    def _needed(self, row: int, change: HostArray, extra: float) -> HostArray:
        """Return what a row's scores still have to gain."""
        total = np.r_[change, 0.0]  # the last stands for no output
        for _ in change:
            worst = self._constraint.inequalities(np.array([row]), total[:-1, None])
            up, down = worst.up.item(), worst.down.item()
            lack = (worst.bounds + worst.headroom).item() - (total[up] - total[down])
            if lack <= self._slack:
                break
            # Raising its own class wins against every rival, with one tree.
            total[down if up < 0 else up] += (lack + extra) * (-1 if up < 0 else 1)
        return total[:-1] - change

    def _shape(self, row: int) -> BoxTree:
        if row not in self._shapes:
            box, windows = self._boxes.draw(self._table[row])
            inside = rows_in(box, self._known)[0]
            first = len(self._protected.table)
            protected, fixed, _ = np.split(
                inside, inside.searchsorted([first, first + len(self._table)])
            )
            ones = np.ones(self._n_outputs)
            unit = box_round(box, ones, self._known, int(fixed[0]) - first)
            shape = BoxTree(unit, windows, fixed - first, protected)
            self._shapes |= dict.fromkeys(shape.fixed.tolist(), shape)
        return self._shapes[row]

    def _clash(
        self, row: int, changes: HostArray, step: HostArray
    ) -> Inseparable | None:
        """Return the error for copies of the row that cannot take this step."""
        shape, own, step = self._shape(row), changes[:, [row]], step[:, None]
        copies, protected = shape.fixed[shape.fixed != row], shape.protected
        if len(protected):
            before = np.repeat(own, len(protected), axis=1)
            protected = protected[
                self._protected.take(protected).overshoot(before, step) > 0
            ]
        if len(copies):
            old, new = (
                self._constraint.shortfalls(slice(None), each)[copies]
                for each in (changes, changes + step)
            )
            copies = copies[new > np.maximum(old, self._slack)]
        if len(copies) or len(protected):
            return Inseparable(np.r_[row, copies], protected)
        return None
