"""The result of comparing two models, and its table."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skboost._migrations import MigratesOnLoad

MOST_LISTED = 5  # moves, or segments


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
    # Older pickles lack these two, and find the defaults in the class.
    scoring: str | None = None
    segments: "dict[Any, ChangeReport] | None" = None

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
        return [*self._change_lines(), *self._score_lines(), *self._segment_lines()]

    def _change_lines(self) -> list[tuple[str, str]]:
        rate = f"{self.change_rate:.1%}; at most {self.change_rate_bound:.1%}"
        return [
            ("rows changed", f"{len(self.changed):,} of {len(self.drifts):,} ({rate})"),
            *(
                (f"  {a} -> {b}", f"{n:,}")
                for a, b, n in (self.moves or ())[:MOST_LISTED]
            ),
            (
                "largest drift",
                f"{self.max_drift:.3g}" + " in probability" * self.in_probability,
            ),
        ]

    def _score_lines(self) -> list[tuple[str, str]]:
        if self.fixed is None or self.broken is None or self.score_interval is None:
            return []
        regression, (low, high) = self.moves is None, self.score_interval
        score = (self.scoring or ("R²" if regression else "accuracy")) + (
            f" of {self.target}" if self.target else ""
        )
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
        if self.score_before is None or self.score_after is None:
            return -self.change_rate
        return self.score_after - self.score_before

    def _summary(self) -> str:
        changed = f"{len(self.changed):,} of {len(self.drifts):,} changed"
        if self.score_interval is None:
            return f"{changed} ({self.change_rate:.1%})"
        low, high = self.score_interval
        scores = f"{self.score_before:.3f} -> {self.score_after:.3f}"
        return f"{scores} ({low:+.3f} to {high:+.3f}); {changed}"
