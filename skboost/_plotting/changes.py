"""The display of what changes from one model to another."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skboost._compare.compare import compare_models
from skboost._compare.report import ChangeReport
from skboost._plotting.display import Display

MOST_BARS = 12


class ChangeDisplay(Display):
    """A classifier's commonest changes of label, or the sizes of a regressor's changes.

    Parameters
    ----------
    report : ChangeReport
        From :func:`~skboost.compare_models`.

    Attributes
    ----------
    bars_ : matplotlib.container.BarContainer or list of them
        One bar for each change of label, or the histogram. With targets, a regressor
        has one for the rows that moved nearer and one for those that moved farther.
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from skboost import make_head
    >>> from skboost.plotting import ChangeDisplay
    >>> before, after = make_head([1.0]), make_head([1.1])
    >>> display = ChangeDisplay.from_estimators(before, after, [[0.0], [1.0], [2.0]])
    >>> display.ax_.get_title()
    '2 of 3 rows changed'
    """

    def __init__(self, report: ChangeReport) -> None:
        self.report = report

    @classmethod
    def from_estimators(
        cls,
        before: Any,
        after: Any,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        ax: Any = None,
        **kwargs: Any,
    ) -> Self:
        """Compare two fitted models, and plot the report.

        Parameters
        ----------
        before, after, X, y
            As for :func:`~skboost.compare_models`.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Passed to ``Axes.barh`` or ``Axes.hist``.

        Returns
        -------
        display : ChangeDisplay
            The drawn display.
        """
        return cls(compare_models(before, after, X, y)).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Passed to ``Axes.barh`` or ``Axes.hist``.

        Returns
        -------
        display : ChangeDisplay
            This display.
        """
        ax, report = self._use_axes(ax), self.report
        title = f"{len(report.changed):,} of {len(report.drifts):,} rows changed"
        if report.moves is None:
            self._plot_sizes(ax, kwargs)
        else:
            moves = report.moves[:MOST_BARS][::-1]
            places, counts = np.arange(len(moves)), [count for _, _, count in moves]
            self.bars_ = ax.barh(places, counts, **kwargs)
            names = [f"{old} → {new}" for old, new, _ in moves]
            ax.set_yticks(places, names, parse_math=False)
            ax.set(xlabel="Rows", ylabel="Change of label")
            ax.locator_params(axis="x", integer=True)
            if report.fixed is not None and report.broken is not None:
                title += f": {len(report.fixed):,} fixed, {len(report.broken):,} broken"
        ax.set_title(title)
        return self

    def _plot_sizes(self, ax: Any, kwargs: dict[str, Any]) -> None:
        report, style = self.report, {"bins": 30}
        if report.fixed is None or report.broken is None:
            self.bars_ = ax.hist(report.drifts[report.changed], **style | kwargs)[2]
        else:
            sizes = [report.drifts[rows] for rows in (report.fixed, report.broken)]
            both = {"stacked": True, "label": ["nearer to the target", "farther"]}
            self.bars_ = ax.hist(sizes, **style | both | kwargs)[2]
            ax.legend()
        ax.set(xlabel="Size of the change", ylabel="Rows")
