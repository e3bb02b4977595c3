"""What ``compare_models`` returns, and how that prints as text and as HTML."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skboost._llboost.trees.rules import Rule, describe_change
from skboost._migrations import MigratesOnLoad

MOST_LISTED = 5  # moves, or segments


STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 70em; }
h1, h2, p, table { margin-inline: 1rem; }
table { border-collapse: collapse; }
th, td { border-bottom: 1px solid #ccc; padding: .3em .8em; vertical-align: top; }
th, td { text-align: left; white-space: pre-wrap; overflow-wrap: break-word; }
.rules :is(td, th):nth-child(n + 4) { text-align: right; }
.harm { background: #fde8e6; }
"""


@dataclass(frozen=True, eq=False)
class RuleReport:
    """What one rule does, as positions among the compared rows.

    ``fixed`` and ``broken`` are None if no targets were given.
    """

    rule: Rule
    covered: NDArray[np.intp]
    changed: NDArray[np.intp]
    fixed: NDArray[np.intp] | None
    broken: NDArray[np.intp] | None


@dataclass(frozen=True, eq=False, repr=False)
class ChangeReport(MigratesOnLoad):
    """The result of :func:`compare_models`. It prints as a short table.

    The fields from ``fixed`` to ``score_interval`` are None if no targets were given.

    Attributes
    ----------
    changed : ndarray of int
        The positions of the rows whose prediction changed. For a regressor that is by
        more than rounding: 1e-9 of the row's own prediction, or 1e-5 in float32. Near
        0, a third of the predictions' median size stands in for the row's own. A large
        constant in all predictions counts for only two steps of the type.
    max_drift : float
        The largest change of a prediction, or of a classifier's score, or else of its
        probability. NaN if the two classifiers share neither.
    change_rate : float
        The share of rows that changed.
    change_rate_bound : float
        An exact 95% upper bound on that share among rows like these (Clopper-Pearson).
    drifts : ndarray of shape (n_samples,)
        Each row's largest change.
    in_probability : bool
        Whether those are changes of probabilities.
    moves : tuple of (old label, new label, count), or None
        A classifier's changes of label, the commonest first.
    fixed, broken : ndarray of int
        The positions of the rows that became right, and wrong. For a regressor, those
        whose prediction moved nearer to the target, and farther from it.
    score_before, score_after : float
        Accuracy or R², or the score of ``scoring``.
    score_interval : tuple of float
        A paired 95% interval for ``score_after - score_before``.
    target : str or None
        The name of y, if it has one.
    scoring : str or None
        The name of the scorer, if one was given.
    segments : dict or None
        With ``by``, the report of each value's rows alone, with positions that count
        within those rows. Rows without a value are under None.
    rules : tuple or None
        With ``rules``, a record for each: its ``rule``, and the positions of the rows
        that it has ``covered``, and of those that are ``changed``, ``fixed`` and
        ``broken``.
    """

    changed: NDArray[np.intp]
    max_drift: float
    change_rate: float
    change_rate_bound: float
    drifts: NDArray[np.float64]
    in_probability: bool
    moves: tuple[tuple[Any, Any, int], ...] | None
    fixed: NDArray[np.intp] | None = None
    broken: NDArray[np.intp] | None = None
    score_before: float | None = None
    score_after: float | None = None
    score_interval: tuple[float, float] | None = None
    target: str | None = None
    scoring: str | None = None
    segments: "dict[Any, ChangeReport] | None" = None
    rules: tuple[RuleReport, ...] | None = None

    def to_html(self) -> str:
        """Return one page for a reviewer, with the whole comparison and each rule.

        Returns
        -------
        page : str
            A complete document in ASCII, with no script, which loads nothing.
        """
        page = (
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width">\n'
            f"<title>What the new model changes</title>\n<style>{STYLE}</style>\n"
            f"<h1>What the new model changes</h1>\n{self._repr_html_()}\n"
            f"{self._rules_html()}</html>\n"
        )
        return page.encode("ascii", "xmlcharrefreplace").decode()

    def _rules_html(self) -> str:
        if not self.rules:
            return ""
        outcomes = ["nearer", "farther"] if self.moves is None else ["fixed", "broken"]
        head = ["rule", "where", "change", "covered", "changed"]
        rows = [_row("th", head + outcomes * (self.fixed is not None))]
        for k, each in enumerate(self.rules):
            rule = each.rule
            found = each.covered, each.changed, each.fixed, each.broken
            where = "\n".join(map(str, rule.conditions)) or "always"
            words = [where, describe_change(rule)]
            words = ["right without a rule", ""] if rule.is_placeholder else words
            counts = [len(rows) for rows in found if rows is not None]
            harms = len(counts) == 4 and counts[3] > counts[2]
            name = f"index {k}" if rule.name is None else str(rule.name)
            rows.append(_row("td", [name, *words, *(f"{n:,}" for n in counts)], harms))
        return (
            "<h2>Rules</h2>\n<p>Each count is of the compared rows that pass all of "
            "the rule's conditions. A shaded rule does more harm than good on "
            "them.</p>\n"
            f'<table class="rules">\n{"".join(rows)}</table>\n'
        )

    def __repr__(self) -> str:
        lines = self._lines()
        width = max(len(name) for name, _ in lines)
        return "\n".join(f"{name:{width}}  {value}" for name, value in lines)

    def _repr_html_(self) -> str:
        cells = ([html.escape(cell) for cell in line] for line in self._lines())
        rows = (f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in cells)
        # Jupyter would read text between dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'

    def _lines(self) -> list[tuple[str, str]]:
        """Return the table's rows, each as a name and a value."""
        return [
            *self._change_lines(),
            *self._score_lines(),
            *self._rule_lines(),
            *self._segment_lines(),
        ]

    def _rule_lines(self) -> list[tuple[str, str]]:
        if not self.rules:
            return []
        covered = np.unique(np.concatenate([each.covered for each in self.rules]))
        outside = np.setdiff1d(self.changed, covered)
        return [
            ("rules", f"{len(self.rules):,}, which cover {len(covered):,} rows"),
            ("changed outside", f"{len(outside):,}"),
        ]

    def _change_lines(self) -> list[tuple[str, str]]:
        rate = (
            f"{_percent(self.change_rate)}; at most {_percent(self.change_rate_bound)}"
        )
        moves = (self.moves or ())[:MOST_LISTED]
        unit = " in probability" * self.in_probability
        return [
            ("rows changed", f"{len(self.changed):,} of {len(self.drifts):,} ({rate})"),
            *((f"  {old} -> {new}", f"{count:,}") for old, new, count in moves),
            ("largest drift", f"{self.max_drift:.3g}{unit}"),
        ]

    def _score_lines(self) -> list[tuple[str, str]]:
        if self.fixed is None or self.broken is None or self.score_interval is None:
            return []
        regression, (low, high) = self.moves is None, self.score_interval
        score = self.scoring or ("R²" if regression else "accuracy")
        score += f" of {self.target}" if self.target else ""
        return [
            ("nearer" if regression else "fixed", f"{len(self.fixed):,}"),
            ("farther" if regression else "broken", f"{len(self.broken):,}"),
            (score, f"{self.score_before:.3f} -> {self.score_after:.3f}"),
            ("its change, 95%", f"{low:+.3f} to {high:+.3f}"),
        ]

    def _segment_lines(self) -> list[tuple[str, str]]:
        if not self.segments:
            return []
        values, reports = list(self.segments), list(self.segments.values())
        # A score that a segment does not have is NaN, which sorts last.
        worst = np.argsort([r._gain() for r in reports], kind="stable")[:MOST_LISTED]
        order = "change most" if self.score_interval is None else "lose most"
        return [
            ("segments", f"{len(values):,}; first those that {order}"),
            *((f"  {values[i]}", reports[i]._summary()) for i in worst),
        ]

    def _gain(self) -> float:
        """Return what segments are sorted by, with the worst lowest."""
        if self.score_before is None or self.score_after is None:
            return -self.change_rate
        return self.score_after - self.score_before

    def _summary(self) -> str:
        """Return a segment's report in one line."""
        changed = f"{len(self.changed):,} of {len(self.drifts):,} changed"
        if self.score_interval is None:
            return f"{changed} ({_percent(self.change_rate)})"
        low, high = self.score_interval
        scores = f"{self.score_before:.3f} -> {self.score_after:.3f}"
        return f"{scores} ({low:+.3f} to {high:+.3f}); {changed}"


def _row(tag: str, cells: list[str], harms: bool = False) -> str:
    """Return a table's row, in which the users' names and values stay text."""
    inner = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"""<tr{' class="harm"' * harms}>{inner}</tr>\n"""


def _percent(share: float) -> str:
    """Format a share, with more digits where it would otherwise pass for none."""
    return f"{100 * share:.2g}%" if 0 < share < 0.001 else f"{share:.1%}"
