"""Displays of an LLBoost fit."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skboost._llboost.base import BaseLLBoost
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.subspace import count_directions
from skboost._llboost.validation import check_parameters
from skboost._plotting.display import Display, fitted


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

    def __init__(self, *, spectrum: ArrayLike, rank: int | None = None) -> None:
        self.spectrum = spectrum
        self.rank = rank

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

    def __init__(
        self,
        *,
        gamma: ArrayLike,
        validation_score: ArrayLike,
        out_of_fold_score: ArrayLike | None = None,
        baseline_score: float | None = None,
        chosen_gamma: float | None = None,
        score_name: str = "Score",
    ) -> None:
        self.gamma = gamma
        self.validation_score = validation_score
        self.out_of_fold_score = out_of_fold_score
        self.baseline_score = baseline_score
        self.chosen_gamma = chosen_gamma
        self.score_name = score_name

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
