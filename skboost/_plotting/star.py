"""Displays of a Star ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skboost._plotting import Display, fitted
from skboost._star.estimators import BaseStarEnsemble
from skboost._star.trees import TreesMember


@dataclass(eq=False, repr=False, kw_only=True)
class StarHistoryDisplay(Display):
    """The loss and the learning rate of every epoch, with the members' ends marked.

    In the star net's epochs, which are shaded, the loss is the whole ensemble's. Of
    your own net's folds, the first is drawn. A member that is trees has no epochs, and
    is left out.

    Parameters
    ----------
    history : list of dict
        An ensemble's ``history_``.

    Attributes
    ----------
    train_line_, lr_line_ : matplotlib.lines.Line2D
        The mean training loss of each epoch, and the rate at its start.
    valid_line_ : matplotlib.lines.Line2D or None
        The validation loss, if the net has a ``train_split``.
    snapshots_ : matplotlib.lines.Line2D
        A marker on the last epoch of each member.
    ax_, lr_ax_ : matplotlib.axes.Axes
        The axes of the loss, and their twin for the rate.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skboost import StarEnsembleRegressor
    >>> from skboost.plotting import StarHistoryDisplay
    >>> model = StarEnsembleRegressor(n_members=3, epochs_per_member=3, star_epochs=3)
    >>> display = StarHistoryDisplay.from_estimator(model.fit(*make_friedman1()))
    >>> display.snapshots_.get_xdata()
    array([3, 6])
    """

    history: Sequence[dict[str, Any]]

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> Self:
        """Plot the ``history_`` of a fitted Star ensemble.

        Parameters
        ----------
        estimator : estimator
            The ensemble, or a Pipeline or a search that ends in it.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the training loss's line.

        Returns
        -------
        display : StarHistoryDisplay
            The drawn display.
        """
        model = fitted(estimator, BaseStarEnsemble, "Star")
        return cls(history=model.history_).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Properties of the training loss's line.

        Returns
        -------
        display : StarHistoryDisplay
            This display.
        """
        if not self.history:
            raise ValueError(
                "The history is empty: frozen members with star_epochs=0 train no net."
            )
        history = [record for record in self.history if not record.get("fold")]
        ax, epochs = self._use_axes(ax), np.arange(1, len(history) + 1)
        member, star, rate, train, valid = (
            np.array([record.get(key, np.nan) for record in history])
            for key in ("member", "star", "lr", "train_loss", "valid_loss")
        )
        style = self._line_style(kwargs, label="training loss")
        (self.train_line_,) = ax.plot(epochs, train, **style)
        self.valid_line_ = None
        if not np.isnan(valid).all():
            (self.valid_line_,) = ax.plot(epochs, valid, label="validation loss")
        ends = np.r_[np.diff(member) != 0, True] & ~star
        label = "a member is frozen" if ends.any() else None
        (self.snapshots_,) = ax.plot(epochs[ends], train[ends], "ko", label=label)
        if star.any():
            edges = epochs[star][0] - 0.5, epochs[-1] + 0.5
            ax.axvspan(*edges, color="gold", alpha=0.15, lw=0, label="star net")
        ax.set(xlabel="Epoch", ylabel="Loss")
        ax.locator_params(axis="x", integer=True)
        if np.nanmax(train) > 10 * np.nanmin([train, valid]) > 0:
            ax.set_yscale("log")

        self.lr_ax_ = ax.twinx()
        (self.lr_line_,) = self.lr_ax_.plot(
            epochs, rate, color="grey", linewidth=0.8, label="learning rate"
        )
        # The cycles keep below the legend, which is drawn last so that it lies on top.
        self.lr_ax_.set(ylabel="Learning rate", ylim=(0, 1.6 * rate.max() or 1))
        handles = [*ax.get_legend_handles_labels()[0], self.lr_line_]
        self.lr_ax_.legend(handles=handles, loc="upper right")
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class StarWeightsDisplay(Display):
    """The convex weights of an ensemble's nets, its trees and its star net.

    Parameters
    ----------
    weights : array-like of shape (n_estimators,)
        The weights.
    labels : list of str, default=None
        A name for each. None numbers them.

    Attributes
    ----------
    bars_ : matplotlib.container.BarContainer
        One bar for each weight.
    uniform_line_ : matplotlib.lines.Line2D
        The weight of a plain average.
    ax_ : matplotlib.axes.Axes
        The axes drawn on.
    figure_ : matplotlib.figure.Figure
        Their figure.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from skboost import StarEnsembleRegressor
    >>> from skboost.plotting import StarWeightsDisplay
    >>> model = StarEnsembleRegressor(n_members=2, epochs_per_member=3, star_epochs=3)
    >>> StarWeightsDisplay.from_estimator(model.fit(*make_friedman1())).labels
    ['0', 'trees', 'star']
    """

    weights: ArrayLike
    labels: Sequence[str] | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None, **kwargs: Any) -> Self:
        """Plot the ``weights_`` of a fitted Star ensemble.

        Parameters
        ----------
        estimator : estimator
            The ensemble, or a Pipeline or a search that ends in it.
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Passed to ``Axes.bar``.

        Returns
        -------
        display : StarWeightsDisplay
            The drawn display.
        """
        model = fitted(estimator, BaseStarEnsemble, "Star")
        labels = [
            "trees" if isinstance(member, TreesMember) else str(index)
            for index, member in enumerate(model.estimators_)
        ]
        if any(record["star"] for record in model.history_):
            labels[-1] = "star"
        return cls(weights=model.weights_, labels=labels).plot(ax, **kwargs)

    def plot(self, ax: Any = None, **kwargs: Any) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Where to draw. None makes a new figure.
        **kwargs : dict
            Passed to ``Axes.bar``.

        Returns
        -------
        display : StarWeightsDisplay
            This display.
        """
        ax, weights = self._use_axes(ax), np.asarray(self.weights)
        places = np.arange(len(weights))
        self.bars_ = ax.bar(places, weights, **kwargs)
        self.uniform_line_ = ax.axhline(
            1 / len(weights), color="black", linestyle=":", label="a plain average"
        )
        ax.set_xticks(places, self.labels)
        ax.set(xlabel="Member", ylabel="Weight")
        ax.margins(y=0.15)
        ax.legend(loc="upper left")
        return self
