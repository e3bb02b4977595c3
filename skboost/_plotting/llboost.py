"""Displays of an LLBoost fit, and of what changes from one model to another."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skboost._compare.compare import compare_models
from skboost._compare.report import ChangeReport
from skboost._llboost.base import BaseLLBoost
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.subspace import count_directions
from skboost._llboost.validation import check_parameters
from skboost._plotting import Display, fitted

# The changes of label that are drawn.
MOST_BARS = 12


@dataclass(eq=False, repr=False, kw_only=True)
class SpectrumDisplay(Display):
    """The singular values of the protected rows, with the rank that is held.

    This is the LLBoost paper's Figure 9. The smaller the values to the right of the
    rank, the less a perturbation moves the protected outputs.

    Parameters
    ----------
    spectrum : array-like of shape (n_directions,)
        Falling singular values. They are drawn as shares of the first.
    rank : int, default=None
        The number of directions held, or None for no mark.

    Attributes
    ----------
    line_ : matplotlib.lines.Line2D
        The spectrum.
    rank_line_ : matplotlib.lines.Line2D or None
        The mark of the rank.
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skboost import FeatureSubspace
    >>> from skboost.plotting import SpectrumDisplay
    >>> subspace = FeatureSubspace.from_array(load_digits().data)
    >>> SpectrumDisplay.from_subspace(subspace, rank=0.99).rank
    33
    """

    spectrum: ArrayLike
    rank: int | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> Self:
        """Plot the ``spectrum_`` and ``rank_`` of a fitted LLBoost estimator.

        Parameters
        ----------
        estimator : estimator
            The estimator, or a Pipeline or a search that ends in it.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the spectrum's line.

        Returns
        -------
        display : SpectrumDisplay
            The drawn display.
        """
        model = fitted(estimator, BaseLLBoost, "LLBoost")
        if (spectrum := getattr(model, "spectrum_", None)) is None:
            raise ValueError(
                "This estimator holds no spectrum, as with preserve='labels' and "
                "rank=None. Use SpectrumDisplay.from_subspace("
                "FeatureSubspace.from_array(rows))."
            )
        return cls(spectrum=spectrum, rank=model.rank_).plot(ax, **kwargs)

    @classmethod
    def from_subspace(
        cls,
        subspace: FeatureSubspace,
        *,
        rank: float | None = None,
        intercept: bool = False,
        ax: Any = None,
        **kwargs: Any,
    ) -> Self:
        """Plot the spectrum of rows before any fit, to choose a rank.

        Parameters
        ----------
        subspace : FeatureSubspace
            The rows.
        rank : int or float, default=None
            A rank to mark: a number of directions, or a share of the energy.
        intercept : bool, default=False
            Whether the head has an intercept, which adds a column of ones.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the spectrum's line.

        Returns
        -------
        display : SpectrumDisplay
            The drawn display.
        """
        if not isinstance(subspace, FeatureSubspace):
            raise TypeError("Pass the rows as FeatureSubspace.from_array(rows).")
        check_parameters({"rank": rank})
        spectrum = subspace.spectrum(intercept=intercept)
        held = None if rank is None else count_directions(spectrum, rank)
        return cls(spectrum=spectrum, rank=held).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the spectrum's line.

        Returns
        -------
        display : SpectrumDisplay
            This display.
        """
        values = np.asarray(self.spectrum, dtype=np.float64)
        if not values.any():
            raise ValueError("There is no spectrum to draw: the rows are all zero.")
        ax, shares = self._use_axes(ax), values / values[0]
        (self.line_,) = ax.semilogy(np.arange(1, len(shares) + 1), shares, **kwargs)
        self.rank_line_ = None
        if self.rank is not None:
            energy = np.sum(shares[: self.rank] ** 2) / np.sum(shares**2)
            self.rank_line_ = ax.axvline(
                self.rank,
                color=self.line_.get_color(),
                linestyle="--",
                label=f"rank {self.rank}: {energy:.2%} of the energy",
            )
            ax.legend(framealpha=1)
        ax.set(xlabel="Direction", ylabel="Singular value / the largest")
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class GammaSearchDisplay(Display):
    """The score of each gamma that a fit tried, out of fold and on new rows.

    The new rows chose the perturbation, so only the out-of-fold curve says
    what unseen rows would gain. The convex solver has one under ``gamma="auto"``.

    Parameters
    ----------
    gamma : array-like of shape (n_gammas,)
        The radii tried. The axis is logarithmic, so 0 is shown as the baseline alone.
    validation_score : array-like of shape (n_gammas,)
        Their scores on the new rows.
    out_of_fold_score : array-like of shape (n_gammas,), default=None
        Their scores on those rows when held out.
    baseline_score : float, default=None
        The head's own score.
    chosen_gamma : float, default=None
        The radius to mark.
    score_name : str, default="Score"
        The label of the y axis.

    Attributes
    ----------
    validation_line_ : matplotlib.lines.Line2D
        The validation scores.
    out_of_fold_line_, baseline_line_, chosen_line_ : matplotlib.lines.Line2D or None
        The other curve, and the two marks.
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from skboost import LLBoostRegressor
    >>> from skboost.datasets import make_gaussian_regression
    >>> from skboost.plotting import GammaSearchDisplay
    >>> data = make_gaussian_regression(noise=0.3, random_state=0)
    >>> model = LLBoostRegressor().fit(
    ...     data.X_train, data.y_train, X_val=data.X_val, y_val=data.y_val
    ... )
    >>> GammaSearchDisplay.from_estimator(model).chosen_gamma == model.gamma_
    True
    """

    gamma: ArrayLike
    validation_score: ArrayLike
    out_of_fold_score: ArrayLike | None = None
    baseline_score: float | None = None
    chosen_gamma: float | None = None
    score_name: str = "Score"

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> Self:
        """Plot the ``search_results_`` of a fitted LLBoost estimator.

        Parameters
        ----------
        estimator : estimator
            The estimator, or a Pipeline or a search that ends in it.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of both curves.

        Returns
        -------
        display : GammaSearchDisplay
            The drawn display.
        """
        model = fitted(estimator, BaseLLBoost, "LLBoost")
        results, scoring = model.search_results_, model.scoring
        scoring = model._task.scoring if scoring is None else scoring
        name = scoring if isinstance(scoring, str) else "score"
        held_out = results["out_of_fold_score"]
        return cls(
            gamma=results["gamma"],
            validation_score=results["validation_score"],
            out_of_fold_score=None if np.isnan(held_out).all() else held_out,
            baseline_score=model.baseline_score_,
            chosen_gamma=model.gamma_ if model.perturbation_.any() else 0.0,
            score_name=name.replace("neg_", "negative ").replace("_", " ").capitalize(),
        ).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of both curves.

        Returns
        -------
        display : GammaSearchDisplay
            This display.
        """
        ax, gamma = self._use_axes(ax), np.asarray(self.gamma, dtype=np.float64)
        # Keeping labels shortens the chosen step, and so may take it out of turn.
        order = np.argsort(gamma, kind="stable")[np.sum(gamma == 0) :]

        def curve(scores: ArrayLike, label: str) -> Any:
            style = self._line_style(kwargs, marker=".", label=label)
            return ax.plot(gamma[order], np.asarray(scores)[order], **style)[0]

        self.validation_line_ = curve(self.validation_score, "validation (optimistic)")
        self.out_of_fold_line_ = self.baseline_line_ = self.chosen_line_ = None
        if self.out_of_fold_score is not None:
            self.out_of_fold_line_ = curve(self.out_of_fold_score, "out of fold")
        if self.baseline_score is not None:
            label = "the head, which was kept" if self.chosen_gamma == 0 else "the head"
            self.baseline_line_ = ax.axhline(
                self.baseline_score, color="grey", linestyle=":", label=label
            )
        if self.chosen_gamma:
            label = f"chosen: {self.chosen_gamma:.3g}"
            self.chosen_line_ = ax.axvline(
                self.chosen_gamma, color="grey", linestyle="--", label=label
            )
        ax.set(xlabel="gamma", ylabel=self.score_name)
        if len(order):
            ax.set_xscale("log")
        ax.legend()
        return self


@dataclass(eq=False, repr=False, kw_only=True)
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

    change_rates: ArrayLike
    gains: ArrayLike
    chosen: tuple[float, float] | None = None
    limit: float | None = None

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


@dataclass(eq=False, repr=False)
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

    report: ChangeReport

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
        """Draw a histogram of a regressor's changes."""
        report, style = self.report, {"bins": 30}
        if report.fixed is None or report.broken is None:
            self.bars_ = ax.hist(report.drifts[report.changed], **style | kwargs)[2]
        else:
            sizes = [report.drifts[rows] for rows in (report.fixed, report.broken)]
            both = {"stacked": True, "label": ["nearer to the target", "farther"]}
            self.bars_ = ax.hist(sizes, **style | both | kwargs)[2]
            ax.legend()
        ax.set(xlabel="Size of the change", ylabel="Rows")
