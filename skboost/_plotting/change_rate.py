"""The display of what a patch gains for the unseen rows that it changes."""

from typing import Any, Self

from numpy.typing import ArrayLike

from skboost._llboost.base import BaseLLBoost
from skboost._plotting.display import Display, fitted


class ChangeRateDisplay(Display):
    """The gain against the change rate, from the most timid patch to the boldest.

    The gain is on the new rows, which the patches were fitted on, and so is optimistic.

    Parameters
    ----------
    change_rates, gains : array-like of shape (n_patches,)
        The share of the holdout that each patch changes, and its gain.
    chosen : tuple of float, default=None
        The same two numbers for the patch that was returned.
    limit : float, default=None
        A limit on the change rate. The chosen patch lies a little to its left, for it
        has to be within it with 95% confidence.

    Attributes
    ----------
    line_ : matplotlib.lines.Line2D
        The path.
    marker_, limit_line_ : matplotlib.lines.Line2D or None
        The chosen patch, and the limit.
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> import numpy as np
    >>> from skboost import LLBoostClassifier, make_head
    >>> from skboost.plotting import ChangeRateDisplay
    >>> X = np.random.default_rng(0).normal(size=(1000, 3))
    >>> head = make_head([1.0, 0.0, 0.0], classes=[False, True])
    >>> patched = LLBoostClassifier(
    ...     head, protect=X[:10], holdout=X[200:], max_change_rate=0.03
    ... ).fit(X[10:200], X[10:200].sum(axis=1) > 0)
    >>> ChangeRateDisplay.from_estimator(patched).limit
    0.03
    """

    def __init__(
        self,
        *,
        change_rates: ArrayLike,
        gains: ArrayLike,
        chosen: tuple[float, float] | None = None,
        limit: float | None = None,
    ) -> None:
        self.change_rates = change_rates
        self.gains = gains
        self.chosen = chosen
        self.limit = limit

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> Self:
        """Plot the ``change_path_`` of an LLBoost estimator that had a ``holdout``.

        Parameters
        ----------
        estimator : estimator
            The estimator, or a Pipeline or a search that ends in it.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the path's line.

        Returns
        -------
        display : ChangeRateDisplay
            The drawn display.
        """
        model = fitted(estimator, BaseLLBoost, "LLBoost")
        if (path := model.change_path_) is None:
            raise ValueError("This estimator has no change rate. Fit it with holdout.")
        return cls(
            change_rates=path["change_rate"],
            gains=path["gain"],
            chosen=(model.change_rate_, model.best_score_ - model.baseline_score_),
            limit=model.max_change_rate,
        ).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the path's line.

        Returns
        -------
        display : ChangeRateDisplay
            This display.
        """
        ax = self._use_axes(ax)
        from matplotlib.ticker import PercentFormatter

        style = self._line_style(kwargs, marker=".", label="ever bolder patches")
        (self.line_,) = ax.plot(self.change_rates, self.gains, **style)
        self.marker_ = self.limit_line_ = None
        if self.chosen is not None:
            (self.marker_,) = ax.plot(*self.chosen, "ko", label="the one returned")
        if self.limit is not None:
            self.limit_line_ = ax.axvline(self.limit, c="grey", ls="--", label="limit")
        ax.xaxis.set_major_formatter(PercentFormatter(1.0))
        ax.set(xlabel="Rows of the holdout changed", ylabel="Gain on the new rows")
        ax.legend()
        return self
